"""Small towers with odd sizes, which between them have every op."""

import numpy as np

from multigraft.model import ops
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.vision.tower import Tower

HIDDEN_SIZE = 72  # of the decoders in `programs`
PIXELS, RESIDUAL = Buffer("pixels", 27), Buffer("residual", 52)
_NORMED = Buffer("normed", RESIDUAL.width, narrow=True)
_EMBEDDINGS = Buffer("embeddings", HIDDEN_SIZE)


def _linear(src, dst, *modules, biased=True, accumulate=False):
    outputs = dst.width // len(modules)
    parts = (
        Projection(
            name,
            Weight(f"{name}.weight", (outputs, src.width)),
            Weight(f"{name}.bias", (outputs,)) if biased else None,
        )
        for name in modules
    )
    return ops.Linear(src, dst, tuple(parts), accumulate)


def _layer_norm(module, src, dst):
    weight, bias = (Weight(f"{module}.{name}", (src.width,)) for name in ("weight", "bias"))
    return ops.Norm(src, dst, weight, bias, 1e-6, centred=True)


def _rms_norm(module, src, dst, accumulate=False):
    weight = Weight(f"{module}.weight", (src.width,))
    return ops.Norm(src, dst, weight, None, 1e-6, centred=False, accumulate=accumulate)


def _tower(layers, connector, merge_size, angles=None):
    patches = Buffer("patches", PIXELS.width, narrow=True)
    embed = (
        ops.Gather((PIXELS.columns(),), patches),
        _linear(patches, RESIDUAL, "patch", accumulate=True),
    )
    return Tower(
        ops=(*embed, *(op for layer in layers for op in layer), *connector),
        patch_size=3,
        merge_size=merge_size,
        pixels=PIXELS,
        residual=RESIDUAL,
        angles=angles,
        table=Weight("table.weight", (16, RESIDUAL.width)),
        table_rows=None,  # Only the host calls these two.
        rotation=None,
    )


def _vit_layer(index, num_heads, head_size, qkv_modules, angles=None):
    qkv = Buffer(f"qkv{index % 2}", 3 * num_heads * head_size)
    attended = Buffer("attended", num_heads * head_size, narrow=True)
    up, inner = Buffer("up", 67), Buffer("inner", 67, narrow=True)
    return (
        _layer_norm(f"{index}.attention_norm", RESIDUAL, _NORMED),
        _linear(_NORMED, qkv, *(f"{index}.{name}" for name in qkv_modules)),
        *([ops.Rope(qkv, angles, 2 * num_heads, head_size)] if angles else []),
        ops.AttendAll(qkv, attended, num_heads, num_heads, head_size, 0.3),
        _linear(attended, RESIDUAL, f"{index}.out", accumulate=True),
        _layer_norm(f"{index}.mlp_norm", RESIDUAL, _NORMED),
        _linear(_NORMED, up, f"{index}.up"),
        ops.Activate(up, inner, "gelu_tanh"),
        _linear(inner, RESIDUAL, f"{index}.down", accumulate=True),
    )


def siglip(num_heads=3, head_size=18, num_layers=2):
    """Patches are joined side by side."""
    final, merged = Buffer("final", RESIDUAL.width), Buffer("merged", 4 * RESIDUAL.width, True)
    connector = (
        _layer_norm("final_norm", RESIDUAL, final),
        ops.Merge(final, merged, 4),
        _linear(merged, _EMBEDDINGS, "connector", biased=False),
    )
    layers = (_vit_layer(index, num_heads, head_size, "qkv") for index in range(num_layers))
    return _tower(layers, connector, 2)


def _qwen():
    """It has a fused projection, RoPE, and an MLP after the merge."""
    angles = Buffer("angles", 20)
    final, merged = Buffer("final", RESIDUAL.width), Buffer("merged", 4 * RESIDUAL.width, True)
    up, inner = Buffer("merged_up", 83), Buffer("merged_inner", 83, narrow=True)
    connector = (
        _layer_norm("final_norm", RESIDUAL, final),
        ops.Merge(final, merged, 4),
        _linear(merged, up, "expand"),
        ops.Activate(up, inner, "gelu"),
        _linear(inner, _EMBEDDINGS, "connector"),
    )
    return _tower((_vit_layer(i, 2, 20, ["qkv"], angles) for i in range(2)), connector, 2, angles)


def _clamp(name, src, dst):
    bound = -np.inf if "down" in name else -1.25
    low = Weight(f"{name}_min", (), is_stored=False, offset=bound)
    return ops.Clamp(src, dst, low, Weight(f"{name}_max", (), is_stored=False, offset=1.5))


def _clamped_linear(src, dst, module):
    held = Buffer(f"held{src.width}", src.width, narrow=True)
    raw = Buffer(f"raw{dst.width}", dst.width)
    return (
        _clamp(f"{module}.input", src, held),
        _linear(held, raw, module, biased=False),
        _clamp(f"{module}.output", raw, dst),
    )


def _gemma_layer(index, angles):
    heads, kv_heads, size = 4, 2, 12
    normed, out = Buffer("wide_normed", RESIDUAL.width), Buffer("out", RESIDUAL.width)
    widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    parts = [*map(Buffer, widths, widths.values())]
    qkv = Buffer(f"qkv{index % 2}", sum(widths.values()))
    attended = Buffer("attended", heads * size)
    gate, up, inner = Buffer("gate", 45), Buffer("up", 45), Buffer("inner", 45)

    def norm_heads(name, first, count):
        weight = Weight(f"{index}.{name}_norm.weight", (size,))
        return ops.NormHeads(qkv, first * size, count, weight, None, 1e-6, centred=False)

    return (
        _rms_norm(f"{index}.attention_norm", RESIDUAL, normed),
        *(op for part in parts for op in _clamped_linear(normed, part, f"{index}.{part.name}")),
        ops.Gather(tuple(part.columns() for part in parts), qkv),
        norm_heads("q", 0, heads),
        norm_heads("k", heads, kv_heads),
        norm_heads("v", heads + kv_heads, kv_heads),
        ops.Rope(qkv, angles, heads + kv_heads, size, num_sections=2),
        ops.AttendAll(qkv, attended, heads, kv_heads, size, 0.4),
        *_clamped_linear(attended, out, f"{index}.out"),
        _rms_norm(f"{index}.after_attention", out, RESIDUAL, accumulate=True),
        _rms_norm(f"{index}.mlp_norm", RESIDUAL, normed),
        *_clamped_linear(normed, gate, f"{index}.gate"),
        *_clamped_linear(normed, up, f"{index}.up"),
        ops.Gate(up.columns(), gate.columns(), inner, "gelu_tanh"),
        *_clamped_linear(inner, out, f"{index}.down"),
        _rms_norm(f"{index}.after_mlp", out, RESIDUAL, accumulate=True),
    )


def _gemma():
    """It has clamps, grouped heads, RoPE in sections and a mean of patches."""
    angles, pooled = Buffer("angles", 12), Buffer("pooled", RESIDUAL.width)
    mean, scale = (Weight(f"std.{name}", (pooled.width,)) for name in ("bias", "weight"))
    connector = (
        ops.Merge(RESIDUAL, pooled, 9),
        ops.Standardize(pooled, 1.7, mean, scale),
        _rms_norm("final_norm", pooled, _NORMED),
        _linear(_NORMED, _EMBEDDINGS, "connector", biased=False),
    )
    return _tower((_gemma_layer(index, angles) for index in range(2)), connector, 3, angles)


TOWERS = {"siglip": siglip(), "qwen": _qwen(), "gemma": _gemma()}


def random_crop(tower, num_tokens, seed=0):
    """What `Tower.inputs` would give."""
    rng, count = np.random.default_rng(seed), num_tokens * tower.merge_size**2
    inputs = {each: rng.standard_normal((count, each.width)) for each in (PIXELS, RESIDUAL)}
    if tower.angles:
        angles = rng.uniform(0, 2 * np.pi, (count, tower.angles.width // 2))
        inputs[tower.angles] = np.hstack([np.cos(angles), np.sin(angles)])
    return {buffer: np.float32(values) for buffer, values in inputs.items()}
