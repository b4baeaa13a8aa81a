"""vLLM's options of scheduling, through each Python front."""

import asyncio
import time

import pytest

from multigraft import LLM
from multigraft.api.engine_config import EngineConfig
from multigraft.compat import async_llm, llm
from multigraft.core.scheduler import Scheduler
from multigraft.entrypoints.async_llm import AsyncLLMEngine
from multigraft.errors import InvalidRequestError
from tests.engine.rig import Rig, greedy, tokens

OPTIONS = {"device": "cpu", "num_threads": 1, "max_num_seqs": 1}
BY_PRIORITY = OPTIONS | {"scheduling_policy": "priority"}
PRIORITIES = [5, 0, 5, 3, -2, 0]  # more than a call submits at a time
PROMPTS = [[10 + index] * 3 for index in range(len(PRIORITIES))]
CHATS = [[{"role": "user", "content": str(prompt)}] for prompt in PROMPTS]


def order(outputs):
    return sorted(range(len(outputs)), key=lambda i: outputs[i].metrics.first_token_time)


@pytest.mark.parametrize("kind", [LLM, llm.LLM])
def test_the_most_urgent_prompts_of_a_call_go_first(tiny_model, kind):
    with kind(tiny_model, **BY_PRIORITY) as engine:
        ask = {"sampling_params": greedy(2), "use_tqdm": False}
        usual = engine.generate(PROMPTS, **ask)
        urgent = engine.generate(PROMPTS, priority=PRIORITIES, **ask)
        assert [*map(tokens, urgent)] == [*map(tokens, usual)]
        assert order(usual) == order(engine.generate(PROMPTS, priority=7, **ask)) == [*range(6)]
        for outputs in (
            urgent,
            engine.chat(CHATS, priority=PRIORITIES, **ask),
            asyncio.run(engine.agenerate(PROMPTS, priority=PRIORITIES, **ask)),
        ):
            assert order(outputs) == [4, 1, 5, 3, 0, 2]
        for bad, problem in (([1], "1 entries for 6"), ("high", "an integer")):
            with pytest.raises(InvalidRequestError, match=f"priority.*{problem}"):
                engine.generate(PROMPTS, priority=bad, **ask)
        with pytest.raises(InvalidRequestError, match="priority"):
            engine.stream("a", priority=0.5)


def test_fcfs_ignores_any_priority(tiny_model):
    with llm.LLM(tiny_model, **OPTIONS) as engine:
        for priority in (PRIORITIES, [1], "high"):
            outputs = engine.generate(PROMPTS, greedy(2), use_tqdm=False, priority=priority)
            assert order(outputs) == [*range(6)]


@pytest.fixture
def added(monkeypatch):
    """The priority of each request that reaches a scheduler."""
    priorities, real = [], Scheduler.add

    def add(self, request, *rest):
        priorities.append(request.priority)
        return real(self, request, *rest)

    monkeypatch.setattr(Scheduler, "add", add)
    return priorities


def test_add_request_takes_a_priority_and_an_arrival_time(tiny_model, added):
    with llm.LLM(tiny_model, **BY_PRIORITY) as owner:
        engine, before, outputs = owner.llm_engine, time.time(), {}
        engine.add_request("a", "a", greedy(1), 5.0, priority=3)
        engine.add_request("b", "b", greedy(1), arrival_time=6, priority=-1)
        engine.add_request("c", "c", greedy(1), arrival_time=None)
        with pytest.raises(InvalidRequestError, match="arrival_time"):
            engine.add_request("d", "d", greedy(1), arrival_time="now")
        while engine.has_unfinished_requests():
            outputs |= {each.request_id: each.metrics.arrival_time for each in engine.step()}
    assert added == [3, -1, 0]
    assert outputs.pop("c") >= before
    assert outputs == {"a": 5, "b": 6}


@pytest.mark.parametrize("kind", [AsyncLLMEngine, async_llm.AsyncLLMEngine])
def test_the_async_engine_takes_them_too(tiny_model, added, kind):
    async def arrivals():
        streams = [engine.generate("a", greedy(1), "a", priority=3, arrival_time=5.0)]
        if kind is not AsyncLLMEngine:
            streams.append(await engine.add_request("b", "b", greedy(1), 5.0, priority=3))
        return [output.metrics.arrival_time for stream in streams async for output in stream]

    engine = kind(EngineConfig(model=tiny_model, **BY_PRIORITY))
    try:
        found = asyncio.run(arrivals())
    finally:
        engine.shutdown()
    assert {*zip(added, found, strict=True)} == {(3, 5)}


def test_long_prefill_token_threshold_bounds_a_chunk(tiny_model):
    with Rig(tiny_model, long_prefill_token_threshold=10, **OPTIONS | {"max_num_seqs": 2}) as rig:
        rig.steps.clear()
        rig.generate([[7] * 50, [8] * 50], greedy(1))
        assert [step.num_sequences for step in rig.steps] == [2] * 5
