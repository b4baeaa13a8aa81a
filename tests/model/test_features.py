"""The small models can tell whether a feature is there: without it, logprobs move."""

from dataclasses import fields, replace

import numpy as np
import pytest

from multigraft.model.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import build_program
from multigraft.model.spec import Spec
from tests.backends.interpreter import forward, log_softmax
from tests.model.small import PIECES, SETTINGS, WINDOW, small_model

TOKENS = np.random.default_rng(0).integers(0, len(PIECES), 3 * WINDOW).tolist()
BIASES = "qkv_bias attention_out_bias"
GEMMA = f"{BIASES} norm_offset embedding_scale"
GEMMA2 = f"{GEMMA} window alternation attention_scale output_norms"
GEMMA3 = f"{GEMMA2} query_key_norms rope_scaling rotary_by_layer"
FEATURES = {
    "gemma": GEMMA,
    "gemma2": f"{GEMMA2} attention_cap logit_cap",
    "gemma3": f"{GEMMA3} logit_cap",
    "gemma3_multimodal": GEMMA3,
    "granite": f"{BIASES} mlp_bias attention_scale embedding_scale residual_scale logit_scale",
    "llama3": f"{BIASES} mlp_bias rope_scaling",
    "ministral": "window alternation",
    "mistral": "window",
    "mixtral": "window top_k normalize",
    "mpt": "slopes qkv_clip layer_norm attention_scale",
    "phi3": "window rope_scaling magnitude partial_rotary",
    "qwen1": "qkv_bias",
    "qwen2": "qkv_bias window alternation rope_scaling magnitude",
    "qwen3": f"{BIASES} window alternation rope_scaling magnitude query_key_norms",
    "qwen3_moe": f"{BIASES} window query_key_norms top_k normalize",
    "smollm3": f"{BIASES} mlp_bias window alternation rotary_by_layer",
}


def with_layers(spec, **changes):
    return replace(spec, layers=tuple(replace(layer, **changes) for layer in spec.layers))


def with_last_rotary(spec, **changes):
    *others, last = spec.layers
    return replace(spec, layers=(*others, replace(last, rotary=replace(last.rotary, **changes))))


def without(spec, feature, theta):
    last = spec.layers[-1]
    match feature:
        case "window":
            return with_layers(spec, window=0)
        case "alternation":
            return with_layers(spec, window=WINDOW)
        case "attention_scale":
            return with_layers(spec, attention_scale=spec.head_size**-0.5)
        case "rotary":
            return with_layers(spec, rotary=None)
        case "rotary_by_layer":
            return with_layers(spec, rotary=spec.layers[0].rotary)
        case "magnitude":
            return with_last_rotary(spec, magnitude=1.0)
        case "rope_scaling":
            pairs = len(last.rotary.frequencies)
            return with_last_rotary(spec, frequencies=tuple(theta ** -(np.arange(pairs) / pairs)))
        case "partial_rotary":
            return with_last_rotary(spec, frequencies=2 * last.rotary.frequencies)
        case "query_key_norms" | "output_norms":
            return replace(spec, names=replace(spec.names, **{feature: None}))
        case "top_k":
            return replace(spec, mixture=replace(spec.mixture, top_k=spec.mixture.num_experts))
        case "normalize":
            return replace(spec, mixture=replace(spec.mixture, normalize=False))
        case "activation":
            return replace(spec, activation="gelu" if spec.activation == "silu" else "silu")
        case "norm_eps":
            return replace(spec, norm_eps=1e-6)
    [default] = [field.default for field in fields(Spec) if field.name == feature]
    return replace(spec, **{feature: default})


@pytest.mark.parametrize("family", SETTINGS)
def test_switching_off_any_feature_moves_logprobs(tmp_path, family):
    model = open_model(str(small_model(family, tmp_path)), Hub(), None, None)
    spec, theta = model.spec, 900.0 if "gemma3" in family else 300.0

    def logprobs(spec, read=model.read):
        return log_softmax(forward(build_program(spec), read, TOKENS))

    def with_plain_norms(weight):
        is_norm = len(weight.shape) == 1 and weight.name.endswith("weight")
        is_final = weight.module == spec.names.final_norm  # which would hide the others
        return np.ones(weight.shape) if is_norm and not is_final else model.read(weight)

    features = [*FEATURES[family].split(), "activation", "norm_eps"]
    features += [] if spec.slopes else ["rotary"]
    found = {feature: logprobs(without(spec, feature, theta)) for feature in features}
    found["norm weights"] = logprobs(spec, with_plain_norms)
    whole = logprobs(spec)
    moves = {feature: abs(values - whole).max() for feature, values in found.items()}
    assert min(moves.values()) > 0.05, moves
