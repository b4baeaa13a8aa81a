"""`hf_overrides`, `override_generation_config` and a folder as `generation_config`."""

import json
import shutil

import pytest
import torch
import transformers

from multigraft import LLM, SamplingParams
from multigraft.api.engine_config import EngineConfig
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.jobs.identity import Identity
from multigraft.model.configured import open_configured, outline_configured
from multigraft.model.files.hub import Hub
from multigraft.server.settings import ServerSettings
from tests.oracle import Oracle, largest_error, scored_greedy

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 1024}
GEMMA = LLAMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
OLD, NEW = {"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


def by_layer(full):
    plain = {"rope_type": "default", "rope_theta": 1e3}
    return {"rope_parameters": {"sliding_attention": plain, "full_attention": full | OLD}}


def multimodal(**text):
    return {"model_type": "mistral3", "text_config": LLAMA | {"model_type": "mistral"} | text}


def spec(folder, settings, **options):
    (folder / "config.json").write_text(json.dumps(settings))
    return outline_configured(EngineConfig(folder, **options), Hub()).spec


def test_yarn_equals_transformers(tiny_model, make_adapter):
    rope = YARN | {"rope_theta": 10000.0}
    oracle, adapter = Oracle(tiny_model), make_adapter(tiny_model)
    prompt = {"prompt_token_ids": [*range(100, 140)]}
    with LLM(tiny_model, dtype="float32", hf_overrides={"rope_parameters": rope}) as llm:
        assert llm.engine.max_model_len == 4096
        outputs = scored_greedy(llm, [prompt], [None, adapter], max_tokens=2)
    assert largest_error(outputs[0], oracle.logprobs(outputs[0])) > 0.1
    oracle.module = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model, dtype=torch.float32, rope_parameters=rope
    )
    for output in outputs:
        assert largest_error(output, oracle.logprobs(output)) < 1e-3


@pytest.mark.parametrize(
    ("file", "options", "same"),
    [
        (LLAMA | NEW, {"rope_scaling": YARN}, LLAMA | OLD | {"rope_scaling": YARN}),
        (LLAMA | NEW, {"rope_theta": 7e3}, LLAMA | {"rope_theta": 7e3}),
        (
            LLAMA | NEW,
            {"hf_overrides": {"rope_scaling": {"type": "linear", "factor": 2.0}}},
            LLAMA | OLD | {"rope_scaling": LINEAR},
        ),
        (
            LLAMA | OLD | {"rope_scaling": LINEAR},
            {"hf_overrides": {"rope_parameters": YARN}},
            LLAMA | OLD | {"rope_scaling": YARN},
        ),
        (
            LLAMA | {"rope_parameters": LINEAR | OLD},
            {"hf_overrides": {"rope_scaling": None}},
            LLAMA | OLD,
        ),
        (GEMMA | by_layer(LINEAR), {"rope_scaling": YARN}, GEMMA | by_layer(YARN)),
        (
            GEMMA | OLD | {"rope_local_base_freq": 1e3, "rope_scaling": LINEAR},
            {"hf_overrides": {"rope_parameters": YARN}},
            GEMMA | by_layer(YARN),
        ),
        (
            multimodal(**NEW),
            {"hf_overrides": {"text_config": {"rope_parameters": YARN}}},
            multimodal(rope_parameters=YARN | OLD),
        ),
        (
            multimodal(**NEW),
            {"hf_overrides": {"max_position_embeddings": 77, "rope_scaling": LINEAR}},
            multimodal(max_position_embeddings=77, rope_parameters=LINEAR | OLD),
        ),
    ],
)
def test_an_override_wins_in_every_spelling(tmp_path, file, options, same):
    assert spec(tmp_path, file, **options) == spec(tmp_path, same) != spec(tmp_path, file)


def test_a_bad_override_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"with hf_overrides: factor is 'x'"):
        spec(tmp_path, LLAMA, hf_overrides={"rope_scaling": LINEAR | {"factor": "x"}})


def test_a_variable_allows_a_longer_context(tmp_path, monkeypatch):
    assert spec(tmp_path, LLAMA, max_model_len=2000).max_positions == 1024
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert spec(tmp_path, LLAMA, max_model_len=2000).max_positions == 2000


def test_sampling_defaults_come_from_a_folder_and_its_overrides(tiny_model, tmp_path):
    def opened(**options):
        return open_configured(EngineConfig(tiny_model, **options), Hub())

    file = {"do_sample": False, "top_k": 3, "num_beams": 4, "eos_token_id": 7}
    (tmp_path / "generation_config.json").write_text(json.dumps(file))
    overrides = {"temperature": 0.5, "num_beams": 1}
    model = opened(generation_config=tmp_path, override_generation_config=overrides)
    assert dict(model.generation_defaults) == {"temperature": 0.5, "top_k": 3}
    assert model.eos_token_ids == opened().eos_token_ids | {7}
    for overrides, reason in ({"top-p": 1}, "such as 'top_p'"), ({"top_p": 2}, "top_p is 2"):
        with pytest.raises(InvalidRequestError, match=f"override_generation_config.*{reason}"):
            opened(override_generation_config=overrides)


def test_max_new_tokens_limits_every_request(tiny_model):
    options = {"generation_config": "vllm", "override_generation_config": {"max_new_tokens": 3}}
    params = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (2, 9, None)]
    with LLM(tiny_model, **options) as llm:
        outputs = llm.generate(["Hi"] * 3, params, use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 3, 3]


def test_a_batch_job_records_overrides_by_their_content(tiny_model, tmp_path):
    def setup(**options):
        return Identity(EngineConfig(tiny_model, **options), ServerSettings()).setup

    plain = setup()
    assert plain == setup(hf_overrides={}, override_generation_config="{}")
    assert {*plain} == {"model", "tokenizer"}
    assert plain != setup(rope_scaling=YARN) == setup(hf_overrides={"rope_scaling": YARN})
    assert plain != setup(override_generation_config={"top_k": 2})
    (folder := tmp_path / "a").mkdir()
    (folder / "generation_config.json").write_text('{"top_k": 2}')
    before = setup(generation_config=folder)
    assert before == setup(generation_config=shutil.copytree(folder, tmp_path / "b"))
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    assert before != setup(generation_config=folder)
