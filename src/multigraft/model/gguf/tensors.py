"""Give a GGUF file's tensors transformers' names and layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from multigraft.errors import ModelError
from multigraft.model.files.stored import StoredTensor
from multigraft.model.gguf.names import ARCHITECTURES, gguf_name
from multigraft.model.gguf.places import Part, Places
from multigraft.model.gguf.rope import ROPE_TENSORS
from multigraft.model.gguf.views import Gathered, Restored, Tensor, read_rows, shared_format
from multigraft.model.operands import Weight, rows_per_part
from multigraft.model.quantized.tensor import SomeRows
from multigraft.model.spec import Spec

# Ollama keeps image and audio towers and multi-token prediction here, and old files rotary buffers.
_EXTRA = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\..+|blk\.\d+\.attn_rot_embd.*")
_MAX_ROUNDING = 0.4  # the relative error of the coarsest types, with room to spare


class _Piece(NamedTuple):
    tensor: Tensor  # the part's rows
    part: Part


def undo_conversion(
    tensors: Mapping[str, Tensor], places: Places, architecture: str, spec: Spec, skipped: range
) -> dict[str, Tensor]:
    """All the weights that `places` has, but a head that is tied. `skipped` numbers layers."""
    pieces: dict[Weight, list[_Piece]] = defaultdict(list)
    ignored = tuple(_ignored(architecture, spec, skipped))
    for name, tensor in tensors.items():
        if parts := places.get(name):
            for piece in _split(tensor, parts):
                pieces[piece.part.weight].append(piece)
        elif not (name.startswith(ignored) or name in ROPE_TENSORS or _EXTRA.fullmatch(name)):
            raise ModelError(
                f"no module of the model in its metadata takes the tensor {name[:200]!r}, so its "
                "answers would be wrong"
            )
    for name, parts in sorted(places.items(), key=lambda item: _is_other_spelling(item[0])):
        for part in parts if name != "output.weight" else ():
            held = pieces[part.weight]
            missing = part.weight.shape[0] - sum(len(piece.part.rows) for piece in held)
            if missing > 0 and name not in tensors and (not held or len(part.rows) == missing):
                raise ModelError(f"the tensor {name} is missing")
            if missing < 0:
                raise ModelError(f"{held[0].tensor.name} and {held[-1].tensor.name} overlap")
    return {weight.name: _joined(weight, held) for weight, held in pieces.items()}


def _is_other_spelling(name: str) -> bool:
    """An error names a missing tensor as most files do."""
    return bool(re.search(r"attn_qkv|gate_up_exps|\d\.weight", name))


def _ignored(architecture: str, spec: Spec, skipped: range) -> Iterator[str]:
    yield from (f"blk.{layer}." for layer in skipped)
    for module in spec.names.unused:
        layer, name, _ = gguf_name(module, ARCHITECTURES[architecture])
        yield f"blk.{layer}.{name}."


def _split(tensor: Tensor, parts: tuple[Part, ...]) -> Iterator[_Piece]:
    rest = parts[0].weight.shape[1:]
    rows, width = sum(len(part.rows) for part in parts), math.prod(rest)
    is_matrix = len(rest) == 1
    if math.prod(tensor.shape) != rows * width or (is_matrix and tensor.shape[-1:] != rest):
        raise ModelError(
            f"{tensor.name} has shape {tensor.shape}; the metadata calls for {(rows, *rest)}"
        )
    if isinstance(tensor, StoredTensor):
        strides = tuple(math.prod(rest[axis:]) for axis in range(len(rest) + 1))
        tensor = replace(tensor, shape=(rows, *rest), strides=strides)
    elif not is_matrix:
        raise ModelError(f"{tensor.name} is quantized; only a matrix may be")
    start = 0
    for part in parts:
        count = len(part.rows)
        if isinstance(tensor, StoredTensor):
            yield _Piece(tensor.part(start, count), part)
        elif tensor.shape == (count, width):
            yield _Piece(tensor, part)
        else:
            yield _Piece(SomeRows.of(tensor, range(start, start + count)), part)
        start += count


def _joined(weight: Weight, pieces: list[_Piece]) -> Tensor:
    (tensor, part), is_decay = pieces[0], weight.name.endswith(".A_log")
    in_order = not pieces[1:] and isinstance(part.rows, range) and part.columns is None
    if in_order and not (weight.offset or is_decay):
        return (
            tensor.swapped() if weight.transposed and isinstance(tensor, StoredTensor) else tensor
        )
    common = tensor.file, tensor.name, weight.shape
    if len(weight.shape) != 2 and isinstance(tensor, StoredTensor):
        return Restored(*common, None, tensor, part.rows, weight.offset, is_decay)
    sources = tuple(piece.tensor for piece in pieces)
    chosen = np.argsort(np.concatenate([piece.part.rows for piece in pieces]))
    return Gathered(*common, shared_format(sources), sources, chosen, part.columns)


def compare_head(embedding: Tensor | None, head: Tensor | None) -> tuple[bool, bool]:
    """Whether the head was tied to the embedding, and whether its values now differ from that's.

    The converter keeps a tied head if the release stored one, and llama.cpp's quantizer then gives
    the two different types.
    """
    if not embedding or not head:
        return not head, False
    if embedding.shape != head.shape or len(head.shape) != 2 or not min(head.shape):
        return False, False
    rows, count = range(head.shape[0]), rows_per_part(head.shape)
    parts = (rows[first : first + count] for first in rows[::count])
    pairs = ([read_rows(t, part).astype(np.float32) for t in (embedding, head)] for part in parts)
    if _type(embedding) == _type(head):
        return all(np.array_equal(one, other) for one, other in pairs), False
    one, other = next(pairs)
    with np.errstate(all="ignore"):
        is_copy = bool(np.linalg.norm(one - other) < _MAX_ROUNDING * np.linalg.norm(other))
    return is_copy, is_copy


def _type(tensor: Tensor) -> object:
    return tensor.dtype if isinstance(tensor, StoredTensor) else getattr(tensor, "type", None)
