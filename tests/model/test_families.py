"""A family's op list, run by the interpreter, computes what transformers computes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from multigraft.model.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import projections
from tests.backends.interpreter import forward, log_softmax

TOKENS = np.random.default_rng(0).integers(0, 83, 60).tolist()
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.5, 2.0],
    "long_factor": [1.2, 2.0, 3.5, 6.0],
    **ORIGINAL,
}


def assert_equals_transformers(folder, tokens=TOKENS, max_model_len=None):
    model = open_model(str(folder), Hub(), None, max_model_len)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    found = log_softmax(forward(model.program, model.read, tokens))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 0.01}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 14}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 24, "layer_norm_epsilon": 0.01}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
def test_settings(random_model, tmp_path, family, settings):
    random_model(family, **settings).save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    ("rope", "max_positions"),
    [
        ({"rope_type": "default"}, 128),
        ({"rope_type": "linear", "factor": 2.5}, 320),
        ({"rope_type": "dynamic", "factor": 2.0}, 128),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            },
            128,
        ),
        (YARN, 128),
        (YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}, 128),
        (YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, 128),
        (YARN | {"attention_factor": 0.8}, 128),
    ],
    ids=str,
)
def test_rope_scaling(random_model, tmp_path, rope, max_positions):
    random_model("llama", rope_parameters={"rope_theta": 300.0, **rope}).save_pretrained(tmp_path)
    assert assert_equals_transformers(tmp_path).spec.max_positions == max_positions


@pytest.mark.parametrize(("max_model_len", "length", "limit"), [(None, 32, 32), (100, 60, 128)])
def test_longrope_takes_its_factors_from_the_length(
    random_model, tmp_path, max_model_len, length, limit
):
    rope = {"rope_theta": 300.0, **LONGROPE}
    random_model("llama", rope_parameters=rope).save_pretrained(tmp_path)
    model = assert_equals_transformers(tmp_path, TOKENS[:length], max_model_len)
    assert model.spec.max_positions == limit


def test_rope_as_older_configs_spell_it(folder, edit):
    before = open_model(str(folder), Hub(), None, None).spec.layers[0].rotary
    scaling = {"type": "linear", "factor": 2.0}
    edit(folder / "config.json", rope_parameters=None, rope_theta=100.0, rope_scaling=scaling)
    after = assert_equals_transformers(folder).spec.layers[0].rotary
    assert (before.frequencies[2], after.frequencies[2]) == pytest.approx((0.01, 0.05))


def test_sharded_checkpoint(folder):
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_equals_transformers(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_files(random_model, tmp_path, family, dtype):
    random_model(family).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    model = assert_equals_transformers(tmp_path)
    assert model.read(model.program[0].tokens).dtype.name == dtype


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpoint_of_the_bare_trunk(random_model, tmp_path, family):
    model = random_model(family, tie_word_embeddings=True)
    model.base_model.save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    assert not any(name.startswith(model.base_model_prefix) for name in names)
    assert_equals_transformers(tmp_path)


def test_tied_pair_stored_as_the_head(random_model, tmp_path):
    random_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").clone()
    save_file({name: t.clone() for name, t in tensors.items()}, path, {"format": "pt"})
    assert_equals_transformers(tmp_path)


def test_stored_head_wins_over_a_config_that_ties_it(folder, edit):
    edit(folder / "config.json", tie_word_embeddings=True)
    assert not assert_equals_transformers(folder).spec.tied_head


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_linear_module_can_take_an_adapter(random_model, tmp_path, family):
    reference = random_model(family)
    reference.save_pretrained(tmp_path)
    modules = reference.named_modules()
    linear = {name for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")}
    assert projections(open_model(str(tmp_path), Hub(), None, None).program).keys() == linear
