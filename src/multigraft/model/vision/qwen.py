"""Qwen 3.5's tower, and the M-RoPE of its decoder."""

from dataclasses import replace
from functools import partial
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.builder import NormStyle, Output
from multigraft.model.families import fields
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import Merge
from multigraft.model.rope import Rotary
from multigraft.model.spec import Spec
from multigraft.model.vision import layers, positions
from multigraft.model.vision.tower import Tower, Vision

_NORMS = NormStyle(1e-6, centred=True, biased=True)
_MERGER = "model.visual.merger."


def qwen3_5(spec: Spec, config: Any) -> Spec:
    vision = Vision(
        family="qwen3_5",
        tower=_tower(config.vision_config, spec.hidden_size),
        modules=("visual",),
        image_token=config.image_token_id,
        input_token=0,
        has_mrope=True,
    )
    if plain := next((block.rotary for block in spec.blocks(Attention)), None):
        spec = spec.with_blocks(Attention, rotary=_mrope(plain, config.text_config.rope_parameters))
    return replace(spec, vision=vision)


def _mrope(plain: Rotary, rope: dict[str, Any]) -> Rotary:
    """Pairs follow time, row and column in turns, and time once a section is used up."""
    if rope.get("mrope_interleaved") is False:  # vLLM acts on this, and transformers ignores it.
        raise ModelError("mrope_interleaved is False; only True is supported")
    sections = rope.get("mrope_section", [11, 11, 10])
    if (
        not isinstance(sections, list)
        or [type(n) is int and n >= 0 for n in sections] != [True] * 3
    ):
        raise ModelError(f"mrope_section is {sections!r}; expected three counts")
    pairs = range(len(plain.frequencies))
    return replace(plain, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))


def _tower(config: Any, text_size: int) -> Tower:
    fields.one_of(config, "deepstack_visual_indexes", [])  # Qwen3-VL's, which transformers ignores
    fields.one_of(config, "out_hidden_size", text_size)
    width, patch = fields.size(config, "hidden_size"), fields.size(config, "patch_size")
    frames, merge = (fields.size(config, n) for n in ("temporal_patch_size", "spatial_merge_size"))
    channels, heads = fields.one_of(config, "in_channels", 3), config.num_heads
    frequencies = layers.axial_frequencies(
        config, fields.head_size(config, "hidden_size", "num_heads", given="")
    )
    b = layers.TowerBuilder(width, _NORMS, channels * frames * patch**2)
    encoder = layers.EncoderLayers(
        layer="model.visual.blocks.{}.",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        out="attn.proj",
        mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
        num_layers=fields.size(config, "depth", fields.MAX_LAYERS),
        num_heads=heads,
        inner_size=fields.size(config, "intermediate_size"),
        activation=fields.activation(config, "hidden_act"),
        angles=Buffer("angles", width // heads),
    )
    states, merged = Buffer("states", width), Buffer("merged", width * merge**2, narrow=True)
    merger = _MERGER + "linear_fc1", _MERGER + "linear_fc2"
    side = layers.square_side(config, "num_position_embeddings")
    return Tower(
        ops=(
            *b.embed_patches("model.visual.patch_embed.proj", channels, frames, patch, patch),
            *encoder.ops(b),
            b.norm(_MERGER + "norm", b.residual, states),
            Merge(states, merged, merge**2),
            *b.mlp(merged, merger, merged.width, "gelu", Output(layers.embeddings(text_size))),
        ),
        patch_size=patch,
        merge_size=merge,
        pixels=b.pixels,
        residual=b.residual,
        angles=encoder.angles,
        table=Weight("model.visual.pos_embed.weight", (side**2, width)),
        table_rows=partial(positions.bilinear_rows, side, merge),
        rotation=partial(positions.axial_angles, frequencies, merge, False),
    )
