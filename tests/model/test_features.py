"""The small models can tell whether a feature is there: without it, logprobs move."""

import re
from dataclasses import is_dataclass, replace

import numpy as np
import pytest

from multigraft.model import ops
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import Branch
from multigraft.model.blocks.mlp import Latent, Mixture, Mlp
from multigraft.model.blocks.recurrent import Mamba2, Recurrent
from multigraft.model.builder import NormStyle
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import build_program, weights
from multigraft.model.rope import Rotary
from multigraft.model.spec import Spec
from tests.backends.interpreter import forward, log_softmax
from tests.model.settings import PIECES, SETTINGS, WINDOW
from tests.model.small import small_model

TOKENS = np.random.default_rng(0).integers(0, len(PIECES), 3 * WINDOW).tolist()
BIASES = "qkv_bias out_bias"
YARN = "rotary rope_scaling magnitude"
GEMMA = f"rotary {BIASES} norm_offset embedding_scale"
GEMMA2 = f"{GEMMA} window alternation attention_scale output_norms"
GEMMA3 = f"{GEMMA2} query_key_norms rope_scaling rotary_by_layer"
GEMMA4 = (
    f"rotary {BIASES} embedding_scale window alternation attention_scale output_norms logit_cap "
    "query_key_norms value_norm unturned_pairs"
)
GEMMA4_EXPERTS = "top_k normalize expert_scales router_norm"
MULTIPLIERS = "attention_scale embedding_scale residual_scale logit_scale"
MAMBA = "conv_bias conv_activation mamba_bias norm_groups"
LFM = "rotary query_key_norms conv_bias"
MINISTRAL3 = f"{YARN} query_growth"
QWEN3_5 = f"rotary {BIASES} partial_rotary query_key_norms norm_offset conv_activation gates"
SHARED = "top_k shared_expert shared_gate"
FEATURES = {
    "gemma": GEMMA,
    "gemma2": f"{GEMMA2} attention_cap logit_cap",
    "gemma3": f"{GEMMA3} logit_cap",
    "gemma3_multimodal": GEMMA3,
    "gemma4": f"{GEMMA4} {GEMMA4_EXPERTS} gates",
    "gemma4_multimodal": f"{GEMMA4} {GEMMA4_EXPERTS} gates values_from_keys",
    "gemma4_unified": GEMMA4,
    "gpt_oss": f"{YARN} {BIASES} window alternation sinks top_k normalize expert_bias clamp",
    "granite": f"rotary {BIASES} mlp_bias {MULTIPLIERS}",
    "granite4": f"rotary {BIASES} {MULTIPLIERS} {MAMBA} top_k normalize shared_expert",
    "lfm2": f"{LFM} gates",
    "lfm2_moe": f"{LFM} top_k normalize sigmoid choice_bias routing_scale",
    "lfm3": f"{LFM} {BIASES} window alternation head_gate output_norms unturned_pairs",
    "llama3": f"rotary {BIASES} mlp_bias rope_scaling",
    "ministral": "rotary window alternation",
    "ministral3": f"{MINISTRAL3} window",
    "mistral": "rotary window",
    "mistral3": MINISTRAL3,
    "mixtral": "rotary window top_k normalize",
    "mpt": "slopes qkv_clip layer_norm attention_scale",
    "nemotron_h": f"{MAMBA} dt_limit mlp_bias top_k normalize sigmoid choice_bias routing_scale "
    "expert_groups shared_expert latent_bias",
    "olmo3": f"{YARN} {BIASES} window alternation output_norms query_key_norms rotary_by_layer",
    "phi3": f"{YARN} window partial_rotary",
    "qwen1": "rotary qkv_bias",
    "qwen2": f"{YARN} qkv_bias window alternation",
    "qwen3": f"{YARN} {BIASES} window alternation query_key_norms",
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": f"{QWEN3_5} {SHARED} normalize",
    "qwen3_5_multimodal": QWEN3_5,
    "qwen3_moe": f"rotary {BIASES} window query_key_norms top_k normalize",
    "qwen3_next": f"{QWEN3_5} {SHARED} unnormalized",
    "smollm3": f"rotary {BIASES} mlp_bias window alternation rotary_by_layer",
}


def other(activation):
    return "gelu" if activation == "silu" else "silu"


def switches(spec, theta):
    """For each feature: a class, and the values or functions of it that replace its fields."""
    first, last = (spec.blocks(Attention)[index] for index in (0, -1))

    def unscaled(block):
        if block.rotary != last.rotary:
            return block.rotary
        pairs = len(block.rotary.frequencies)
        return replace(block.rotary, frequencies=tuple(theta ** -(np.arange(pairs) / pairs)))

    return {
        "activation": (Mlp | Mixture, {"activation": lambda block: other(block.activation)}),
        "alternation": (Attention, {"window": WINDOW}),
        "attention_cap": (Attention, {"soft_cap": 0.0}),
        "attention_scale": (Attention, {"scale": lambda block: block.head_size**-0.5}),
        "choice_bias": (Mixture, {"choice_bias": None}),
        "clamp": (Mixture, {"activation": lambda block: block.activation._replace(limit=1e9)}),
        "conv_activation": (Recurrent, {"activation": "identity"}),
        "conv_bias": (Recurrent, {"conv_bias": False}),
        "dt_limit": (Mamba2, {"dt_limit": (0.0, np.inf)}),
        "embedding_scale": (Spec, {"embedding_scale": 1.0}),
        "expert_bias": (Mixture, {"biased": False}),
        "expert_groups": (ops.Routing, {"num_groups": 1, "top_groups": 1}),
        "expert_scales": (Mixture, {"expert_scales": None}),
        "gates": (ops.Gate, {"function": lambda op: other(op.function)}),
        "head_gate": (Attention, {"head_gate": None}),
        "latent_bias": (Latent, {"biased": False}),
        "layer_norm": (NormStyle, {"centred": False}),
        "logit_cap": (Spec, {"logit_cap": 0.0}),
        "logit_scale": (Spec, {"logit_scale": 1.0}),
        "magnitude": (Rotary, {"magnitude": 1.0}),
        "mamba_bias": (Mamba2, {"biased": False}),
        "mlp_bias": (Mlp, {"biased": False}),
        "norm_eps": (NormStyle, {"eps": 1e-6}),
        "norm_groups": (ops.Norm, {"num_groups": 1}),
        "norm_offset": (NormStyle, {"offset": 0.0}),
        "normalize": (ops.Routing, {"normalize": False}),
        "out_bias": (Attention, {"out_bias": False}),
        "output_norms": (Branch, {"output_norm": None}),
        "partial_rotary": (
            Rotary,
            {"frequencies": lambda each: (*each.frequencies, 0.0), "axes": ()},
        ),
        "qkv_bias": (Attention, {"qkv_bias": False}),
        "qkv_clip": (Attention, {"qkv_clip": 0.0}),
        "query_growth": (Attention, {"query_growth": None}),
        "query_key_norms": (Attention, {"query_key_norms": None}),
        "residual_scale": (Spec, {"residual_scale": 1.0}),
        "rope_scaling": (Attention, {"rotary": unscaled}),
        "rotary": (Attention, {"rotary": None}),
        "rotary_by_layer": (Attention, {"rotary": first.rotary}),
        "router_norm": (Mixture, {"router_norm": None}),
        "routing_scale": (ops.Routing, {"scale": 1.0}),
        "shared_expert": (Mixture, {"shared": None}),
        "shared_gate": (Mixture, {"shared_gate": None}),
        "sigmoid": (ops.Routing, {"sigmoid": False}),
        "sinks": (Attention, {"sinks": None}),
        "slopes": (Attention, {"slopes": ()}),
        "top_k": (ops.Routing, {"top_k": lambda routing: routing.top_k + 1}),
        "unnormalized": (ops.Routing, {"normalize": True}),
        "unturned_pairs": (
            Rotary,
            {"frequencies": lambda each: tuple(f or 0.02 for f in each.frequencies)},
        ),
        "value_norm": (Attention, {"value_norm": None}),
        "values_from_keys": (Attention, {"values_from_keys": True}),
        "window": (Attention, {"window": 0}),
    }


def changed(value, kind, changes):
    """`value`, with the changes made in every instance of `kind` that it holds."""
    if type(value) is tuple:
        return tuple(changed(each, kind, changes) for each in value)
    if not is_dataclass(value):
        return value
    fields = {name: changed(each, kind, changes) for name, each in vars(value).items()}
    if isinstance(value, kind):
        fields |= {name: new(value) if callable(new) else new for name, new in changes.items()}
    return replace(value, **fields)


@pytest.fixture(scope="module", params=SETTINGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    return open_model(str(small_model(family, tmp_path_factory.mktemp(family))), Hub(), None, None)


def logprobs(program, read):
    return log_softmax(forward(program, read, TOKENS))


def test_switching_off_any_feature_moves_logprobs(family, model):
    whole, moves = logprobs(model.program, model.read), {}
    known = switches(model.spec, 900.0 if "gemma3" in family else 300.0)
    for feature in (*FEATURES[family].split(), "activation", "norm_eps"):
        kind, changes = known[feature]
        if kind in (ops.Gate, ops.Norm):
            program = changed(model.program, kind, changes)
        else:
            program = build_program(changed(model.spec, kind, changes))
        moves[feature] = abs(logprobs(program, model.read) - whole).max()
    assert {feature: move for feature, move in moves.items() if not move > 0.05} == {}


def test_losing_any_kind_of_vector_moves_logprobs(model):
    """Norms' weights, layer scalars, decay rates and the like, each replaced by ones."""

    def kind(weight):
        return re.sub(r"\d+\.", "", weight.name)

    whole, moves = logprobs(model.program, model.read), {}
    vectors = (w for w in weights(model.program) if len(w.shape) == 1 and w.is_stored)
    for lost in {kind(w) for w in vectors if not w.name.endswith(".bias")}:

        def read(weight, lost=lost):
            return np.ones(weight.shape) if kind(weight) == lost else model.read(weight)

        moves[lost] = abs(logprobs(model.program, read) - whole).max()
    assert {name: move for name, move in moves.items() if not move > 0.05} == {}
