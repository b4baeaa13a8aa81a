"""Find the copies of quantized layers that a save over a quantized base carries.

PEFT saves the head's frozen weight beside LoRA on it, and some trainers save the whole state dict.
PEFT cannot train a quantized weight, so such a copy holds nothing that the adapter learned.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

# The tensors of bitsandbytes, GPTQ and AWQ, compressed-tensors and FP8, other than a bias.
_PART = re.compile(
    r"(.+)\.(weight|weight\.(?:nested_)?(?:absmax|quant_map)|weight\.quant_state\.\w+|SCB"
    r"|qweight|qzeros|scales|g_idx|weight_[a-z_]+|input_(?:global_)?scale)"
)
_SCALES = frozenset({"weight.absmax", "SCB", "scales", "weight_scale", "weight_scale_inv"})


def quantized_copies(is_float: Mapping[str, bool]) -> set[str]:
    """Among the tensors that `is_float` describes by name, those of quantized layers."""
    if all(is_float.values()):
        return set()
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_PART.fullmatch, is_float)):
        layers[match[1]][match[2]] = match[0]
    return {
        name
        for parts in layers.values()
        if parts.keys() & _SCALES and not all(is_float[each] for each in parts.values())
        for name in parts.values()
    }
