"""Gemma 4's tower."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import (
    Activate,
    AttendAll,
    Clamp,
    Gate,
    Gather,
    Linear,
    Merge,
    Norm,
    NormHeads,
    Rope,
    Standardize,
    TowerOp,
)
from multigraft.model.spec import Spec
from multigraft.model.vision import layers, positions
from multigraft.model.vision.layers import TowerBuilder
from multigraft.model.vision.tower import Tower, Vision

_TOWER = "model.vision_tower."
_LAYER = _TOWER + "encoder.layers.{}."
_ATTENTION, _MLP = _LAYER + "self_attn.", _LAYER + "mlp."
_USUAL_TOKENS = 280  # the processor's default, which each release keeps


def gemma4(spec: Spec, config: Any) -> Spec:
    text = config.text_config
    vision = Vision(
        family="gemma4",
        tower=_tower(config.vision_config, spec.hidden_size),
        modules=("vision_tower", "embed_vision"),
        image_token=config.image_token_id,
        input_token=fields.count(text, "pad_token_id", spec.vocab_size - 1),
    )
    if text.use_bidirectional_attention != "vision":
        return replace(spec, vision=vision)
    # Unlike Gemma 3's, the layers that see the whole context stay causal.
    changed = tuple(
        (replace(first, is_bidirectional=True), *rest)
        if isinstance(first, Attention) and first.window
        else (first, *rest)
        for first, *rest in spec.layers
    )
    vision = replace(vision, is_bidirectional=True, usual_crop_tokens=_USUAL_TOKENS)
    return replace(spec, layers=changed, vision=vision)


def _tower(config: Any, text_size: int) -> Tower:
    fields.one_of(config, "attention_bias", False)  # transformers ignores this option.
    width, patch = fields.size(config, "hidden_size"), fields.size(config, "patch_size")
    merge, length = (
        fields.size(config, n) for n in ("pooling_kernel_size", "position_embedding_size")
    )
    head_size = fields.head_size(config, "hidden_size", "num_attention_heads")
    frequencies, angles = layers.axial_frequencies(config, head_size), Buffer("angles", head_size)
    b = TowerBuilder(width, NormStyle(fields.epsilon(config, "rms_norm_eps")), 3 * patch**2)
    ops = [*b.embed_patches(_TOWER + "patch_embedder.input_proj")]
    is_clipped = fields.flag(config, "use_clipped_linears")
    for b.layer in range(fields.size(config, "num_hidden_layers", fields.MAX_LAYERS)):
        ops += (*_attention(b, config, angles, is_clipped), *_mlp(b, config, is_clipped))
    table = _TOWER + "patch_embedder.position_embedding_table"
    return Tower(
        ops=(*ops, *_connector(b, config, merge, text_size)),
        patch_size=patch,
        merge_size=merge,
        pixels=b.pixels,
        residual=b.residual,
        angles=angles,
        table=Weight(table, (2 * length, width), stored_shape=(2, length, width)),
        table_rows=partial(positions.axial_rows, length, merge),
        rotation=partial(positions.axial_angles, frequencies, merge, True),
        centres_pixels=True,
    )


def _attention(b: TowerBuilder, config: Any, angles: Buffer, is_clipped: bool) -> Iterator[TowerOp]:
    heads, size = config.num_attention_heads, angles.width
    kv_heads = fields.divisor(config, "num_key_value_heads", "num_attention_heads")
    widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    normed, qkv = Buffer("normed", b.hidden_size, not is_clipped), b.qkv(sum(widths.values()))
    yield b.norm(_LAYER + "input_layernorm", b.residual, normed)
    if is_clipped:
        parts = yield from _clipped(b, normed, _ATTENTION, widths)
        yield Gather(tuple(part.columns() for part in parts), qkv)
    else:
        yield _plain(b, normed, _ATTENTION, widths, qkv.name)
    yield b.norm_heads(_ATTENTION + "q_norm", qkv, 0, heads, size)
    yield b.norm_heads(_ATTENTION + "k_norm", qkv, widths["q"], kv_heads, size)
    ones = layers.ones(f"{_ATTENTION}v_norm".format(b.layer), size)
    yield NormHeads(qkv, qkv.width - widths["v"], kv_heads, ones, None, b.norms.eps, False)
    yield Rope(qkv, angles, heads + kv_heads, size, num_sections=2)
    attended = Buffer("attended", widths["q"], not is_clipped)
    yield AttendAll(qkv, attended, heads, kv_heads, size, scale=1.0)
    yield from _add(b, attended, _ATTENTION, "o", "post_attention_layernorm")


def _mlp(b: TowerBuilder, config: Any, is_clipped: bool) -> Iterator[TowerOp]:
    size = fields.size(config, "intermediate_size")
    function, widths = fields.activation(config, "hidden_activation"), {"gate": size, "up": size}
    normed = Buffer("normed", b.hidden_size, not is_clipped)
    activated = Buffer("activated", size, not is_clipped)
    yield b.norm(_LAYER + "pre_feedforward_layernorm", b.residual, normed)
    if is_clipped:
        gate, up = yield from _clipped(b, normed, _MLP, widths)
        yield Gate(up.columns(), gate.columns(), activated, function)
    else:
        yield (linear := _plain(b, normed, _MLP, widths, "inner"))
        yield Activate(linear.dst, activated, function)
    yield from _add(b, activated, _MLP, "down", "post_feedforward_layernorm")


def _add(b: TowerBuilder, src: Buffer, parent: str, part: str, norm: str) -> Iterator[TowerOp]:
    """Project, norm and add to the residual stream. `src` is wide only if it must be clipped."""
    if src.narrow:
        yield (linear := _plain(b, src, parent, {part: b.hidden_size}, "output"))
        result = linear.dst
    else:
        (result,) = yield from _clipped(b, src, parent, {part: b.hidden_size})
    yield b.norm(_LAYER + norm, result, b.residual, accumulate=True)


def _plain(
    b: TowerBuilder, src: Buffer, parent: str, widths: Mapping[str, int], dst: str
) -> Linear:
    return b.linear(
        src, dst, [f"{parent}{part}_proj.linear" for part in widths], [*widths.values()]
    )


def _clipped(
    b: TowerBuilder, src: Buffer, parent: str, widths: Mapping[str, int]
) -> Generator[TowerOp, None, list[Buffer]]:
    """Each projection has its own bounds for its input and its output, so none are fused."""

    def bounds(stem: str) -> tuple[Weight, Weight]:
        low, high = (Weight(f"{stem}_{end}", (1,), stored_shape=()) for end in ("min", "max"))
        return low, high

    results = [Buffer(part, width) for part, width in widths.items()]
    for result in results:
        module = f"{parent}{result.name}_proj".format(b.layer)
        clipped = Buffer("clipped", src.width, narrow=True)
        yield Clamp(src, clipped, *bounds(f"{module}.input"))
        yield (linear := _plain(b, clipped, parent, {result.name: result.width}, "unclipped"))
        yield Clamp(linear.dst, result, *bounds(f"{module}.output"))
    return results


def _connector(b: TowerBuilder, config: Any, merge_size: int, text_size: int) -> Iterator[TowerOp]:
    width, eps = b.hidden_size, b.norms.eps
    merged, normed = Buffer("merged", width), Buffer("merged normed", width, narrow=True)
    yield Merge(b.residual, merged, merge_size**2)
    if fields.flag(config, "standardize"):
        mean, scale = (b.weight(_TOWER + name, width) for name in ("std_bias", "std_scale"))
        yield Standardize(merged, width**0.5, mean, scale)
    else:
        eps /= width  # This equals scaling the norm's input by the root of the width.
    ones = layers.ones("model.embed_vision.embedding_pre_projection_norm", width)
    yield Norm(merged, normed, ones, None, eps, centred=False)
    part = b.projection("model.embed_vision.embedding_projection", text_size, width)
    yield layers.to_embeddings(normed, part)
