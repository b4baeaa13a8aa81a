"""Find the quantized weights among a checkpoint's tensors, by the scheme that its config names."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.extras import find_quantized, is_extra
from multigraft.model.files.json_file import read_json
from multigraft.model.files.stored import StoredTensor
from multigraft.model.quantized import bitsandbytes, methods
from multigraft.model.quantized.tensor import Tensors

# From a quantization_config and all tensors by name, to those with each module's parts as one.
# It is first called with no tensors, to check the options before any weights are fetched.
Scheme = Callable[[Mapping[str, Any], dict[str, StoredTensor]], Tensors]
Found = tuple[str, Mapping[str, Any]]  # a `quant_method`, with its options

_SCHEMES: Mapping[str, Scheme] = {
    "auto-round": methods.auto_round,
    "awq": methods.awq,
    "bitsandbytes": bitsandbytes.decode,
    "compressed-tensors": methods.compressed_tensors,
    "fbgemm_fp8": methods.fp8,
    "fp8": methods.fp8,
    "gptq": methods.gptq,
    "modelopt": methods.modelopt,
    "mxfp4": methods.fp8,
}
_OLD_NAMES = {"intel/auto-round": "auto-round", "sparseml": "compressed-tensors"}
# Older writers leave config.json as it was, and keep their options in one of these.
OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# These round activations and the KV cache, which are kept at a higher precision here. A model that
# is made from an FP8 release may keep them under any scheme.
_UNUSED = re.compile(
    r"(\.|_proj_)((input|output|activation|[qkv]|prob)_(global_)?(scale|zero_point)"
    r"|input_scale_ub)\Z"
)


def find_scheme(settings: Mapping[str, Any], path: Path) -> Found | None:
    """The scheme that a config.json names."""
    text = settings.get("text_config")
    for group in (settings, text) if isinstance(text, dict) else (settings,):
        # MLX adds the first key, and may leave the next as it was.
        for key in ("quantization", "quantization_config", "compression_config"):
            if options := group.get(key):
                is_mlx = key == "quantization" and isinstance(options, dict) and "bits" in options
                return _checked(options, "MLX" if is_mlx else "unnamed", f"{path}: {key}")
    return None


def find_scheme_beside(
    names: Collection[str], folder: Path, fetch: Callable[[Sequence[str]], Path]
) -> Found | None:
    """The scheme in a file of its own. A merge leaves that behind, so the tensors must need it."""
    if not (name := find_quantized(names)):
        return None
    fetch([*OWN_FILES])
    for file, method in OWN_FILES.items():
        if (path := folder / file).exists():
            return _checked(read_json(path, ModelError), method, str(path))
    raise ModelError(
        f"{folder}: {name!r} marks a quantized checkpoint, but config.json has no "
        f"quantization_config, and there is no {' or '.join(OWN_FILES)}"
    )


def decode(stored: dict[str, StoredTensor], scheme: Found | None, folder: Path) -> Tensors:
    """Tensors that are no part of the decoder stay as they are, so their faults stop no text."""
    if not scheme:
        return dict(stored)
    wanted = {name: tensor for name, tensor in stored.items() if not is_extra(name)}
    others = {n: t for n, t in stored.items() if not (n in wanted or _UNUSED.search(n))}
    return decode_all(wanted, scheme, folder) | others


def decode_all(stored: dict[str, StoredTensor], scheme: Found | None, folder: Path) -> Tensors:
    if not scheme:
        return dict(stored)
    used = {name: tensor for name, tensor in stored.items() if not _UNUSED.search(name)}
    tensors = _SCHEMES[scheme[0]](scheme[1], used)
    if name := find_quantized(tensors):
        raise ModelError(
            f"{folder}: {name!r} marks a quantized checkpoint, but is no part of a module in "
            f"the form of {scheme[0]}; check the quantization_config against the weights"
        )
    return tensors


def _checked(options: object, usual_method: str, where: str) -> Found:
    named = options
    if isinstance(options, dict):
        implied = "modelopt" if "quant_algo" in options else usual_method
        named = options.get("quant_method") or implied
        if options.get("load_in_4bit") or options.get("load_in_8bit"):
            named = "bitsandbytes"  # Early releases of transformers did not name it.
    method = _OLD_NAMES.get(lower := str(named).lower(), lower)
    if not isinstance(options, dict) or method not in _SCHEMES:
        raise ModelError(
            f"{where} marks a quantized checkpoint ({str(named)[:80]}), which is not supported; "
            f"these are: {', '.join(_SCHEMES)}"
        )
    try:
        _SCHEMES[method](options, {})
    except ModelError as error:
        raise ModelError(f"{where} ({method}): {error}") from None
    return method, options
