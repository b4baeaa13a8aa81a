"""Where llama.cpp's converter puts each of a model's weights, in a model's file or an adapter's.

The converter also adds a weight's `offset` to it, drops or adds axes of length 1, stores every
matrix as (outputs, inputs), and stores -exp(A_log) as `ssm_a`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mixture
from multigraft.model.blocks.recurrent import GatedDeltaNet
from multigraft.model.gguf.names import ARCHITECTURES, Architecture, gguf_name
from multigraft.model.operands import Weight
from multigraft.model.ops import Experts, Program
from multigraft.model.spec import Layer, Spec

Order = NDArray[np.int32]  # These are shared, and must not be changed.


@dataclass(frozen=True, eq=False)
class Part:
    """Neighbouring rows of a file's tensor, which equal `weight[rows][:, columns]`."""

    weight: Weight
    rows: range | Order
    columns: Order | None = None


Places = dict[str, tuple[Part, ...]]


def is_of(architecture: str, spec: Spec) -> bool:
    """Whether the converter may give this model that `general.architecture`."""
    known = ARCHITECTURES.get(architecture)
    return bool(known and spec.model_type in known.model_types.split())


def gguf_places(architecture: str, spec: Spec, program: Program) -> Places:
    """The parts that make up the rows of each tensor that a file may hold, in turn.

    Rows count through all axes but the last. A weight has several places if converters differ on
    whether to fuse it. `output.weight` is the head's own weight, even if the model ties it.
    """
    known, places = ARCHITECTURES[architecture], Places()
    plain = {Weight(f"{spec.names.head}.weight", (spec.vocab_size, spec.hidden_size))}
    for op in program:
        routed = set()
        if isinstance(op, Experts):
            places |= _experts(op, spec.model_type == "mixtral")
            routed = {w for expert in op.experts for p in expert for w in (p.weight, p.bias)}
        plain |= {weight for weight in op.weights if weight.is_stored and weight not in routed}
    for weight in plain:
        layer, module, ending = gguf_name(weight.name, known)
        prefix, blocks = ("", ()) if layer is None else (f"blk.{layer}.", spec.layers[layer])
        for name, part in _parts(weight, module, blocks, known):
            places[f"{prefix}{name}{ending}"] = (part,)
    for layer in range(len(spec.layers)):
        for ending in ("weight", "bias"):
            names = [f"blk.{layer}.attn_{each}.{ending}" for each in "qkv"]
            if all(name in places for name in names):
                places[f"blk.{layer}.attn_qkv.{ending}"] = tuple(places[n][0] for n in names)
    return places


def _whole(weight: Weight) -> Part:
    return Part(weight, range(weight.shape[0]))


def _experts(op: Experts, one_by_one: bool) -> Places:
    layer = next(filter(str.isdigit, op.experts[0][0].module.split(".")))
    roles, places = ("gate", "up", "down")[-len(op.experts[0]) :], Places()
    for ending in ("weight", "bias") if op.experts[0][0].bias else ("weight",):
        experts = [[_whole(getattr(each, ending)) for each in expert] for expert in op.experts]
        for role, parts in zip(roles, zip(*experts, strict=True), strict=True):
            places[f"blk.{layer}.ffn_{role}_exps.{ending}"] = parts
            if one_by_one:  # as in the first files of Mixtral
                places |= {
                    f"blk.{layer}.ffn_{role}.{n}.{ending}": (p,) for n, p in enumerate(parts)
                }
        if "gate" in roles:
            fused = tuple(part for expert in experts for part in expert[:2])
            places[f"blk.{layer}.ffn_gate_up_exps.{ending}"] = fused
    return places


def _parts(
    weight: Weight, name: str, blocks: Layer, known: Architecture
) -> Iterator[tuple[str, Part]]:
    whole, size = _whole(weight), weight.shape[0]
    if not blocks:
        yield name, whole
    elif ".shared_mlp." in weight.name:  # Granite 4's, whose gate and up are one module
        ending = "_shexp" if isinstance(blocks[-1], Mixture) else ""
        if name == "ffn_up":
            yield f"ffn_gate{ending}", Part(weight, range(size // 2))
            whole = Part(weight, range(size // 2, size))
        yield name + ending, whole
    elif isinstance(block := blocks[0], GatedDeltaNet):
        yield from _delta_net(whole, name, block)
    elif isinstance(block, Attention) and known.pairs_rows and name in ("attn_q", "attn_k"):
        yield name, Part(weight, _transposed(size, 2, block.head_size // 2))
    else:
        yield name, whole


def _delta_net(whole: Part, name: str, block: GatedDeltaNet) -> Iterator[tuple[str, Part]]:
    groups, heads = block.num_key_heads, block.num_value_heads
    if block.fused_by_head:
        yield name, whole  # The first files of Qwen3-Next keep `ssm_in` whole.
        if name == "ssm_in":
            qkv, z = _by_role(groups, block.key_size, heads // groups * block.value_size)
            yield "attn_qkv", replace(whole, rows=qkv)
            yield "attn_gate", replace(whole, rows=z)
        return
    # Qwen 3.5's value heads go from each key head's in turn to one of each key head in turn.
    widths = dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha", "ssm_beta"), 1)
    widths |= dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"), block.value_size)
    if name in widths and 1 < groups < heads:
        axis = name == "ssm_out"
        order = _tiled(whole.weight.shape[axis], groups, heads // groups, widths[name])
        whole = replace(whole, columns=order) if axis else replace(whole, rows=order)
    yield name, whole


@lru_cache(maxsize=8)
def _transposed(size: int, rows: int, columns: int) -> Order:
    return np.arange(size, dtype=np.int32).reshape(-1, rows, columns).swapaxes(1, 2).ravel()


@lru_cache(maxsize=8)
def _tiled(size: int, groups: int, each: int, width: int) -> Order:
    """The value heads come last, after any queries and keys."""
    order = np.arange(size, dtype=np.int32)
    values = order[size - groups * each * width :]
    values[:] = values.reshape(groups, each, width).swapaxes(0, 1).ravel()
    return order


@lru_cache(maxsize=8)
def _by_role(groups: int, keys: int, values: int) -> tuple[Order, Order]:
    """Each key head has its query, key, values and gates. Gather each of the four from all."""
    order = np.arange(groups * 2 * (keys + values), dtype=np.int32).reshape(groups, -1)
    *qkv, z = (each.ravel() for each in np.hsplit(order, [keys, 2 * keys, 2 * keys + values]))
    return np.concatenate(qkv), z
