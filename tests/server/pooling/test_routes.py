"""Embeddings, classes and scores over HTTP, against PEFT."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
import torch

from multigraft.errors import InvalidRequestError
from multigraft.server.generation.pieces import json_pieces
from multigraft.server.pooling.encoding import VectorEncoding
from multigraft.server.pooling.paths import RERANK_PATHS, SCORE_PATHS
from tests.server.rig import refusal, until

TEXTS = ["I was charged twice.", "It crashes", "Où est le café ?"]
CHAT = [{"role": "user", "content": "Hi"}]
ACME = {"Authorization": "Bearer acme-key"}
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture
def post(pooling):
    return lambda path, **body: pooling.http.post(path, json=body)


@pytest.fixture
def ask(post):
    def ask(path, **body):
        response = post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    return ask


@pytest.fixture
def ids(ask):
    return [ask("/tokenize", prompt=text)["tokens"] for text in TEXTS]


def column(answer, name):
    assert [each["index"] for each in answer["data"]] == [*range(len(answer["data"]))]
    return [each[name] for each in answer["data"]]


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-3, rtol=0)


def test_openais_client_gets_pefts_embeddings(pooling, made, ids):
    with pooling.server.client(key="staff-key") as client:

        def embed(given, **options):
            answer = client.embeddings.create(model="search", input=given, **options)
            return [each.embedding for each in answer.data]

        vectors = embed(TEXTS)  # in base64
        close(vectors, [*map(made["search"].embedding, ids)])
        assert vectors == embed(TEXTS, encoding_format="float")
        assert vectors == embed(ids, encoding_format="float")
        assert vectors == embed(ids, extra_body={"add_special_tokens": False})
        assert vectors[:1] == embed(ids[0]) == embed(TEXTS[0])
        cut = np.array(vectors[0][:8])
        close(embed(TEXTS[0], dimensions=8)[0], cut / np.linalg.norm(cut))
        close(embed(TEXTS[0], extra_body={"normalize": False})[0], made["search"](ids[0])[-1])
        usage = client.embeddings.create(model="base", input=TEXTS).usage
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            embed(ids)  # as LangChain sends tiktoken's


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float32", torch.float32),
        ("float16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("fp8_e4m3", torch.float8_e4m3fn),
        ("fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_base64_has_pytorchs_bytes(ask, name, dtype):
    body = {"input": "Once upon a time. " * 8, "task": "token_embed"}
    rows = torch.tensor(column(ask("/pooling", **body), "data")[0]).to(dtype)
    little = rows.view(torch.uint8).reshape(-1, dtype.itemsize).numpy()
    for order, wanted in ("little", little), ("big", little[:, ::-1]):
        answer = ask(
            "/pooling", **body, encoding_format="base64", embed_dtype=name, endianness=order
        )
        assert base64.b64decode(column(answer, "data")[0], validate=True) == wanted.tobytes()


@pytest.mark.parametrize("shape", [(1,), (5000,), (0, 3), (2000, 3), (3, 5000)])
def test_a_long_output_is_written_in_short_pieces(shape):
    data = np.random.default_rng(0).standard_normal(shape, np.float32)
    pieces = [*json_pieces({"data": VectorEncoding()(data)})]
    assert json.loads("".join(pieces)) == {"data": data.tolist()}
    assert max(map(len, pieces)) < 40_000


def test_a_value_that_the_type_cannot_hold_is_refused():
    with pytest.raises(InvalidRequestError, match="up to 448"):
        VectorEncoding(True, "fp8_e4m3").check(np.array([1, -500], np.float32))


def test_classify(ask, made, ids):
    logits = torch.tensor(np.stack([*map(made["router"], ids)]))
    answer = ask("/classify", model="router", input=TEXTS, request_id="mine")
    close(column(answer, "probs"), logits.softmax(-1))
    assert column(answer, "label") == [["billing", "bug", "other"][i] for i in logits.argmax(-1)]
    assert column(answer, "num_classes") == [3] * 3
    assert (answer["id"], answer["model"]) == ("classify-mine", "router")
    for name in ("use_activation", "activation", "softmax"):
        raw = ask("/classify", model="router", input=ids, **{name: False})
        close(column(raw, "probs"), logits)
    pinned = f"router@{answer['system_fingerprint'][:12]}"
    for names in {"model": pinned}, {"lora_weights": {"router": 1}}:
        assert ask("/classify", input=TEXTS, **names)["data"] == answer["data"]


def test_messages_and_truncation(ask, ids):
    def probs(**body):
        return column(ask("/classify", model="router", **body), "probs")

    chat = ask("/tokenize", messages=CHAT, add_generation_prompt=False)["tokens"]
    assert probs(messages=CHAT) == probs(input=chat)
    assert probs(messages=CHAT) != probs(messages=CHAT, add_generation_prompt=True)
    cut = {"input": ids[0], "truncate_prompt_tokens": 3}
    assert probs(**cut) == probs(input=ids[0][:3])
    assert probs(**cut, truncation_side="left") == probs(input=ids[0][-3:])


def test_pooling_gives_a_row_for_each_token(ask, made, ids):
    answer = ask("/pooling", model="tagger", input=TEXTS, use_activation=False)
    for rows, tokens in zip(column(answer, "data"), ids, strict=True):
        close(rows, made["tagger"](tokens))


def test_scores(ask, made, ids):
    vectors = np.stack([*map(made["search"].embedding, ids)])
    for path, first, second in [
        (SCORE_PATHS[0], "queries", "documents"),
        (SCORE_PATHS[1], "text_1", "text_2"),
        (SCORE_PATHS[0], "data_1", "data_2"),
        (SCORE_PATHS[0], "queries", "items"),
    ]:
        answer = ask(path, model="search", **{first: TEXTS[0], second: TEXTS[1:]})
        close(column(answer, "score"), vectors[1:] @ vectors[0])
        assert answer["usage"]["prompt_tokens"] == sum(map(len, ids))
    answer = ask("/score", model="ranker", queries=TEXTS[0], documents=TEXTS[1], activation=False)
    joined = ask("/tokenize", prompt=TEXTS[0] + TEXTS[1])["tokens"]
    close(column(answer, "score"), made["ranker"](joined))


@pytest.mark.parametrize("path", RERANK_PATHS)
def test_rerank(ask, path):
    scores = column(ask("/score", model="ranker", queries="Refund", documents=TEXTS), "score")
    wanted = [
        {
            "index": i,
            "relevance_score": scores[i],
            "document": {"text": TEXTS[i], "multi_modal": None},
        }
        for i in np.argsort(scores)[::-1].tolist()
    ]
    body = {"model": "ranker", "query": "Refund", "documents": TEXTS}
    assert ask(path, **body)["results"] == wanted
    body["documents"] = [{"text": text} for text in TEXTS]
    assert ask(path, **body, top_n=2)["results"] == wanted[:2]
    assert "document" not in ask(path, **body, return_documents=False)["results"][0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (EMBEDDINGS, {"model": "search", "input": TEXTS}),
        (EMBEDDINGS, {"messages": CHAT, "encoding_format": "base64"}),
        ("/classify", {"model": "router", "input": TEXTS}),
        ("/pooling", {"model": "tagger", "input": TEXTS}),
        ("/pooling", {"model": "router", "messages": CHAT, "task": "classify"}),
        ("/score", {"model": "ranker", "text_1": "Refund", "text_2": TEXTS}),
        ("/rerank", {"model": "ranker", "query": "Refund", "documents": TEXTS}),
    ],
)
def test_invocations_answers_as_the_route_does(ask, path, body):
    unique = {"id": None, "created": None}
    assert ask("/invocations", **body) | unique == ask(path, **body) | unique


def test_models_show_their_kind_and_labels(pooling, ask):
    kinds = {"base": "generate", "writer": "generate", "search": "embed"}
    kinds |= {"router": "classify", "ranker": "classify", "tagger": "token_classify"}
    assert {name: card["kind"] for name, card in pooling.first_cards.items()} == kinds
    digest = ask("/classify", model="router", input="Hi")["system_fingerprint"]
    cards = pooling.cards()
    pinned = pooling.http.get(f"/v1/models/router@{digest[:12]}").json()
    for card in cards["router"], pinned:
        assert (card["kind"], card["labels"]) == ("classify", ["billing", "bug", "other"])
    assert cards["base"]["labels"] is cards["writer"]["labels"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_classifier_writes_on_no_protocol(post, stream):
    for path, body in [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": CHAT}),
        ("/invocations", {"messages": CHAT}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 4}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/responses", {"input": "Hi", "truncation": "auto"}),
    ]:
        assert "/classify" in refusal(post(path, model="router", stream=stream, **body), 400)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/classify", {"model": "writer", "input": "Hi"}, "/v1/chat/completions"),
        ("/classify", {"model": "search", "input": "Hi"}, EMBEDDINGS),
        ("/classify", {"model": "tagger", "input": "Hi"}, "/pooling"),
        (EMBEDDINGS, {"model": "router", "input": "Hi"}, "/classify"),
        ("/rerank", {"model": "router", "query": "a", "documents": ["b"]}, "/classify"),
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "empty"),
        (EMBEDDINGS, {"input": "Hi", "messages": CHAT}, "either"),
        (EMBEDDINGS, {"input": [[1], [2**40]]}, "index 1"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "2,048"),
        (EMBEDDINGS, {"input": [1] * 100_000}, "maximum context length"),
        (EMBEDDINGS, {"input": "Hi", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "Hi", "dimensions": 10**6}, "dimensions"),
        (EMBEDDINGS, {"input": "Hi", "dimension": 4}, "did you mean"),
        (EMBEDDINGS, {"input": "Hi", "encoding_format": "bytes"}, "encoding_format"),
        (EMBEDDINGS, {"input": "Hi", "input_type": "query"}, "prompt_name"),
        (EMBEDDINGS, {"input": "Hi", "stream": True}, "stream"),
        (EMBEDDINGS, {"input": "Hi", "chat_template_kwargs": {"a": 1}}, "no effect"),
        (EMBEDDINGS, {"input": "Hi", "normalize": True, "use_activation": False}, "another name"),
        ("/score", {"queries": "a"}, "documents"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "2 queries"),
        ("/score", {"queries": "a", "documents": "b", "chat_template": "c"}, "--trust-request"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a", "documents": [{}]}, "documents"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_k": 1}, "top_n"),
        ("/rerank", {"query": "a" * 10**5, "documents": ["b"] * 999}, "--request-memory-bytes"),
        ("/pooling", {"input": [[1] * 500] * 200, "task": "token_embed"}, "for its outputs"),
    ],
)
def test_a_refusal_names_its_cause(post, path, body, words):
    assert words in refusal(post(path, **body), 400)


def test_tenants(pooling):
    def post(model, headers=ACME):
        return pooling.http.post("/classify", json={"model": model, "input": "Hi"}, headers=headers)

    refusal(post("router", {"Authorization": "Bearer wrong"}), 401)
    assert refusal(post("ranker"), 404) == refusal(post("absent"), 404).replace("absent", "ranker")
    with ThreadPoolExecutor(1) as pool, pooling.pulled("stall"):
        first = pool.submit(post, "router")
        pooling.reach("stall")
        refusal(post("router"), 429)
    assert first.result().status_code == 200


def test_tokens_are_billed_and_no_first_token_is_timed(pooling, ask):
    moved = ["vllm:request_success_total", "vllm:e2e_request_latency_seconds_count"]
    billed = ["vllm:prompt_tokens_total", "multigraft:tenant_prompt_tokens_total"]
    still = ["time_to_first_token_seconds", "inter_token_latency_seconds"]
    still += ["request_decode_time_seconds", "request_generation_tokens"]
    names = [*moved, *billed, *(f"vllm:{name}_count" for name in still)]
    before = np.array([*map(pooling.metric, names)])
    answer = ask("/v1/rerank", model="search", query="A secret", documents=TEXTS)
    count = answer["usage"]["total_tokens"]
    assert ([*map(pooling.metric, names)] - before).tolist() == [4, 4, count, count, 0, 0, 0, 0]
    lines = pooling.server.log.read_text
    [line] = until(lambda: [each for each in lines().splitlines() if answer["id"] in each])
    assert f"prompt_tokens={count} " in line
    assert "secret" not in lines()


def test_a_client_that_leaves_ends_its_request(pooling):
    def aborted():
        samples = pooling.server.samples("vllm:request_success_total")
        return sum(each.value for each in samples if each.labels["finished_reason"] == "abort")

    before = aborted()
    with pooling.pulled("stall"):
        with closing(HTTPConnection(pooling.http.base_url.netloc.decode())) as connection:
            headers = ACME | {"Content-Type": "application/json"}
            connection.request("POST", EMBEDDINGS, json.dumps({"input": TEXTS}), headers)
            pooling.reach("stall")
        until(lambda: aborted() == before + len(TEXTS))
    pooling.until_idle()
