"""Over tokenizers, parsers, stop strings and `echo`: a stream equals the whole answer, and
offsets and bytes agree with the text."""

import codecs
from contextlib import ExitStack
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from multigraft.api.engine_config import EngineConfig
from multigraft.engine.engine import Engine
from multigraft.server.app import build_app
from multigraft.server.service import GenerationService
from multigraft.server.settings import ServerSettings
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS, OutputFormats
from multigraft.text.tool_calls.open_call import is_json
from multigraft.text.tool_calls.parser import OutputParser
from tests.fuzzing import fuzz
from tests.server.rig import events
from tests.server.small_vocabularies import MARKERS, write_model
from tests.text.tool_calls.test_parser import parts as event_parts

PARSERS = [
    OutputFormats(),
    OutputFormats(CALL_FORMATS["hermes"], REASONING_FORMATS["qwen3"]),
    OutputFormats(CALL_FORMATS["mistral"], REASONING_FORMATS["mistral"]),
    OutputFormats(CALL_FORMATS["llama3_json"]),
]
PROMPT_PARTS = ["a", " a", "ab", " ", "\n", "é", "猫", "犬", "😀", "crème", "<pad>", *MARKERS[:2]]


@pytest.fixture(
    scope="module",
    params=product(["byte-level", "sentencepiece"], ["none", "plain", "special"]),
    ids="-".join,
)
def served(request, tmp_path_factory):
    """The vocabulary, and a client of a server with each of `PARSERS`."""
    folder = tmp_path_factory.mktemp("small")
    vocabulary = write_model(folder, *request.param)
    engine = Engine(EngineConfig(model=str(folder), num_threads=1, max_model_len=256))
    with ExitStack() as stack:
        stack.callback(engine.close)
        apps = [
            build_app(GenerationService(engine, ServerSettings(formats=each))) for each in PARSERS
        ]
        engine.loop().min_hold_seconds = 0  # so that a stream comes in as many pieces as it can
        clients = [stack.enter_context(TestClient(app, "http://localhost")) for app in apps]
        yield vocabulary, clients


def sampling(draw, vocabulary):
    """Random text over a few tokens, and stop strings that it may well hold."""
    pool = draw(st.lists(st.sampled_from(vocabulary.interesting), min_size=1, max_size=5))
    joined = st.lists(st.sampled_from(pool), min_size=1, max_size=3).map(
        lambda tokens: b"".join(map(vocabulary.data.get, tokens)).decode(errors="replace")
    )
    cut = st.builds(lambda text, a, b: text[a : len(text) - b], joined, *[st.integers(0, 1)] * 2)
    return {
        "allowed_token_ids": pool,
        "seed": draw(st.integers(0, 1000)),
        "max_tokens": draw(st.integers(1, 12)),
        "stop": [each for each in draw(st.lists(cut, max_size=2)) if each],
        "include_stop_str_in_output": draw(st.booleans()),
        "skip_special_tokens": draw(st.booleans()),
        "ignore_eos": True,
        "echo": draw(st.booleans()),
        "return_token_ids": True,
    }


def both_ways(client, path, body):
    whole, stream = (client.post(path, json=body | {"stream": each}) for each in (False, True))
    assert (whole.status_code, stream.status_code) == (200, 200), whole.text
    [choice], pieces = whole.json()["choices"], [each["choices"][0] for each in events(stream)]
    assert [token for each in pieces for token in each.get("token_ids", ())] == choice["token_ids"]
    for key in ("finish_reason", "stop_reason"):
        assert pieces[-1][key] == choice[key]
    for key, values in choice["logprobs"].items():
        parts = [each["logprobs"][key] or () for each in pieces if each["logprobs"]]
        assert [value for part in parts for value in part] == (values or [])
    return choice, pieces


def skipped(vocabulary, body, markers=()):
    kept = {"<think>", "</think>", "[THINK]", "[/THINK]", *markers}
    special = vocabulary.special if body["skip_special_tokens"] else ()
    return {each for each in special if vocabulary.data[each].decode() not in kept}


def expected_text(vocabulary, body, choice, hidden):
    """By a plain search after each token, in the text as shown and in the text with all tokens."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    shown, with_all = [], []  # of units, each with what it shows: a character or a hidden token
    tokens = choice["token_ids"]
    for count, token in enumerate(tokens, 1):
        if token in hidden:
            with_all.append((vocabulary.data[token].decode(), ""))
        else:
            units = [(each, each) for each in decoder.decode(vocabulary.data[token])]
            shown += units
            with_all += units
        starts = {}
        for units, stop in product((shown, with_all), body["stop"]):
            for start in range(len(units)):
                for end in range(start + 1, len(units) + 1):
                    if "".join(name for name, _ in units[start:end]) == stop:
                        before, match = (
                            "".join(text for _, text in part)
                            for part in (units[:start], units[start:end])
                        )
                        starts[before, match] = stop
        if starts:
            assert count == len(tokens), "it ran past a stop string"
            assert choice["stop_reason"] in starts.values()
            before = min(starts)[0]
            include = body["include_stop_str_in_output"]
            return {before + match * include for each, match in starts if each == before}
    assert (len(tokens), choice["stop_reason"]) == (body["max_tokens"], None)
    return {"".join(text for text, _ in shown) + decoder.decode(b"", final=True)}


@fuzz(40)
@given(data=st.data())
def test_completions(served, data):
    vocabulary, [client, *_] = served
    prompt = "a" + "".join(data.draw(st.lists(st.sampled_from(PROMPT_PARTS), max_size=6)))
    ids = client.post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    is_text = data.draw(st.booleans())
    body = sampling(data.draw, vocabulary) | {"prompt": prompt if is_text else ids, "logprobs": 0}
    choice, pieces = both_ways(client, "/v1/completions", body)
    text = choice["text"]
    assert "".join(each["text"] for each in pieces) == text

    decoded = b"".join(map(vocabulary.data.get, ids)).decode()
    echo = (prompt if is_text else decoded) * body["echo"]
    hidden = skipped(vocabulary, body)
    assert text in {echo + each for each in expected_text(vocabulary, body, choice, hidden)}

    offsets, echoed = choice["logprobs"]["text_offset"], ids * body["echo"]
    assert offsets == sorted(offsets) and offsets[-1] <= len(text)
    assert all(each >= len(echo) for each in offsets[len(echoed) :])
    for index, (token, offset) in enumerate(
        zip(echoed + choice["token_ids"], offsets, strict=True)
    ):
        own = vocabulary.data[token]
        if index < len(echoed) and is_text and offset == 0:
            own = own.removeprefix(b"<s>").lstrip()  # which SentencePiece puts before a text
        elif index >= len(echoed) and token in hidden:
            continue
        # The token's first byte belongs to the character at its offset.
        character = text[offset : offset + 1]
        assert own[:1] in character.encode() or character in ("", "\ufffd")
        if (word := own.decode(errors="ignore")).encode() == own:
            assert word.startswith(text[offset : offset + len(word)])


@fuzz(40)
@given(data=st.data())
def test_chats(served, data):
    vocabulary, clients = served
    formats, client = data.draw(st.sampled_from([*zip(PARSERS, clients, strict=True)]))
    is_reasoning = bool(formats.reasoning) and data.draw(st.booleans())
    body = sampling(data.draw, vocabulary) | {
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "é"}],
        "chat_template_kwargs": {"ending": formats.reasoning.opening if is_reasoning else ""},
        "tools": [{"type": "function", "function": {"name": "f"}}] if formats.calls else None,
        "logprobs": True,
    }
    choice, pieces = both_ways(client, "/v1/chat/completions", body)

    def parts(messages):
        calls = []
        for function in (c["function"] for each in messages for c in each.get("tool_calls", ())):
            name, begun = (function["name"], "") if "name" in function else calls.pop()
            calls.append((name, begun + function["arguments"]))
        texts = (
            "".join(each.get(key) or "" for each in messages) for key in ("reasoning", "content")
        )
        return (*texts, [call for call in calls if is_json(call[1])])

    assert parts([each["delta"] for each in pieces]) == parts([choice["message"]])

    def parsed(text):
        events = OutputParser(formats, {"f": {}}, is_reasoning).push(text, True)
        reasoning, content, calls = event_parts(events)
        return reasoning, "é" * body["echo"] + content, calls

    hidden = skipped(vocabulary, body, formats.markers)
    texts = expected_text(vocabulary, body, choice, hidden)
    assert parts([choice["message"]]) in [*map(parsed, texts)]
    sent = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    assert sent == [vocabulary.data[token] for token in choice["token_ids"]]
