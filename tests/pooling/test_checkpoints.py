"""Whole checkpoints that classify, embed or rerank, against transformers."""

import json
import os
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from multigraft.api.options.pooler_config import PoolerConfig
from multigraft.errors import InvalidRequestError, ModelError
from tests.model import small
from tests.model.gguf.convert import convert
from tests.model.mock_hub import mock_hub
from tests.model.quantized import written
from tests.pooling.bases import TOKENS, assert_close, pool, pooled, run, saved, start
from tests.pooling.files import MEAN, changed, modules

LABELS = {0: "low", 1: "middle", 2: "high"}
PROMPT = {"prompt_token_ids": TOKENS}
NO, YES = (small.PIECES.index(letter) for letter in (b"n", b"y"))
BY_TOKENS = {"classifier_from_token": ["n", "y"], "method": "from_2_way_softmax"}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A model with an LM head of its own, and its logits and hidden states."""
    module = small.random_module("qwen2", tie_word_embeddings=False)
    folder = small.small_model("qwen2", tmp_path_factory.mktemp("chat"), module)
    return folder, run(module), run(module.model)


@pytest.fixture(scope="module")
def rater(tmp_path_factory):
    """A classifier, and its logits and hidden states at each token."""
    folder = tmp_path_factory.mktemp("rater") / "model"
    settings = {"id2label": LABELS, "pad_token_id": 3, "tie_word_embeddings": False}
    module = saved(AutoModelForSequenceClassification, "qwen2", folder, **settings)
    hidden = run(module.model)
    return folder, module.score(hidden).detach(), hidden


def unit(vector):
    return vector / vector.norm()


def test_a_classifier_needs_no_lm_head_and_writes_no_text(rater):
    folder, logits, _ = rater
    with start(folder) as llm:
        assert llm.engine.model.pooler.labels == (*LABELS.values(),)
        assert_close(pooled(llm), logits[-1].softmax(0))
        assert_close(pooled(llm, {"prompt_token_ids": [*TOKENS, 3, 3]}), logits[-1].softmax(0))
        with pytest.raises(InvalidRequestError, match="/classify"):
            llm.generate(PROMPT, use_tqdm=False)
    with pytest.raises(ModelError, match="no LM head"):
        start(folder, runner="generate")


@pytest.mark.parametrize("family", ["gpt2", "llama3"])  # They name their heads differently.
def test_a_token_classifier(family, tmp_path):
    module = saved(AutoModelForTokenClassification, family, tmp_path / "model")
    assert_close(pool(tmp_path / "model"), run(module).softmax(-1))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_bare_trunk_embeds_and_generates_only_with_a_tied_head(is_tied, tmp_path):
    module = saved(AutoModel, "qwen2", tmp_path / "model", tie_word_embeddings=is_tied)
    with start(tmp_path / "model") as llm:
        assert_close(pooled(llm), unit(run(module)[-1]))
        assert llm.engine.model.pooler.generates == is_tied


def test_a_language_model_may_lack_its_head_only_to_pool(chat, tmp_path):
    folder = changed(chat[0], tmp_path / "model", {})
    tensors = written.read_tensors(folder)
    del tensors["lm_head.weight"]
    written.save_tensors(folder, tensors)
    for options in {}, {"runner": "pooling", "hf_overrides": BY_TOKENS}:
        with pytest.raises(ModelError, match=r"lacks lm_head\.weight"):
            start(folder, **options)
    assert_close(pool(folder, runner="pooling"), unit(chat[2][-1]))
    assert_close(pool(changed(folder, tmp_path / "described", MEAN)), chat[2].mean(0))


def test_qwens_reward_models(chat, tmp_path):
    def save(name, width):
        torch.manual_seed(0)
        size, linear = chat[2].shape[1], torch.nn.Linear
        score = torch.nn.Sequential(linear(size, size), torch.nn.ReLU(), linear(size, width))
        config = {"architectures": [name], "auto_map": {"AutoModel": f"modeling_qwen2_rm.{name}"}}
        folder = changed(chat[0], tmp_path / name, {"config.json": config})
        written.save_tensors(
            folder, written.read_tensors(folder) | score.state_dict(prefix="score.")
        )
        return folder, score(chat[2]).detach()

    folder, rewards = save("Qwen2ForRewardModel", 1)
    assert_close(pool(folder, task="reward"), rewards)
    folder, logits = save("Qwen2ForProcessRewardModel", 2)
    assert_close(pool(folder, pooler_config={"step_tag_id": 7}), logits[[3, 6]].softmax(-1))


def test_a_quantized_classifier_gives_what_its_values_do(tmp_path):
    pair = written.gptq(tmp_path)
    score = torch.randn(2, written.read_tensors(pair.dequantized)["model.norm.weight"].numel()) / 9
    for folder in pair:
        tensors = written.read_tensors(folder) | {"score.weight": score}
        tensors.pop("lm_head.weight", None)
        written.save_tensors(folder, tensors)
        written.edit_config(folder, architectures=["LlamaForSequenceClassification"])
    module = AutoModelForSequenceClassification.from_pretrained(pair.dequantized)
    assert_close(pool(pair.quantized), run(module).softmax(0))


@pytest.mark.parametrize("family", ["gemma2", "granite"])  # One caps its logits, one scales them.
def test_a_reranker_reads_two_rows_of_the_lm_head(family, tmp_path):
    module = small.random_module(family)
    module.set_attn_implementation("eager")
    logits = run(module)[-1]
    found = pool(small.small_model(family, tmp_path, module), hf_overrides=BY_TOKENS)
    assert_close(found, logits[[NO, YES]].softmax(0)[1:])


def test_the_other_ways_to_name_a_rerankers_tokens(chat, tmp_path):
    folder, logits = chat[0], chat[1][-1]
    each = BY_TOKENS | {"method": "no_post_processing"}
    assert_close(pool(folder, hf_overrides=each), logits[[NO, YES]].softmax(0))
    original = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    original["architectures"] = ["Qwen2ForSequenceClassification"]
    found = pool(folder, hf_overrides=original, pooler_config={"logit_bias": 0.5})
    assert_close(found, (logits[[YES]] - logits[NO] - 0.5).sigmoid())
    files = {"modules.json": modules("LogitScore")}
    files["1_LogitScore/config.json"] = {"true_token_id": YES, "false_token_id": NO}
    with start(changed(folder, tmp_path / "model", files)) as llm:
        assert_close(pooled(llm), (logits[[YES]] - logits[NO]).sigmoid())
        assert llm.engine.model.pooler.purpose == "classify"
        assert llm.generate(PROMPT, use_tqdm=False)[0].outputs[0].token_ids


def test_qwens_reranker_is_known_by_its_name(tmp_path):
    module = small.random_module("qwen3", vocab_size=400)
    folder = small.small_model("qwen3", tmp_path / "Qwen3-Reranker-0.6B", module)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save_pretrained(folder)
    logits = run(module)[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
    assert_close(pool(folder), logits.softmax(0)[1:])


def test_a_classifier_is_no_draft_model(chat, rater):
    with pytest.raises(ModelError, match="cannot be a draft model"):
        start(chat[0], spec_model=str(rater[0]))


def test_a_gguf_file_says_how_it_pools(chat, tmp_path):
    folder, logits, hidden = chat

    def by_mean(metadata, tensors):
        metadata["qwen2.pooling_type"] = 1

    def ranking(metadata, tensors):
        metadata |= {"qwen2.pooling_type": 4, "qwen2.classifier.output_labels": ["yes", "no"]}
        tensors["cls.output.weight"] = tensors.pop("output.weight")[[YES, NO]]

    assert_close(pool(convert(folder, tmp_path / "a.gguf", edit=by_mean)), unit(hidden.mean(0)))
    found = pool(convert(folder, tmp_path / "b.gguf", edit=ranking))
    assert_close(found, logits[-1, [NO, YES]].softmax(0)[1:])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"convert": "embed"}, lambda _, hidden: unit(hidden[-1])),
        ({"task": "reward"}, lambda logits, _: logits.softmax(-1)),
        ({"override_pooler_config": '{"softmax": false}'}, lambda logits, _: logits[-1]),
        (
            {"pooler_config": PoolerConfig(seq_pooling_type="MEAN", logit_mean=1, logit_sigma=4)},
            lambda logits, _: ((logits.mean(0) - 1) / 4).softmax(0),
        ),
        (
            {
                "pooler_config": {
                    "pooling_type": "STEP",
                    "step_tag_id": 7,
                    "returned_token_ids": [2, 0],
                }
            },
            lambda logits, _: logits[[3, 6]][:, [2, 0]].softmax(-1),
        ),
    ],
)
def test_options_change_a_classifier(rater, options, wanted):
    assert_close(pool(rater[0], **options), wanted(*rater[1:]))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"pooling_type": "cls", "normalize": False}, lambda _, hidden: hidden[0]),
        ({"pooling_type": "MEAN", "dimensions": 5}, lambda _, hidden: unit(hidden.mean(0)[:5])),
        (
            {"pooling_type": "STEP", "step_tag_id": 7, "returned_token_ids": [YES, NO]},
            lambda logits, _: logits[[3, 6]][:, [YES, NO]].softmax(-1),
        ),
    ],
)
def test_options_change_a_language_model(chat, given, wanted):
    with start(chat[0], runner="pooling", pooler_config=given) as llm:
        assert_close(pooled(llm), wanted(*chat[1:]))
        with pytest.raises(InvalidRequestError, match="cannot write text"):
            llm.generate(PROMPT, use_tqdm=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runner": "draft"}, "runner is 'draft'"),
        ({"runner": "generate", "convert": "embed"}, "another to pool"),
        ({"pooler_config": {"pooling": "MEAN"}}, "'pooling'"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"pooling_type": "CLS", "seq_pooling_type": "LAST"}}, "give one"),
        ({"pooler_config": {"logit_sigma": 0}}, "other than 0"),
        ({"pooler_config": {"logit_mean": 1}}, "need a classifier"),
        ({"pooler_config": {"dimensions": 49}}, "from 1 to 48"),
        ({"pooler_config": {"returned_token_ids": [10**6]}}, "returned_token_ids"),
        ({"hf_overrides": {"classifier_from_token": ["n", "y"]}}, "needs a method"),
        ({"hf_overrides": BY_TOKENS | {"classifier_from_token": ["y"]}}, "two tokens"),
        ({"hf_overrides": BY_TOKENS | {"classifier_from_token": ["n", "yup"]}}, "'yup'"),
    ],
)
def test_bad_options_are_refused_by_name(chat, options, cause):
    with pytest.raises((InvalidRequestError, ModelError), match=cause):
        start(chat[0], **options)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "'bert' is an encoder"),
        ({"model_type": "xlm-roberta"}, "is an encoder"),
        ({"model_type": "deberta-v2"}, "is an encoder"),
        ({"model_type": "llama_bidirec"}, "bidirectional attention"),
        ({"is_causal": False}, "bidirectional attention"),
        ({"use_bidirectional_attention": True}, "bidirectional attention"),
        ({"architectures": ["Qwen2BiModel"]}, "bidirectional attention"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "own code"),
        ({"id2label": {"0": "a", "1": "b"}}, r"score.weight has shape \(3, 48\)"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "id2label"),
        ({"problem_type": "ranking"}, "problem_type"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(rater, config, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        start(changed(rater[0], tmp_path / "model", {"config.json": config}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules("Pooling", "LSTM")}, "models.LSTM"),
        ({"modules.json": [{"type": "custom_st.Transformer"}]}, "custom_st"),
        ({"modules.json": modules("Pooling", "Normalize", "Dense")}, "order"),
        ({"modules.json": modules("Pooling", "Dense")}, "2_Dense/config.json is missing"),
        ({"modules.json": [*modules(), modules("Pooling")[1] | {"path": "../a"}]}, "path"),
        ({"modules.json": b"[{"}, "not valid JSON"),
        ({"modules.json": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "max"]}}, "several"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "a"}}, "default_prompt"),
        ({"sentence_bert_config.json": {"config_args": {"is_causal": False}}}, "config_args"),
        ({"config.json": {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}}, "own code"),
    ],
)
def test_pooling_files_that_cannot_be_followed_are_refused(chat, files, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        start(changed(chat[0], tmp_path / "model", MEAN | files), runner="pooling")


@pytest.mark.parametrize(("kind", "cause"), [("LSTM", "LSTM"), ("LogitScore", "true_token_id")])
def test_such_a_model_still_writes_text(chat, tmp_path, kind, cause):
    files = {"modules.json": modules(kind), f"1_{kind}/config.json": {"true_token_id": 10**6}}
    with start(changed(chat[0], tmp_path / "model", files)) as llm:
        assert llm.generate(PROMPT, use_tqdm=False)[0].outputs[0].token_ids
        with pytest.raises(InvalidRequestError, match=cause):
            pooled(llm)


@pytest.mark.parametrize(
    ("make", "cause"), [(os.mkfifo, "not a regular file"), (partial(os.symlink, "gone"), "broken")]
)
def test_a_pooling_file_that_is_no_file_is_named(chat, tmp_path, make, cause):
    make(changed(chat[0], folder := tmp_path / "model", MEAN) / "sentence_bert_config.json")
    with start(folder) as llm, pytest.raises(InvalidRequestError, match=cause):
        pooled(llm)


def test_older_files_from_the_hub_as_windows_saves_them(chat, tmp_path):
    files = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "1_Pooling/config.json": {
            "pooling_mode_mean_tokens": False,
            "pooling_mode_max_tokens": True,
        },
        "2_Dense/config.json": {"out_features": 6, "activation_function": "torch.nn.Tanh"},
    }
    texts = {k: json.dumps(v, indent=1).replace("\n", "\r\n") for k, v in files.items()}
    folder = changed(chat[0], tmp_path / "a", {k: v.encode("utf-8-sig") for k, v in texts.items()})
    dense = torch.nn.Linear(48, 6).requires_grad_(False)
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("owner/embedder", folder)
        found = pool("owner/embedder")
    assert_close(found, unit(dense(chat[2].amax(0)).tanh()))
    assert np.array_equal(found, pool(folder))
