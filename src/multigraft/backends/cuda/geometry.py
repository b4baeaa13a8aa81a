"""The sizes of a program that decide how a step's tables are laid out."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import attention, card, prompts
from multigraft.model import ops
from multigraft.model.cache import cache_layout

_PROGRAMS_A_CORE = 4


class AttentionKind(NamedTuple):
    """Layers that agree in these share their tiles."""

    window: int
    group: int  # query heads for each KV head
    num_kv_heads: int
    head_size: int
    suits_sdpa: bool
    is_bidirectional: bool


def kind_of(op: ops.Attend) -> AttentionKind:
    group = op.num_heads // op.num_kv_heads
    heads = group, op.num_kv_heads, op.head_size
    return AttentionKind(op.window, *heads, prompts.supports(op), op.is_bidirectional)


class Tiling(NamedTuple):
    shapes: tuple[attention.AttentionShape, ...]
    ample_tiles: int  # to fill the device


@dataclass(frozen=True, kw_only=True)
class Geometry:
    block_size: int
    max_length: int
    hidden_size: int
    vocab_size: int
    num_embeddings: int
    windows: tuple[int, ...]  # of each block table
    has_state: bool
    image_width: int  # of an image's embeddings; 0 if the model takes none
    has_mrope: bool
    is_bidirectional: bool  # in any layer
    tilings: Mapping[AttentionKind, Tiling]
    sdpa_kinds: frozenset[AttentionKind]  # in which a long sequence is a `Prompt`, with no tiles
    body_kinds: tuple[AttentionKind, ...]  # of the attention before the `Select`
    head_kinds: tuple[AttentionKind, ...]


def geometry_of(program: ops.Program, device: Device, block_size: int, max_length: int) -> Geometry:
    def kinds(part: Iterable[ops.Op]) -> tuple[AttentionKind, ...]:
        return tuple(dict.fromkeys(kind_of(op) for op in part if isinstance(op, ops.Attend)))

    first, last, layout = program[0], program[-1], cache_layout(program)
    assert isinstance(first, ops.Embed) and isinstance(last, ops.Linear)
    select = next(index for index, op in enumerate(program) if isinstance(op, ops.Select))
    wants_sdpa = card.is_before_ampere(device.torch_device)
    return Geometry(
        block_size=block_size,
        max_length=max_length,
        hidden_size=last.src.width,
        vocab_size=last.dst.width,
        num_embeddings=first.tokens.shape[0],
        windows=layout.windows,
        has_state=any(isinstance(op, ops.Convolve) or op.state_values for op in program),
        image_width=first.dst.width * first.takes_images,
        has_mrope=any(isinstance(op, ops.Angles) and op.rotary.axes for op in program),
        is_bidirectional=any(kind.is_bidirectional for kind in kinds(program)),
        tilings={
            kind: Tiling(
                attention.shapes(kind.group, kind.head_size, device.dtype, device.torch_device),
                math.ceil(_PROGRAMS_A_CORE * device.num_cores / kind.num_kv_heads),
            )
            for kind in kinds(program)
        },
        sdpa_kinds=frozenset(kind for kind in kinds(program) if wants_sdpa and kind.suits_sdpa),
        body_kinds=kinds(program[:select]),
        head_kinds=kinds(program[select:]),
    )
