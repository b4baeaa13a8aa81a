"""Small programs, and random weights and adapters for them."""

import zlib
from dataclasses import replace

import numpy as np

from multigraft.backends.interface import ModuleDelta
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import LayerScale, Parallel
from multigraft.model.blocks.layer_inputs import LayerInputGate, LayerInputs
from multigraft.model.blocks.mlp import Latent, Mixture, Mlp
from multigraft.model.blocks.recurrent import GatedDeltaNet, Mamba2, ShortConv
from multigraft.model.builder import NormStyle
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Angles, Attend, ClampedSwiglu, Linear, Routing
from multigraft.model.program import build_program, projections
from multigraft.model.rope import Rotary
from multigraft.model.spec import Names, Spec

MAX_POSITIONS = 640
VOCAB_SIZE = 101


def rotary(num_pairs, magnitude=1.0):
    frequencies = np.float32(1000.0 ** -(np.arange(num_pairs) / num_pairs))
    return Rotary(tuple(frequencies.tolist()), magnitude)


_HEAD_NORMS = "{}.q_norm", "{}.k_norm"
_ATTENTION = Attention(
    norm="{}.attention_norm",
    qkv=("{}.q", "{}.k", "{}.v"),
    out="{}.out",
    num_heads=6,
    num_kv_heads=2,
    head_size=20,
    scale=0.22,
    rotary=rotary(10),
)
_MLP = Mlp(
    norm="{}.mlp_norm", up=("{}.gate", "{}.up"), down="{}.down", inner_size=107, activation="silu"
)
_EXPERTS = Mixture(
    norm="{}.mlp_norm",
    router="{}.router",
    experts="{}",
    parts=("gate", "up", "down"),
    num_experts=5,
    inner_size=43,
    activation="silu",
    routing=Routing(2),
)
_LLAMA = Spec(
    names=Names("tokens", "norm", head="head"),
    vocab_size=VOCAB_SIZE,
    max_positions=MAX_POSITIONS,
    hidden_size=72,
    layers=((_ATTENTION, _MLP), (replace(_ATTENTION, scale=0.3), _MLP)),
    norms=NormStyle(1e-5),
    tied_head=False,
)
_GPT2 = replace(
    _LLAMA.with_blocks(Mlp, up=("{}.up",), gated=False, activation="gelu_tanh", biased=True)
    .with_blocks(Attention, qkv=("{}.qkv",), num_heads=3, num_kv_heads=3, head_size=24)
    .with_blocks(Attention, rotary=None, qkv_bias=True, out_bias=True),
    names=replace(_LLAMA.names, positions="positions"),
    norms=NormStyle(1e-5, centred=True, biased=True),
    tied_head=True,
)


def _with_layers(*layers, **changes):
    return replace(_LLAMA, layers=layers, **changes)


_GEMMA = (
    _with_layers(
        (replace(_ATTENTION, scale=0.5, rotary=rotary(7, 1.2), window=21), _MLP),
        (replace(_ATTENTION, scale=0.4, rotary=None), _MLP),
        (replace(_ATTENTION, scale=0.4, window=40), _MLP),
        embedding_scale=1.7,
        logit_cap=2.5,
    )
    .with_blocks(Attention, query_key_norms=_HEAD_NORMS, soft_cap=3.0)
    .with_blocks(Attention, output_norm="{}.after_attention")
    .with_blocks(Mlp, output_norm="{}.after_mlp")
)
_MPT = replace(
    _GPT2.with_blocks(
        Attention,
        query_key_norms=_HEAD_NORMS,
        whole_norms=True,
        slopes=(0.5, 0.06, 0.01),
        qkv_clip=1.5,
    ),
    names=_LLAMA.names,
    residual_scale=0.6,
    logit_scale=0.25,
)
_MIXTURE = _with_layers(*[(replace(_ATTENTION, window=33), _EXPERTS)] * 2)
LLAMA, GPT2, GEMMA, MPT, MIXTURE = map(build_program, (_LLAMA, _GPT2, _GEMMA, _MPT, _MIXTURE))

_RECURRENT = {"norm": "{}.mixer_norm", "module": "{}.mixer"}
_DELTA_NET = GatedDeltaNet(
    **_RECURRENT,
    taps=4,
    activation="silu",
    num_key_heads=2,
    num_value_heads=4,
    key_size=12,
    value_size=21,
)
_QWEN_NEXT = _with_layers(
    (_DELTA_NET, _MLP),
    (
        replace(_ATTENTION, gate_in_query=True, rotary=rotary(4)),
        replace(_EXPERTS, shared=_MLP, shared_gate="{}.shared_gate"),
    ),
    (replace(_DELTA_NET, fused_by_head=True), _MLP),
)
_NEMOTRON = _with_layers(
    (
        Mamba2(
            **_RECURRENT,
            taps=4,
            conv_bias=True,
            activation="silu",
            num_groups=2,
            num_heads=6,
            state_size=11,
            head_size=18,
            dt_limit=(0.2, 1.5),
            biased=True,
        ),
    ),
    (replace(_ATTENTION, rotary=None),),
    (
        replace(
            _EXPERTS,
            parts=("up", "down"),
            num_experts=9,
            activation="relu2",
            routing=Routing(3, sigmoid=True, num_groups=3, top_groups=2, eps=0.1, scale=0.8),
            choice_bias="{}.choice_bias",
            latent=Latent("{}.to_latent", "{}.from_latent", 38),
            shared=replace(_MLP, up=("{}.up",), gated=False, activation="relu2"),
        ),
    ),
    residual_scale=0.6,
)
_CONV = ShortConv(**_RECURRENT, taps=7, conv_bias=True)
_LFM = _with_layers(
    (_CONV, _MLP),
    (replace(_ATTENTION, window=21, head_gate="{}.head_gate", query_growth=(0.4, 16)), _MLP),
    (replace(_CONV, taps=3), _MLP),
)
_GPT_OSS = _with_layers(
    *(
        (
            replace(_ATTENTION, window=window, sinks="{}.sinks"),
            replace(_EXPERTS, biased=True, activation=ClampedSwiglu(1.702, 1.2)),
        )
        for window in (21, 0)
    )
)
_INPUTS = LayerInputs(
    table="tokens_per_layer",
    projection="per_layer",
    norm="per_layer_norm",
    vocab_size=VOCAB_SIZE,
    num_layers=4,
    size=14,
)
_LOCAL = replace(_ATTENTION, window=21, query_key_norms=_HEAD_NORMS, value_norm="{}.v_norm")
_GLOBAL = replace(_LOCAL, window=0, num_kv_heads=1, head_size=32, values_from_keys=True)
_ROUTED = replace(
    _EXPERTS,
    norm="{}.experts_norm",
    output_norm="{}.after_experts",
    router_norm="{}.router_norm.weight",
    expert_scales="{}.expert_scales.weight",
)
_GEMMA4 = _with_layers(
    *(
        (
            attention,
            Parallel((replace(_MLP, output_norm="{}.after_mlp"), _ROUTED), "{}.after_both"),
            LayerInputGate(inputs=_INPUTS, gate="{}.inner", out="{}.outer", activation="gelu_tanh"),
            LayerScale("{}.scale.weight"),
        )
        for attention in (
            _LOCAL,
            _GLOBAL,
            replace(_LOCAL, kv_layer=0),
            replace(_GLOBAL, kv_layer=1),
        )
    ),
    before_layers=(_INPUTS,),
)
QWEN_NEXT, NEMOTRON, LFM, GPT_OSS, GEMMA4 = map(
    build_program, (_QWEN_NEXT, _NEMOTRON, _LFM, _GPT_OSS, _GEMMA4)
)
# Their layers differ in the cache that they keep.
HYBRIDS = {
    "qwen-next": QWEN_NEXT,
    "nemotron": NEMOTRON,
    "lfm": LFM,
    "gpt-oss": GPT_OSS,
    "gemma4": GEMMA4,
}


def with_images(program, is_bidirectional=lambda op: False, has_mrope=False):
    def changed(op):
        if op is program[0]:
            return replace(op, takes_images=True)
        if isinstance(op, Attend):
            return replace(op, is_bidirectional=is_bidirectional(op))
        if isinstance(op, Angles) and has_mrope:
            axes = tuple(pair % 3 for pair in range(len(op.rotary.frequencies)))
            return replace(op, rotary=replace(op.rotary, axes=axes))
        return op

    return tuple(map(changed, program))


def random_weight(weight):
    """Values that depend on the name alone, scaled so that activations stay near 1."""
    noise = np.random.default_rng(zlib.crc32(weight.name.encode())).standard_normal(weight.shape)
    if not weight.shape:  # a clamp's bound
        return np.full((), weight.offset, np.float32)
    if weight.name == "identity":
        return np.eye(weight.shape[0], dtype=np.float32)
    if len(weight.shape) == 1:
        return np.float32(0.3 * noise + weight.name.endswith("weight"))
    is_table = weight.name.startswith(("tokens", "positions"))
    return np.float32(noise if is_table else noise / np.sqrt(weight.shape[-1]))


def random_adapter(program, ranks, seed=0, dtype=np.float32):
    """`ranks` is one rank for all modules, or ranks by the ending of a module's name."""
    rng, modules = np.random.default_rng(seed), {}
    for name, part in projections(program).items():
        for ending, rank in (ranks if isinstance(ranks, dict) else {"": ranks}).items():
            if name.endswith(ending):
                outputs, inputs = part.weight.shape
                a = rng.standard_normal((rank, inputs)) / np.sqrt(inputs)
                b = rng.standard_normal((outputs, rank)) / np.sqrt(rank)
                modules[name] = ModuleDelta(a.astype(dtype), b.astype(dtype), rng.uniform(0.3, 0.6))
    assert modules
    return modules


def expose(buffer):
    """A last op whose logits are the values of `buffer`."""
    identity = Weight("identity", (buffer.width, buffer.width))
    return Linear(buffer, Buffer("logits", buffer.width), (Projection("identity", identity),))
