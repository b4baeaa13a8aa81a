"""The settings of the image processor that a trainer saves beside an adapter."""

import json
from dataclasses import replace

from multigraft.core.adapter import AdapterRef
from multigraft.errors import AdapterError
from multigraft.lora.source.classifier import ReadFile
from multigraft.lora.source.pooling_files import PROCESSOR_FILES

_MAX_FILE_BYTES = 2**16  # Each ref holds its settings.


def with_image_settings(ref: AdapterRef, read: ReadFile) -> AdapterRef:
    """As in transformers, settings in the processor's file win over the image processor's own."""
    try:
        whole, own = PROCESSOR_FILES
        settings = _parse(whole, read(whole)).get("image_processor") or _parse(own, read(own))
        if not isinstance(settings, dict):
            raise AdapterError(f"image_processor in {whole} is not an object; save it again")
    except AdapterError as error:
        return replace(ref, no_images=ref.no_images or str(error))
    return replace(ref, image_settings=settings)


def processor_files(tokenizer: object) -> dict[str, bytes]:
    """A trainer of a model that reads images holds a whole processor in place of a tokenizer."""
    images = getattr(tokenizer, "image_processor", None)
    return {PROCESSOR_FILES[1]: images.to_json_string().encode()} if images else {}


def _parse(name: str, data: bytes | None) -> dict[str, object]:
    if data is None:
        return {}
    try:
        settings = json.loads(data) if len(data) <= _MAX_FILE_BYTES else None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise AdapterError(
            f"its {name} is not a JSON object of at most {_MAX_FILE_BYTES:,} bytes; save the "
            "processor again, or remove that file to use the base's"
        )
    return settings
