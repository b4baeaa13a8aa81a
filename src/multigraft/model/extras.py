"""Tell, by its name, a tensor that changes no answer, and one of a quantized checkpoint."""

import re
from collections.abc import Iterable

_MODULES = (  # These modules are outside the decoder.
    r"\w*(audio|image|speech|video|vision|visual)\w*|\w+_tower|(mm|multi_modal)_projector",
    r"connector",
    r"mtp\w*|medusa_head",  # for speculative decoding
    r"(v|value|reward|multiple_choice)_head|score|classifier|qa_outputs",
)
_ENDINGS = (
    r"rotary_emb\w*\.\w+|inv_freq|freqs_cis|rope\.freqs|position_ids|logn_tensor",
    r"(attn|self_attn)\.(bias|masked_bias)|causal_mask",
    r"(crossattention|ln_cross_attn)\..+",  # GPT-2 runs cross-attention only behind an encoder.
    r"(k|v|kv)_scale|_extra_state",  # for a cache or a training run in fp8
)
_EXTRA = re.compile(
    rf"(model\.|transformer\.)?({'|'.join(_MODULES)})(\..+)?|(.+\.)?({'|'.join(_ENDINGS)})"
)
_QUANTIZED = re.compile(
    r"(\.(qweight|qzeros|scales|SCB|absmax|weight_(packed|scale(_inv)?))|_proj_(blocks|scales))\Z"
)
_MAX_NAME_LENGTH = 256  # The time to match grows with the square of a name's length.


def is_extra(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and bool(_EXTRA.fullmatch(name))


def find_quantized(names: Iterable[str]) -> str | None:
    """The first name of a part of a quantized module."""
    return next((name for name in names if _QUANTIZED.search(name) and not is_extra(name)), None)
