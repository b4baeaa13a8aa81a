"""Configs as the releases spell them, and options that a family refuses."""

import json
import math

import pytest

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.config import read_config
from multigraft.model.families import FAMILIES
from multigraft.model.program import build_program, weights
from tests.model.settings import SETTINGS

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def release(kind, *sizes, **settings):
    return {"model_type": kind, **dict(zip(_SIZES, sizes, strict=True)), **settings}


GEMMA = release("gemma", 256000, 2048, 16384, 18, 8, 1, 8192, hidden_act="gelu")
GEMMA3 = {
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "text_config": release("gemma3_text", 262208, 5376, 21504, 62, 32, 16, 131072)
    | {"head_dim": 128, "sliding_window": 1024}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
MPT = {"model_type": "mpt", "d_model": 4096, "n_heads": 32, "n_layers": 32, "max_seq_len": 2048}
QWEN1 = release("qwen", 151936, 4096, 22016, 32, 32, None, 32768, kv_channels=128, seq_length=8192)
FIRST_QWEN1 = {"model_type": "qwen", "vocab_size": 151936, "ffn_hidden_size": 22016} | {
    "n_embd": 4096,
    "n_head": 32,
    "n_layer": 32,
    "n_positions": 8192,
    "seq_length": 2048,
}
QWEN2 = release("qwen2", 151936, 896, 4864, 24, 14, 2, 32768, tie_word_embeddings=True)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
PHI3 = release("phi3", 32064, 3072, 8192, 32, 32, 32, 131072, rope_scaling=LONGROPE)


@pytest.fixture
def read(tmp_path):
    def read_settings(settings, max_model_len=None):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return read_config(tmp_path / "config.json", max_model_len)[0]

    return read_settings


@pytest.mark.parametrize(
    ("settings", "parameters", "length", "windows"),
    [
        (GEMMA, 2_506_172_416, 8192, {0}),
        (GEMMA3, 27_009_346_304, 131072, {0, 1024}),
        (MPT | {"vocab_size": 50432}, 6_649_286_656, 2048, {0}),
        (QWEN1, 7_721_324_544, 8192, {0}),
        (QWEN1 | {"use_dynamic_ntk": False, "use_logn_attn": False}, 7_721_324_544, 32768, {0}),
        (FIRST_QWEN1, 7_721_324_544, 2048, {0}),
        (QWEN2 | {"sliding_window": 32768, "use_sliding_window": False}, 494_032_768, 32768, {0}),
        (QWEN2 | {"rope_scaling": YARN}, 494_032_768, 131072, {0}),
        (PHI3 | {"sliding_window": 262144}, 3_821_079_552, 4096, {262144}),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_release(read, settings, parameters, length, windows):
    spec = read(settings)
    assert sum(math.prod(weight.shape) for weight in weights(build_program(spec))) == parameters
    assert (spec.max_positions, {each.window for each in spec.blocks(Attention)}) == (
        length,
        windows,
    )


def test_family_that_transformers_lacks_names_the_remedy(read, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama9", FAMILIES["llama"])
    with pytest.raises(ModelError, match=r"does not know model_type 'llama9'; upgrade"):
        read({"model_type": "llama9"})


def test_gelu_of_the_first_gemma_is_its_tanh_form(read):
    assert read(GEMMA | {"hidden_activation": None}).blocks(Mlp)[0].activation == "gelu_tanh"
    assert read(GEMMA | {"hidden_activation": "gelu"}).blocks(Mlp)[0].activation == "gelu"


def test_phi3_has_its_long_factors_when_they_are_asked_for(read):
    short, long = (read(PHI3, length) for length in (4096, 4097))
    assert [spec.blocks(Attention)[0].rotary.frequencies[0] for spec in (short, long)] == [1.0, 0.5]
    assert long.max_positions == 131072


def small(family, **changes):
    return {"model_type": family} | SETTINGS[family] | changes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "falcon", "architectures": ["FalconForCausalLM"]}, "FalconFor.*gemma2"),
        (small("gemma2", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (small("gemma2", attn_logit_softcapping=-1.0), "attn_logit_softcapping is -1.0"),
        (small("gemma3", attn_logit_softcapping=5.0), "attn_logit_softcapping is 5.0"),
        (small("granite", logits_scaling=0), "logits_scaling is 0"),
        (small("mistral", sliding_window=0), "sliding_window is 0"),
        (small("mistral", layer_types=["linear_attention"] * 2), "layer_types"),
        (small("mixtral", num_experts_per_tok=5), "num_experts_per_tok is 5"),
        (small("smollm3", no_rope_layers=[1], layer_types=["full_attention"] * 2), "no_rope_lay"),
        (small("gemma4", attn_logit_softcapping=50.0), "attn_logit_softcapping is 50.0"),
        (small("gemma4", use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (small("gemma4", per_layer_config={"1": {"sliding_window": 4}}), "sets sliding_window"),
        (small("gemma4", num_kv_shared_layers=3), "num_kv_shared_layers"),
        (small("gemma4", rope_parameters={"rope_theta": 9.0}), "rope_parameters"),
        (small("gemma4", per_layer_config=[]), "per_layer_config is"),
        (small("granite4", mamba_d_head=None), "mamba_d_head is None"),
        (small("ministral3", layer_types=2), "layer_types is 2"),
        (small("gpt_oss", hidden_act="gelu"), "hidden_act is 'gelu'"),
        (small("granite4", normalization_function="layernorm"), "normalization_function"),
        (small("granite4", position_embedding_type="alibi"), "position_embedding_type"),
        (small("lfm2", block_use_swiglu=False), "block_use_swiglu is False"),
        (small("lfm2", use_pos_enc=False), "use_pos_enc is False"),
        (small("ministral3", rope_parameters=YARN, llama_4_scaling={"beta": 0.1}), "llama_4_scal"),
        (small("nemotron_h", hybrid_override_pattern="M?"), "hybrid_override_pattern is 'M.'"),
        (small("nemotron_h", hybrid_override_pattern="M" * 2000), "pattern is 2000.*at most"),
        (small("nemotron_h", n_shared_experts=2), "n_shared_experts is 2"),
        (small("nemotron_h", sliding_window=8), "sliding_window is 8"),
        (small("qwen3_5", attn_output_gate=False), "attn_output_gate is False"),
        (small("qwen3_5", output_gate_type="sigmoid"), "output_gate_type is 'sigmoid'"),
        (small("qwen3_5_moe", mlp_only_layers=[0]), "mlp_only_layers"),
        (small("qwen3_5_moe", norm_topk_prob=False), "norm_topk_prob is False"),
        (small("qwen3_next", dual_chunk_attention_config={"chunk_size": 8}), "dual_chunk"),
        (small("qwen3_5_multimodal", text_config=small("qwen3_5", sliding_window=8)), "no sliding"),
        ({"model_type": "qwen4"}, "'qwen4'.*another architecture"),
        ({"model_type": "qwen4_moe"}, "'qwen4_moe'.*another architecture"),
        ({"model_type": "qwen4_exp"}, "'qwen4_exp'.*another architecture"),
        (small("mistral3", text_config={"model_type": "mistral4"}), "'mistral4'.*another arch"),
        ({"model_type": "gemma4_assistant"}, "'gemma4_assistant'.*drafter"),
        ({"model_type": "gemma4_unified_assistant"}, "'gemma4_unified_assistant'.*drafter"),
        (QWEN1 | {"visual": {"layers": 1}}, "visual"),
        (QWEN1 | {"rotary_pct": 1.5}, "rotary_pct is 1.5"),
        (QWEN1 | {"seq_length": None}, "seq_length is None"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_refused_by_name(read, settings, cause):
    with pytest.raises(ModelError, match=cause):
        read(settings)


@pytest.mark.parametrize(
    ("settings", "accepted", "refused"),
    [
        (
            small("llama3"),
            "LLaMAForCausalLM LlamaModel MistralForCausalLM FSDPLlamaForCausalLM",
            "LlamaBidirectionalModel LlamaForCausalLMEagle3 Qwen2ForCausalLM",
        ),
        (QWEN2, "Qwen2ForCausalLMWithValueHead Qwen2ForRewardModel", "Qwen2MoeForCausalLM"),
        (small("qwen3_moe"), "Qwen3MoeForCausalLM", "Qwen3ForCausalLM"),
        (small("gemma3"), "Gemma3ForCausalLM Gemma3TextModel", "Gemma3nForCausalLM"),
        (GEMMA3, "Gemma3ForConditionalGeneration", "Gemma3ForRewardModel"),
        (small("gemma4"), "Gemma4ForCausalLM", "Gemma4AssistantForCausalLM"),
        (small("qwen3_5"), "Qwen3_5ForCausalLM", "Qwen3_5ForQuestionAnswering"),
        (small("lfm2"), "Lfm2ForCausalLM", "Lfm2BidirectionalModel"),
        (QWEN1, "QWenLMHeadModel", "MonkeyLMHeadModel"),
        (MPT | {"vocab_size": 8}, "MPTForCausalLM MptForCausalLM", "LlavaMptForCausalLM"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_architectures(read, settings, accepted, refused):
    code = {"auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
    assert read(settings | code | {"architectures": accepted.split()}) == read(settings)
    for name in refused.split():
        with pytest.raises(ModelError, match=f"architectures names '{name}'"):
            read(settings | {"architectures": [name]})


def test_options_count_inside_a_text_config(read):
    with pytest.raises(ModelError, match="is_causal"):
        read(GEMMA3 | {"text_config": GEMMA3["text_config"] | {"is_causal": False}})


def test_fields_that_change_no_answer_never_stop_a_model(read):
    unused = {"torch_dtype": "auto", "id2label": {"yes": 1}, "rope_theta": None}
    assert read(small("llama3") | unused) == read(small("llama3"))


def with_bad_values(settings):
    for key, value in settings.items():
        for bad in (None, "x", ["x"], True, -1, 0, math.nan, 1e300):
            yield key, settings | {key: bad}
        if isinstance(value, dict):
            for inner, changed in with_bad_values(value):
                yield inner, settings | {key: changed}


_YARN_OPTIONS = dict.fromkeys(("attention_factor", "beta_fast", "mscale", "mscale_all_dim"), 2)


@pytest.mark.parametrize(
    "settings",
    [
        *map(small, ("gemma3", "granite", "llama3", "mixtral", "phi3", "qwen3_moe", "smollm3")),
        *map(small, ("gemma4", "gpt_oss", "granite4", "lfm2", "lfm2_moe", "lfm3", "ministral3")),
        *map(small, ("nemotron_h", "olmo3", "qwen3_5_moe", "qwen3_next")),
        GEMMA3,
        QWEN1,
        QWEN2 | {"rope_theta": 1e6, "rope_scaling": YARN | _YARN_OPTIONS, "architectures": []},
        PHI3 | {"original_max_position_embeddings": 4096},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_an_error_names_the_bad_field(read, settings):
    read(settings)
    messages = []
    for key, changed in with_bad_values(settings):
        try:
            read(changed)
        except ModelError as error:
            messages.append((key, str(error)))
    assert len(messages) > 4 * len(settings)
    assert [each for each in messages if each[0] not in each[1]] == []
