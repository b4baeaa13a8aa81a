"""A server that speculates, against one that does not."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.rig import body, events, tokens
from tests.server.running import serving

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
FLAGS = ("--served-model-name", "base", "--num-threads", 1, "--api-key=mine", "--api-key=other")
FLAGS += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
# On a tiny model, noise in the steps' times can make drafts look useless, so these are not timed.
UNTIMED = """
from multigraft.cli.main import main
from multigraft.core.speculation.cost import StepCost
StepCost.record = lambda *_: None
main()
"""
SCHEMA = {
    "type": "object",
    "properties": {"what to say": {"enum": ["good morning to you", "guten Morgen, schöne Grüße"]}},
    "required": ["what to say"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "greet_the_user", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def servers(tiny_model):
    options = [(), ("--speculative-config", '{"method": "none"}')]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            command = [sys.executable, "-c", UNTIMED, "serve"]
            starts = [serving(tiny_model, *FLAGS, *each, command=command) for each in options]
            servers = [*pool.map(stack.enter_context, starts)]
        for server in servers:
            server.http.headers["Authorization"] = "Bearer mine"
        yield servers


def complete(server, key="mine", **fields):
    """This model's samples never loop, so only an earlier answer gives a right draft."""
    request = body(max_tokens=40, temperature=2) | fields
    headers = {"Authorization": f"Bearer {key}"}
    return server.http.post("/v1/completions", json=request, headers=headers)


def joined(response):
    """All that a completion says of its one choice, however it was cut into chunks."""
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    chunks = events(response) if is_stream else [response.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = {
        name: [each for choice in choices for each in choice["logprobs"][name]]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    text, last = "".join(choice["text"] for choice in choices), choices[-1]
    return text, logprobs, last["finish_reason"], last["stop_reason"], chunks[-1]["usage"]


def test_completions_are_the_same_also_when_they_stop_inside_a_draft(servers):
    on, off = servers
    fields = {"seed": 1, "logprobs": 2, "frequency_penalty": 0.5}
    first = joined(complete(off, **fields))
    assert joined(complete(on, **fields)) == first
    pieces, before = first[1]["tokens"], on.metric(ACCEPTED)
    for ending in ({}, {"stop": pieces[20][-1] + pieces[21]}, {"max_tokens": 17}):
        expected = joined(complete(off, **fields | ending))
        assert (expected[-1]["completion_tokens"] < 40) == bool(ending)
        for stream in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
            assert joined(complete(on, **fields | ending | stream)) == expected
    assert on.metric(ACCEPTED) > before
    assert off.metric("vllm:spec_decode_num_drafts_total") == 0


def test_tool_calls_are_the_same(servers):
    request = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], "seed": 2}
    request |= {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    request |= {"max_tokens": 200, "logprobs": True, "top_logprobs": 1}
    answers, before = [], servers[0].metric(ACCEPTED)
    for server in servers:
        with server.client(key="mine") as client:
            create, state = client.chat.completions.create, ChatCompletionStreamState()
            answers.append(create(**request))
            for chunk in create(stream=True, stream_options={"include_usage": True}, **request):
                state.handle_chunk(chunk)
            answers.append(state.current_completion_snapshot)

    def summary(answer):
        [choice] = answer.choices
        [call] = choice.message.tool_calls
        function, count = call.function, answer.usage.completion_tokens
        return function.name, function.arguments, choice.finish_reason, choice.logprobs, count

    assert [*map(summary, answers)] == [summary(answers[-1])] * 4
    assert servers[0].metric(ACCEPTED) > before


def test_an_answer_gives_drafts_only_to_its_own_key_and_salt(servers):
    server, answers = servers[0], set()

    def num_accepted(**fields):
        before = server.metric(ACCEPTED)
        answers.add(tuple(tokens(complete(server, seed=3, **fields))))
        return server.metric(ACCEPTED) - before

    askers = [{"key": key, "cache_salt": salt} for key in ("mine", "other") for salt in (None, "a")]
    assert [num_accepted(**asker) for asker in askers] == [0] * 4
    assert all(num_accepted(**asker) for asker in askers)
    assert len(answers) == 1


def test_metrics_count_tokens_and_not_steps(servers):
    server = servers[0]
    names = ["generation_tokens_total", "request_generation_tokens_sum"]
    names += ["inter_token_latency_seconds_count", "spec_decode_num_accepted_tokens_total"]
    complete(server, seed=4)
    before = [server.metric(f"vllm:{name}") for name in names]
    chunks = events(complete(server, seed=4, stream=True))
    after = [server.metric(f"vllm:{name}") for name in names]
    *counts, num_accepted = (new - old for new, old in zip(after, before, strict=True))
    assert counts == [40, 40, 40 - len(chunks[0]["choices"][0]["token_ids"])]
    assert 0 < num_accepted <= 40 - len(chunks) + 1

    samples = server.samples("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    assert [each.labels["position"] for each in samples] == [*map(str, range(len(samples)))]
    counts = [server.metric("vllm:spec_decode_num_drafts_total"), *(s.value for s in samples)]
    assert counts == sorted(counts, reverse=True)
    num_drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert sum(counts[1:]) == server.metric(ACCEPTED) <= num_drafted
