"""Turn a spec into the straight list of ops that computes it."""

from collections.abc import Iterator

from multigraft.model.ops import (
    Activate,
    Angles,
    Attend,
    Buffer,
    Embed,
    Linear,
    Norm,
    Op,
    Program,
    Projection,
    Rope,
    Select,
    Weight,
)
from multigraft.model.spec import Spec


def build_program(spec: Spec) -> Program:
    return tuple(_ops(spec))


def projections(program: Program) -> dict[str, Projection]:
    """The modules that an adapter can change, by name."""
    return {part.module: part for op in program if isinstance(op, Linear) for part in op.parts}


def weights(program: Program) -> set[Weight]:
    found: list[Weight | None] = []
    for op in program:
        if isinstance(op, Embed):
            found += [op.tokens, op.positions]
        elif isinstance(op, Norm):
            found += [op.weight, op.bias]
        elif isinstance(op, Linear):
            found += [weight for part in op.parts for weight in (part.weight, part.bias)]
    return {weight for weight in found if weight}


def kv_values_per_token(program: Program) -> int:
    return sum(2 * op.num_kv_heads * op.head_size for op in program if isinstance(op, Attend))


def break_even_context(program: Program) -> float:
    """The context at which a token's attention takes as much arithmetic as its products."""
    products = sum(op.src.width * op.dst.width for op in program[:-1] if isinstance(op, Linear))
    return products / sum(2 * op.dst.width for op in program if isinstance(op, Attend))


def _ops(spec: Spec) -> Iterator[Op]:
    names, heads, kv_heads, size = spec.names, spec.num_heads, spec.num_kv_heads, spec.head_size
    qkv_widths = [heads * size, kv_heads * size, kv_heads * size]
    inner_widths = [spec.inner_size] * (1 + spec.gated)

    residual = Buffer("residual", spec.hidden_size)
    normed = Buffer("normed", spec.hidden_size, narrow=True)
    qkv = Buffer("qkv", sum(qkv_widths))
    attended = Buffer("attended", heads * size, narrow=True)
    inner = Buffer("inner", sum(inner_widths))
    activated = Buffer("activated", spec.inner_size, narrow=True)
    logits = Buffer("logits", spec.vocab_size)

    def norm(module: str) -> Norm:
        weight, bias = (Weight(f"{module}.{n}", (spec.hidden_size,)) for n in ("weight", "bias"))
        centred = spec.layer_norm
        return Norm(residual, normed, weight, bias if centred else None, spec.norm_eps, centred)

    def linear(
        src: Buffer, dst: Buffer, modules: list[str], widths: list[int], biased: bool
    ) -> Linear:
        parts = tuple(
            Projection(
                module,
                Weight(f"{module}.weight", (width, src.width), spec.transposed),
                Weight(f"{module}.bias", (width,)) if biased else None,
            )
            for module, width in zip(modules, widths if modules[1:] else [dst.width], strict=True)
        )
        return Linear(src, dst, parts, accumulate=dst is residual)

    def table(module: str, length: int) -> Weight:
        return Weight(f"{module}.weight", (length, spec.hidden_size))

    tokens = table(names.embed, spec.vocab_size)
    positions = table(names.positions, spec.max_positions) if names.positions else None
    yield Embed(residual, tokens, positions)
    if spec.rotary:
        angles = Buffer("angles", 2 * len(spec.rotary.frequencies))
        yield Angles(angles, spec.rotary)

    for layer, scale in enumerate(spec.attention_scales):
        to_qkv, to_inner = ([m.format(layer) for m in ms] for ms in (names.qkv, names.mlp_in))
        yield norm(names.attention_norm.format(layer))
        yield linear(normed, qkv, to_qkv, qkv_widths, spec.attention_bias)
        if spec.rotary:
            yield Rope(qkv, angles, heads + kv_heads, size)
        yield Attend(qkv, attended, layer, heads, kv_heads, size, scale)
        if layer == spec.num_layers - 1:
            # The cache is complete here, so the other rows have nothing more to give.
            yield Select((residual, attended))
        yield linear(
            attended, residual, [names.attention_out.format(layer)], [], spec.attention_bias
        )
        yield norm(names.mlp_norm.format(layer))
        yield linear(normed, inner, to_inner, inner_widths, spec.mlp_bias)
        yield Activate(inner, activated, spec.activation)
        yield linear(activated, residual, [names.mlp_out.format(layer)], [], spec.mlp_bias)

    yield norm(names.final_norm)
    head = tokens if spec.tied_head else table(names.head, spec.vocab_size)
    yield Linear(normed, logits, (Projection(names.head, head),))
