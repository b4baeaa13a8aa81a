"""float16 ends at 65,504, where checkpoints in bfloat16 or float32 may go on."""

import torch
from torch import Tensor

from multigraft.errors import MultigraftError


def copy_checked(dst: Tensor, src: Tensor, name: str, error: type[MultigraftError]) -> None:
    """A soft cap or a clip would turn an overflowed weight into finite, wrong logits."""
    dst.copy_(src)
    if dst.dtype != torch.float16 or not dst.numel():
        return
    if torch.stack(dst.aminmax()).isinf().any() and src.isfinite().all():
        raise error(
            f"{name} has values beyond the range of float16; use dtype='float32', "
            "or 'bfloat16' on a GPU of compute capability 8.0 or later"
        )
