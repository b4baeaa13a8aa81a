"""SmolVLM and Gemma 3, which put different connectors on SigLIP's tower."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Merge, Norm
from multigraft.model.spec import Spec
from multigraft.model.vision import layers, positions
from multigraft.model.vision.tower import Grid, TableRows, Tower, Vision


def smolvlm(spec: Spec, config: Any) -> Spec:
    merge_size = fields.size(config, "scale_factor")
    tower, states = _siglip(config, "model.vision_model", merge_size, positions.bucketed_rows)
    merged = Buffer("merged", states.width * merge_size**2, narrow=True)
    module = "model.connector.modality_projection.proj"
    part = Projection(module, Weight(f"{module}.weight", (spec.hidden_size, merged.width)))
    connector = Merge(states, merged, merge_size**2), layers.to_embeddings(merged, part)
    vision = Vision(
        family="idefics3",
        tower=replace(tower, ops=tower.ops + connector),
        modules=("vision_model", "connector"),
        image_token=config.image_token_id,
        input_token=0,
    )
    return replace(spec, vision=vision)


def gemma3(spec: Spec, config: Any) -> Spec:
    fields.one_of(config.vision_config, "model_type", "siglip_vision_model")
    side, tokens = _side(config.vision_config), layers.square_side(config, "mm_tokens_per_image")
    if side % tokens:
        raise ModelError(f"mm_tokens_per_image is {tokens**2}; its root must divide {side} patches")
    tower, states = _siglip(config, "model.vision_tower", side // tokens, positions.exact_rows)
    merged, normed = Buffer("merged", states.width), Buffer("merged normed", states.width, True)
    gain = Weight(
        "model.multi_modal_projector.mm_soft_emb_norm.weight", (normed.width,), offset=1.0
    )
    name = "model.multi_modal_projector.mm_input_projection_weight"
    matrix = Weight(name, (spec.hidden_size, normed.width), transposed=True)
    connector = (
        Merge(states, merged, tower.merge_size**2),
        Norm(merged, normed, gain, None, config.vision_config.layer_norm_eps, centred=False),
        layers.to_embeddings(normed, Projection(name, matrix)),
    )
    vision = Vision(
        family="gemma3",
        tower=replace(tower, ops=tower.ops + connector),
        modules=("vision_tower", "multi_modal_projector"),
        image_token=config.image_token_id,
        input_token=0,
        is_bidirectional=True,
        usual_crop_tokens=tokens**2,
    )
    return replace(spec.with_blocks(Attention, is_bidirectional=True), vision=vision)


def _siglip(
    whole: Any, module: str, merge_size: int, rows: Callable[[int, int, Grid], TableRows]
) -> tuple[Tower, Buffer]:
    """A tower without its connector, and the buffer in which it ends."""
    config = whole.vision_config
    width, patch = fields.size(config, "hidden_size"), fields.size(config, "patch_size")
    fields.one_of(config, "num_channels", 3)
    fields.head_size(config, "hidden_size", "num_attention_heads")
    norms = NormStyle(fields.epsilon(config, "layer_norm_eps"), centred=True, biased=True)
    b, states = layers.TowerBuilder(width, norms, 3 * patch**2), Buffer("states", width)
    encoder = layers.EncoderLayers(
        layer=module + ".encoder.layers.{}.",
        norms=("layer_norm1", "layer_norm2"),
        qkv=tuple(f"self_attn.{part}_proj" for part in "qkv"),
        out="self_attn.out_proj",
        mlp=("mlp.fc1", "mlp.fc2"),
        num_layers=fields.size(config, "num_hidden_layers", fields.MAX_LAYERS),
        num_heads=fields.divisor(config, "num_attention_heads", "hidden_size"),
        inner_size=fields.size(config, "intermediate_size"),
        activation=fields.activation(config, "hidden_act"),
    )
    return Tower(
        ops=(
            *b.embed_patches(f"{module}.embeddings.patch_embedding", 3, patch, patch),
            *encoder.ops(b),
            b.norm(f"{module}.post_layernorm", b.residual, states),
        ),
        patch_size=patch,
        merge_size=merge_size,
        pixels=b.pixels,
        residual=b.residual,
        angles=None,
        table=Weight(f"{module}.embeddings.position_embedding.weight", (_side(config) ** 2, width)),
        table_rows=partial(rows, _side(config), merge_size),
        rotation=None,
    ), states


def _side(config: Any) -> int:
    """In patches. Pixels that fill no patch are dropped."""
    patch = fields.size(config, "patch_size")
    return fields.size(config, "image_size") // fields.at_most(
        "patch_size", patch, config.image_size
    )
