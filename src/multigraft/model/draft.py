"""Open the draft model that an engine's options name."""

import os
from dataclasses import replace

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.speculation import lacked_method
from multigraft.errors import ModelError
from multigraft.model.configured import open_configured
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.hub import Hub, expand_home
from multigraft.model.files.json_file import read_json
from multigraft.model.gguf.source import find_gguf
from multigraft.model.model import Model

_BITS = {"int8": 8, "int4": 4}
_MTP_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers"


class NoDraftModelError(Exception):
    """Says why lookup stands in for what was asked."""


def draft_options(config: EngineConfig, base: Model, hub: Hub) -> EngineConfig | None:
    """The options of the draft model, if there is one. Only a GGUF file's weights are fetched."""
    asked = config.speculation
    if asked.replaced_method:
        raise _lacking(asked.replaced_method)
    if asked.method != "draft_model":
        return None
    source, revision = asked.model or config.model, asked.revision
    if _is_same(source, config.model) and revision in (None, config.revision):
        source, revision = config.model, config.revision
        _check_own_draft(config, base)
    elif not find_gguf(source, hub, revision):
        path = hub.folder(source, revision, [CONFIG]) / CONFIG
        if method := lacked_method(read_json(path, ModelError)):
            raise _lacking(method)
    return EngineConfig(
        model=source,
        revision=revision,
        quantization=asked.quantization,
        max_model_len=asked.max_model_len or config.max_model_len,
    )


def is_base(options: EngineConfig, config: EngineConfig) -> bool:
    return (options.model, options.revision) == (config.model, config.revision)


def open_draft(options: EngineConfig, config: EngineConfig, base: Model, hub: Hub) -> Model:
    is_own = is_base(options, config)
    model = base if is_own else open_configured(options, hub)
    if not (is_own or model.pooler.generates):
        raise ModelError(f"{options.model} writes no text, so it cannot be a draft model")
    # A back end would keep the files' own wider format.
    return replace(model, quantized={}) if is_own and options.integer_format else model


def _check_own_draft(config: EngineConfig, base: Model) -> None:
    if not (quantization := config.speculation.quantization):
        groups = base.settings, base.settings.get("text_config") or {}
        if any(group.get(key) for group in groups for key in _MTP_KEYS):
            raise _lacking("mtp")  # which is what the base's own name means to vLLM
        return
    own = [each.format.bits for each in base.quantized.values() if each.format]
    bits = min(own, default=_BITS.get(config.integer_format or "", 16))
    if bits <= _BITS.get(quantization, 16):
        raise NoDraftModelError(
            f"the base has {bits}-bit weights, so it would draft no faster in {quantization}"
        )


def _is_same(source: str, other: str) -> bool:
    return os.path.realpath(expand_home(source)) == os.path.realpath(expand_home(other))


def _lacking(method: str) -> NoDraftModelError:
    return NoDraftModelError(f"the method {method!r} is not supported")
