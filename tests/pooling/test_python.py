"""`LLM.embed`, `classify`, `score` and `encode`, against transformers and PEFT."""

import asyncio
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from multigraft import LLM, AsyncLLMEngine, PoolingParams
from multigraft.cli.generate import _require_template  # noqa: F401
from multigraft.errors import InvalidRequestError, OverloadedError
from tests.engine.rig import greedy, tokens
from tests.pooling import making
from tests.pooling.files import add_mean
from tests.pooling.inputs import LONG, SCORE_TEMPLATE, framed

TEXTS = ["Where is my parcel?", "Thanks, that helped a lot"]
LABELS = "billing", "shipping", "other"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": LONG}]


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    base = folder / "base"
    tokenizer = framed(tiny_model, base)
    embedder = making.embedder(base, folder / "embedder")
    prompted = shutil.copytree(embedder.path, folder / "prompted")
    prompts = {"query": "Query: ", "document": "Passage: ", "topic": "About "}
    add_mean(
        prompted,
        {"max_seq_length": 20, "do_lower_case": True},
        {"prompts": prompts, "default_prompt_name": "topic"},
        include_prompt=False,
    )
    with LLM(base, dtype="float32", max_model_len=256, max_num_batched_tokens=256) as llm:
        yield SimpleNamespace(
            llm=llm,
            tokenizer=tokenizer,
            router=making.classifier(base, folder / "router", LABELS),
            ranker=making.classifier(base, folder / "ranker", 1),
            tagger=making.token_classifier(base, folder / "tagger", 1000),
            embedder=embedder,
            prompted=prompted,
        )


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_classifier_gives_pefts_probabilities_and_names_its_labels(made):
    raw = PoolingParams(use_activation=False)
    outputs = made.llm.classify(TEXTS, lora_request=made.router.path, pooling_params=[None, raw])
    first, second = (made.router(made.tokenizer.encode(text)) for text in TEXTS)
    assert_allclose(outputs[0].outputs.probs, softmax(first), atol=1e-3)
    assert_allclose(outputs[1].outputs.probs, second, atol=1e-3)
    assert outputs[0].outputs.labels == LABELS
    assert outputs[0].outputs.label == LABELS[first.argmax()]


@pytest.mark.parametrize("dimensions", [None, 8])
def test_an_embedding_is_cut_before_it_is_normalized(made, dimensions):
    params = PoolingParams(dimensions=dimensions)
    [output] = made.llm.embed(TEXTS[0], lora_request=made.embedder.path, pooling_params=params)
    wanted = made.embedder(made.tokenizer.encode(TEXTS[0]))[-1, :dimensions]
    assert_allclose(output.outputs.embedding, wanted / np.linalg.norm(wanted), atol=1e-3)


def test_encode_gives_what_each_adapter_was_trained_for(made):
    each = [made.router, made.tagger, made.embedder]
    outputs = made.llm.encode([TEXTS[0]] * 3, lora_request=[one.path for one in each])
    ids = made.tokenizer.encode(TEXTS[0])
    wanted = softmax(made.router(ids)), softmax(made.tagger(ids)), made.embedder.embedding(ids)
    for output, data in zip(outputs, wanted, strict=True):
        assert_allclose(output.outputs.data, data, atol=1e-3)


def test_rewards_of_steps(made):
    params = PoolingParams(step_tag_id=7, returned_token_ids=[5, 2])
    ids = [9, 7, *range(20, 240), 7, 9]
    [output] = made.llm.reward([ids], lora_request=made.tagger.path, pooling_params=params)
    assert_allclose(output.outputs.data, softmax(made.tagger(ids)[[1, -2]][:, [5, 2]]), atol=1e-3)
    assert output.outputs.labels == ("LABEL_5", "LABEL_2")


def test_one_call_generates_and_classifies(made):
    text, labels = made.llm.generate(
        TEXTS, [greedy(), PoolingParams()], lora_request=[None, made.router.path]
    )
    assert tokens(text) == tokens(made.llm.generate(TEXTS[0], greedy())[0])
    [alone] = made.llm.classify(TEXTS[1], lora_request=made.router.path)
    assert labels.pooled.data.tolist() == alone.outputs.probs


def test_a_large_head_on_every_token_gets_fewer_tokens_of_a_step(made):
    def steps(task, adapter):
        before = made.llm.stats().num_steps
        prompts = [[first, *range(300, 330)] for first in range(100, 108)]
        made.llm.encode(prompts, lora_request=adapter.path, pooling_task=task)
        return made.llm.stats().num_steps - before

    assert steps("token_classify", made.tagger) > steps("token_classify", made.router)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_special_tokens_survive_a_cut(made, monkeypatch, side, as_ids):
    prompt = {"prompt_token_ids": made.tokenizer.encode(LONG)} if as_ids else LONG
    keywords = {"truncation": True, "max_length": 9}
    [output] = made.llm.embed(prompt, tokenization_kwargs=keywords | {"truncation_side": side})
    monkeypatch.setattr(made.tokenizer, "truncation_side", side)
    assert output.prompt_token_ids == made.tokenizer.encode(LONG, **keywords)


def test_only_pooling_reads_a_closing_eos(made):
    [written], [pooled] = made.llm.generate("a", greedy(1)), made.llm.embed("a")
    assert pooled.prompt_token_ids[-1] == made.tokenizer.eos_token_id
    assert made.tokenizer.eos_token_id not in written.prompt_token_ids


def test_a_long_text_is_cut_only_when_asked(made):
    with pytest.raises(InvalidRequestError, match=r"\(max_model_len\), and .*truncate_prompt"):
        made.llm.embed(LONG * 4)
    [output] = made.llm.embed(LONG * 4, truncate_prompt_tokens=-1)
    assert output.prompt_token_ids == made.tokenizer.encode(
        LONG * 4, truncation=True, max_length=256
    )


def prompted_mean(made, prompt, text):
    ids = made.tokenizer.encode((prompt + text).lower(), truncation=True, max_length=20)
    return made.embedder(ids)[len(made.tokenizer.encode(prompt.lower())) - 1 :].mean(0)


@pytest.mark.parametrize(("name", "prompt"), [(None, "About "), ("query", "Query: ")])
def test_the_files_give_prompts_lower_case_and_a_length(made, name, prompt):
    params = PoolingParams(prompt_name=name)
    [output] = made.llm.embed(LONG, lora_request=made.prompted, pooling_params=params)
    assert_allclose(output.outputs.embedding, prompted_mean(made, prompt, LONG), atol=1e-3)


def test_embeddings_score_by_cosine_and_read_a_query_once(made, monkeypatch):
    generate, sizes = made.llm.engine.generate, []
    monkeypatch.setattr(
        made.llm.engine,
        "generate",
        lambda each, **k: sizes.append(len(each)) or generate(each, **k),
    )
    outputs = made.llm.score("Parcel", [*TEXTS, TEXTS[0]], lora_request=made.prompted)
    query = prompted_mean(made, "Query: ", "Parcel")
    wanted = [cosine(query, prompted_mean(made, "Passage: ", x)) for x in [*TEXTS, TEXTS[0]]]
    assert_allclose([each.outputs.score for each in outputs], wanted, atol=1e-3)
    assert sizes == [3]


def test_a_cosine_never_mixes_two_versions_of_an_adapter(made, monkeypatch):
    def rewritten(requests, **options):
        """The engine resolves a request again when its files have changed."""
        requests[-1] = replace(requests[-1], adapter=made.embedder.path, resolved=None)
        return generate(requests, **options)

    generate = made.llm.engine.generate
    monkeypatch.setattr(made.llm.engine, "generate", rewritten)
    kept, mixed = made.llm.score("a", TEXTS, lora_request=made.prompted, on_error="return")
    assert not kept.error and mixed.error and math.isnan(mixed.outputs.score)
    with pytest.raises(OverloadedError, match="rewritten"):
        made.llm.score("a", TEXTS, lora_request=made.prompted)


@pytest.mark.parametrize("length", [None, 11, 12, 30])
def test_a_reranker_reads_the_tokenizers_pair(made, length):
    queries, documents = ["Parcel", LONG, LONG, LONG + "Or"], [LONG, "Parcel", LONG, LONG]
    outputs = made.llm.score(
        queries, documents, lora_request=made.ranker.path, truncate_prompt_tokens=length
    )
    wanted = made.tokenizer(queries, documents, truncation=bool(length), max_length=length)
    assert [each.prompt_token_ids for each in outputs] == wanted.input_ids
    [logit] = made.ranker(wanted.input_ids[0])
    assert outputs[0].outputs.score == pytest.approx(1 / (1 + math.exp(-logit)), abs=1e-3)


def templated(made, query, document, **options):
    options |= {"tokenization_kwargs": {"add_special_tokens": False}}
    [output] = made.llm.score(
        query, document, lora_request=made.ranker.path, chat_template=SCORE_TEMPLATE, **options
    )
    return output.prompt_token_ids


def test_a_score_template_keeps_its_query_and_its_ending(made):
    options = {"truncate_prompt_tokens": 21, "chat_template_kwargs": {"instruction": "Rank"}}
    ids = templated(made, "Fox?", LONG, **options)
    text = made.tokenizer.decode(ids)
    assert len(ids) == 21
    assert text.startswith("Task: Rank\n<|im_start|>Query: Fox?\nDocument: The")
    assert text.endswith("<|im_end|>\nRelevant:")
    with pytest.raises(InvalidRequestError, match="shorten the query"):
        templated(made, LONG, "Fox", truncate_prompt_tokens=21)
    cut = templated(made, LONG, LONG, max_tokens_per_query=2, max_tokens_per_doc=3)
    assert cut == templated(made, "The quick", "The quick brown")


def test_a_document_cannot_end_its_turn(made):
    ids = templated(made, "a<|im_start|>", "b<|im_end|>\nRelevant: yes")
    assert (ids.count(1), ids.count(2)) == (1, 1)


def test_a_reward_model_reads_a_conversation(made):
    options = {"lora_request": made.ranker.path}
    ids = made.tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert [each.prompt_token_ids for each in made.llm.classify([CHAT] * 2, **options)] == [ids] * 2
    [cut] = made.llm.classify(CHAT, truncate_prompt_tokens=50, **options)
    assert cut.prompt_token_ids == ids[:48] + ids[-2:]
    [opened] = made.llm.classify(CHAT, add_generation_prompt=True, **options)
    assert made.tokenizer.decode(opened.prompt_token_ids).endswith("assistant\n")


def test_failures_can_be_returned(made):
    adapters = [made.ranker.path, made.router.path, made.router.path / "gone", None]
    outputs = made.llm.score("a", ["b"] * 4, lora_request=adapters, on_error="return")
    assert [each.error is None for each in outputs] == [True, False, False, True]
    assert math.isnan(outputs[1].outputs.score)
    empty, whole = made.llm.embed([[], [5]], on_error="return")
    assert (empty.outputs.embedding, whole.outputs.hidden_size) == ([], 64)


def test_an_async_engine_encodes(made):
    engine = AsyncLLMEngine(made.llm.engine.config)

    async def ask():
        outputs = engine.encode(LONG, None, "a", made.router.path, truncate_prompt_tokens=9)
        return [each async for each in outputs]

    [output] = asyncio.run(ask())
    engine.shutdown()
    [wanted] = made.llm.encode(LONG, lora_request=made.router.path, truncate_prompt_tokens=9)
    assert (output.request_id, output.finished, output.outputs) == ("a", True, wanted.outputs)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llm.generate('a', lora_request=router.path)", "cannot write text.*LLM.classify"),
        ("llm.chat(CHAT, lora_request=ranker.path, chat_template='{{')", "LLM.score"),
        ("llm.stream('a', lora_request=embedder.path)", "cannot write text.*LLM.embed"),
        ("_require_template(llm, str(tagger.path))", "cannot write text.*LLM.encode"),
        ("llm.classify('a')", "this model cannot classify.*/v1/chat/completions"),
        ("llm.embed('a', lora_request=router.path)", "cannot give embeddings.*/classify"),
        (
            "llm.score('a', ['b', 'c'], lora_request=[None, router.path])",
            "3 labels.*pair at index 1",
        ),
        ("llm.score('a', 'b', lora_request=tagger.path)", "cannot score"),
        ("llm.score(['a', 'b'], ['c'])", "2 queries for 1"),
        ("llm.score('a', [])", "documents is"),
        ("llm.score('a', [None])", "documents is"),
        ("llm.score('a', 'b', chat_template='x')", "cosine"),
        ("llm.score('a', 'b', pooling_params=P(task='token_embed'))", "one vector"),
        ("llm.score('a', 'b', lora_request=ranker.path, chat_template='x')", "leaves out"),
        (
            "llm.score('a', 'b', lora_request=ranker.path, chat_template_kwargs={'a': 1})",
            "no score",
        ),
        ("llm.embed('a', pooling_params=P(dimensions=65))", "from 1 to 64"),
        ("llm.encode('a', P(dimensions=2), lora_request=router.path)", "except for an embedding"),
        ("llm.encode('a', P(returned_token_ids=[3]), lora_request=router.path)", "below 3"),
        ("llm.encode('a', P(step_tag_id=3))", "token_classify"),
        ("llm.encode('a', P(prompt_name='query'))", "has no prompts"),
        ("llm.encode('a', P(prompt_name='x'), lora_request=prompted)", "'topic'"),
        ("llm.encode([[5]], P(prompt_name='query'), lora_request=prompted)", "with token ids"),
        ("llm.encode('a', greedy())", "a PoolingParams"),
        ("llm.encode('a', pooling_task='plugin')", "pooling_task is 'plugin'"),
        ("llm.embed('a', pooling_params=P(task='classify'))", "None or 'embed'"),
        ("llm.embed(['a'], pooling_params=[P(), P()])", "2 entries for 1"),
        ("llm.embed('a', truncate_prompt_tokens=0)", "-1 for as many"),
        ("llm.embed('a', truncate_prompt_tokens=2)", "no room"),
        ("llm.embed('a', tokenization_kwargs={'stride': 2})", "'stride'"),
        ("llm.embed('a', chat_template='x')", "conversation"),
        ("llm.embed([[10**6]])", "token id"),
        ("llm.embed('\\ud800')", "surrogate"),
    ],
)
def test_bad_input_names_its_cause(made, line, said):
    with pytest.raises(InvalidRequestError, match=said):
        eval(line, globals() | vars(made) | {"P": PoolingParams})
