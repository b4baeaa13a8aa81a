"""A file with the keys and names of Ollama's converter is the model that llama.cpp's gives."""

import pytest

from multigraft.errors import ModelError
from multigraft.model.gguf.ollama import respelled
from multigraft.text.tokenizer_files.gguf.load import load_gguf_tokenizer
from tests.model.gguf.convert import fuse
from tests.model.gguf.families import small_model
from tests.model.gguf.test_families import assert_same, opened
from tests.model.gguf.writing import write

_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_QWEN = {
    "image_token_id": 5,
    "mrope_sections": [1, 1, 0],
    "rope.mrope_interleaved": True,
    "rope.mrope_section": [1, 1, 0],
    "ssm.v_head_reordered": True,
    "vision_end_token_id": 6,
    "vision_start_token_id": 7,
}
_YARN = {f"rope.scaling.yarn_beta_{x}": f"rope.scaling.beta_{x}" for x in ("fast", "slow")}
_OLMO_ROPE = _GEMMA3_ROPE | {
    "full_attention": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "attention_factor": 1.25,
        "original_max_position_embeddings": 32,
    }
}
_GPT_OSS = {
    "architecture": "gptoss",
    "moved": dict.fromkeys(("rope.scaling.type", "expert_feed_forward_length")),
    "names": {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"},
}


def as_ollama(architecture=None, moved=(), added=(), names=(), extra=()):
    """An `edit`. `moved` renames keys, or drops them with None, and `names` respells tensors."""

    def edit(metadata, tensors):
        old = metadata.pop("general.architecture")
        keys = {key.removeprefix(f"{old}."): metadata.pop(key) for key in list(metadata)}
        keys = {dict(moved).get(key, key): value for key, value in keys.items()} | dict(added)
        metadata["general.architecture"] = new = architecture or old
        metadata |= {f"{new}.{key}": value for key, value in keys.items() if key}
        for ours, theirs in dict(names).items():
            found = [name for name in tensors if ours in name]
            assert found
            tensors |= {name.replace(ours, theirs): tensors.pop(name) for name in found}
        tensors |= dict.fromkeys(extra, tensors["token_embd.weight"])

    return edit


CASES = {
    "gemma3 4B": (
        "gemma3",
        {"rope_parameters": _GEMMA3_ROPE, "rms_norm_eps": 1e-6},
        as_ollama(
            moved=dict.fromkeys(
                [f"rope.{k}" for k in ("freq_base", "freq_base_swa", "scaling.factor")]
                + ["rope.scaling.type", "attention.layer_norm_rms_epsilon"]
            ),
            added={"vision.block_count": 27, "mm.tokens_per_image": 256},
            extra=["v.patch_embedding.weight", "mm.mm_input_projection.weight"],
        ),
    ),
    "gemma3 1B": (
        "gemma3",
        {"final_logit_softcapping": None},
        as_ollama(
            moved={
                "rope.freq_base": "rope.global.freq_base",
                "rope.freq_base_swa": "rope.local.freq_base",
            },
            added={"final_logit_softcapping": 30.0},
        ),
    ),
    "gemma4": (
        "gemma4",
        {
            "enable_moe_block": True,
            "num_experts": 2,
            "top_k_experts": 1,
            "moe_intermediate_size": 8,
        },
        as_ollama(
            names={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
            extra=["model.vision_tower.std_bias", "a.blk.0.attn_q.weight"],
        ),
    ),
    "gpt-oss": ("gpt_oss", {}, as_ollama(**_GPT_OSS)),
    "lfm2": ("lfm2", {}, as_ollama(names={"token_embd_norm": "output_norm"})),
    "ministral 3": (
        "ministral3",
        {},
        as_ollama(
            moved=_YARN
            | {
                "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
                "attention.temperature_scale": "rope.scaling_beta",
            },
            added={"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2},
        ),
    ),
    "mistral small": (
        "mistral",
        {},
        as_ollama(
            "mistral3",
            added={"rope.scaling.type": ""}
            | {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")},
        ),
    ),
    "olmo 3": (
        "olmo3",
        {"rope_parameters": _OLMO_ROPE},
        as_ollama("olmo3", {"rope.scaling.yarn_attn_factor": "rope.scaling.attn_factor"}),
    ),
    "qwen 3.5": (
        "qwen3_5_moe",
        {},
        as_ollama(
            added=_QWEN | {"feed_forward_length": 0, "norm_top_k_prob": True},
            names={"ssm_dt.bias": "ssm_dt"},
            extra=["mtp.fc.weight"],
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_model(name, tmp_path):
    case, changes, edit = CASES[name]
    folder, _ = small_model(case, tmp_path, **changes)
    assert_same(opened(folder), opened(folder, "ollama", edit=edit))


def test_gpt_oss_with_interleaved_experts_is_refused(tmp_path):
    def edit(metadata, tensors):
        fuse(metadata, tensors)
        as_ollama(**_GPT_OSS)(metadata, tensors)

    with pytest.raises(ModelError, match="'gptoss' is not supported"):
        opened(small_model("gpt_oss", tmp_path)[0], edit=edit)


def test_neither_of_two_spellings_is_lost():
    tensors = {"blk.0.ssm_dt": 1, "blk.0.ssm_dt.bias": 2}
    assert respelled({"general.architecture": "qwen35"}, tensors)[1] == tensors


@pytest.mark.parametrize(
    ("architecture", "keys", "wanted"),
    [
        ("gemma3", {"model": "llama"}, ["a", "▁", "a"]),
        ("gemma4", {"model": "llama", "merges": ["a a"]}, ["a", "▁", "a"]),
        ("llama", {"model": "llama"}, ["▁", "a", "▁", "a"]),
    ],
)
def test_gemma_puts_no_space_first(architecture, keys, wanted, tmp_path):
    keys = keys | {"tokens": ["<unk>", "<s>", "</s>", "a", "▁", "aa"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write(tmp_path / "m.gguf", {}, metadata, architecture=architecture)
    assert load_gguf_tokenizer(path).tokenize("a a") == wanted


@pytest.mark.parametrize(
    ("architecture", "tokens", "pre"),
    [
        ("gptoss", [], "gpt-4o"),
        ("mistral3", [], "tekken"),
        ("llama", [""] * 128009 + ["<|eot_id|>"], "llama-bpe"),
        ("llama", ["<|eot_id|>"], "default"),
    ],
    ids=["gpt-oss", "mistral", "llama 3", "unknown"],
)
def test_a_pre_tokenizer_that_is_not_named(architecture, tokens, pre):
    keys = {"model": "gpt2", "pre": "default", "tokens": tokens}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    found, _ = respelled(metadata | {"general.architecture": architecture}, {})
    assert found["tokenizer.ggml.pre"] == pre
