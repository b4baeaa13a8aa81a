"""Find the quantized weights among a checkpoint's tensors, by the scheme that its config names."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.extras import refuse_quantized
from multigraft.model.quantized import bitsandbytes
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.stored import StoredTensor

Tensors = dict[str, StoredTensor | EncodedTensor]
# From a quantization_config and all tensors by name, to those with each module's parts as one.
Scheme = Callable[[Mapping[str, Any], dict[str, StoredTensor]], Tensors]

_SCHEMES: Mapping[str, Scheme] = {"bitsandbytes": bitsandbytes.decode}


def find_scheme(settings: Mapping[str, Any], path: Path) -> tuple[str, Mapping[str, Any]] | None:
    """The `quant_method` of a config.json, with its options."""
    text = settings.get("text_config")
    for group in (settings, text) if isinstance(text, dict) else (settings,):
        for key in ("quantization_config", "quantization", "compression_config"):
            if options := group.get(key):
                is_object = isinstance(options, dict)
                method = options.get("quant_method", "unnamed") if is_object else options
                if is_object and (options.get("load_in_4bit") or options.get("load_in_8bit")):
                    method = "bitsandbytes"  # Early releases of transformers did not name it.
                if not is_object or str(method) not in _SCHEMES:
                    raise ModelError(
                        f"{path}: {key} marks a quantized checkpoint ({method}), which is not "
                        f"supported; these are: {', '.join(_SCHEMES)}"
                    )
                return method, options
    return None


def decode(
    stored: dict[str, StoredTensor], scheme: tuple[str, Mapping[str, Any]] | None, folder: Path
) -> Tensors:
    tensors: Tensors = _SCHEMES[scheme[0]](scheme[1], stored) if scheme else dict(stored)
    refuse_quantized(tensors, folder)
    return tensors
