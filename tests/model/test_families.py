"""A family's op list, run by the interpreter, computes what transformers computes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from multigraft.model.blocks.attention import Attention
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import projections
from tests.backends.interpreter import forward, log_softmax
from tests.model.settings import SETTINGS
from tests.model.small import auto_class, random_module, small_model

TOKENS = np.random.default_rng(0).integers(0, 83, 60).tolist()
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.5, 2.0],
    "long_factor": [1.2, 2.0, 3.5, 6.0],
    **ORIGINAL,
}


def assert_equals_transformers(folder, tokens=TOKENS, max_model_len=None, reference=None):
    model = open_model(str(folder), Hub(), None, max_model_len)
    if reference is None:
        loader = auto_class(AutoConfig.from_pretrained(folder))
        # Only eager attention applies soft caps and sinks.
        reference = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logits = reference(torch.tensor([tokens]), use_cache=False).logits[0]
    expected = logits.log_softmax(-1).numpy()
    found = log_softmax(forward(model.program, model.read, tokens))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize("family", SETTINGS)
def test_family(tmp_path, family):
    reference = random_module(family) if family == "qwen1" else None
    assert_equals_transformers(small_model(family, tmp_path), reference=reference)


def around(family, text, kind=None, **changes):
    """The changes that make a multimodal family hold the text model of another."""
    inner = {"model_type": text} | SETTINGS[text] | changes
    return family, {"text_config": inner, "model_type": kind or family}


_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_UNIFIED_VISION = {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8, "patch_size": 2}
_UNIFIED = around("gemma4_multimodal", "gemma4_unified", "gemma4_unified", pad_token_id=0)[1]
_QWEN_YARN = SETTINGS["qwen3_5"]["rope_parameters"] | YARN
FORMS = {
    "gemma4 without per-layer inputs": ("gemma4", {"hidden_size_per_layer_input": 0}),
    "gemma4 without shared KV": ("gemma4", {"num_kv_shared_layers": 0, "enable_moe_block": False}),
    "gemma4_unified multimodal": (
        "gemma4_multimodal",
        _UNIFIED | {"vision_config": _UNIFIED_VISION},
    ),
    "granite4 dense": ("granite4", _DENSE),
    "granite4 without Mamba": ("granite4", _DENSE | {"layer_types": ["full_attention"] * 2}),
    "granite4 without positions": ("granite4", {"position_embedding_type": "nope"}),
    "granite4 without attention": ("granite4", {"layer_types": ["linear_attention"] * 2}),
    "lfm2 with a given inner size": ("lfm2", {"block_auto_adjust_ff_dim": False}),
    "lfm2_moe with plain routing": (
        "lfm2_moe",
        {"use_expert_bias": False, "norm_topk_prob": False},
    ),
    "lfm3 without gate": ("lfm3", {"use_attention_gate": False}),
    "lfm3 without sandwich norms": ("lfm3", {"use_sandwich_norm": False, "conv_bias": False}),
    "mistral3 around mistral": around("mistral3", "mistral"),
    "nemotron_h without latent": ("nemotron_h", {"moe_latent_size": None, "norm_topk_prob": False}),
    "nemotron_h without attention": ("nemotron_h", {"hybrid_override_pattern": "M-M"}),
    "qwen3_5 with yarn": ("qwen3_5", {"rope_parameters": _QWEN_YARN}),
    "qwen3_5_moe multimodal": around("qwen3_5_multimodal", "qwen3_5_moe", "qwen3_5_moe"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_form_of_a_family(tmp_path, form):
    family, changes = FORMS[form]
    random_module(family, **changes).save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 0.01}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 14}),
        ("llama", {"attention_bias": True, "hidden_act": "relu2"}),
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
        ({"rope_type": "proportional", "partial_rotary_factor": 0.5}, 128),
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
    before = open_model(str(folder), Hub(), None, None).spec.blocks(Attention)[0].rotary
    scaling = {"type": "linear", "factor": 2.0}
    edit(folder / "config.json", rope_parameters=None, rope_theta=100.0, rope_scaling=scaling)
    after = assert_equals_transformers(folder).spec.blocks(Attention)[0].rotary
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
