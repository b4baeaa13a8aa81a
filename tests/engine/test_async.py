import asyncio
import threading

import pytest

from multigraft import AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind
from multigraft.errors import EngineClosedError, InvalidRequestError
from tests.engine.rig import NO_DRAFTS, TINY_BLOCK_BYTES, Rig, greedy, tokens, until

PROMPT = "Once upon a time"


@pytest.fixture
def engine(tiny_model):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_model, enable_lora=True))
    yield engine
    engine.shutdown()


def front(rig):
    """An `AsyncLLMEngine` on the rig's engine."""
    engine = AsyncLLMEngine(rig.llm.engine.config)
    engine.shutdown()
    engine.engine = rig.llm.engine
    return engine


def collect(outputs):
    async def read():
        return [output async for output in outputs]

    return asyncio.run(read())


def test_the_three_kinds_of_output_agree(engine):
    def run(kind):
        return collect(engine.generate(PROMPT, greedy(logprobs=1, output_kind=kind), "id"))

    first = run(RequestOutputKind.DELTA)  # which no earlier answer gives drafts
    [final] = run(RequestOutputKind.FINAL_ONLY)
    assert list(map(tokens, first)) == [[token] for token in tokens(final)]
    cumulative, deltas = run(RequestOutputKind.CUMULATIVE), run(RequestOutputKind.DELTA)
    assert final.request_id == "id" and cumulative[-1].outputs == final.outputs
    ends = sorted({len(tokens(output)) for output in cumulative})  # A step may give several.
    assert list(map(tokens, cumulative)) == [tokens(final)[:end] for end in ends]
    assert all(map(tokens, deltas))
    assert [token for delta in deltas for token in tokens(delta)] == tokens(final)
    assert "".join(delta.outputs[0].text for delta in deltas) == final.outputs[0].text
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]


def test_health_is_green_until_shutdown(engine):
    asyncio.run(engine.abort("unknown"))
    asyncio.run(engine.check_health())
    engine.shutdown()
    with pytest.raises(EngineClosedError):
        asyncio.run(engine.check_health())
    with pytest.raises(EngineClosedError):
        collect(engine.generate(PROMPT, greedy(), "id"))


def test_an_id_used_twice_is_refused_and_the_first_request_runs_on(tiny_model):
    with Rig(tiny_model) as rig:
        engine = front(rig)
        with rig.held():
            first = rig.start(collect, engine.generate(PROMPT, greedy(), "id"))
            with pytest.raises(InvalidRequestError, match="request_id"):
                collect(engine.generate("Another", greedy(), "id"))
        assert tokens(first.result()[-1]) == rig.answer(PROMPT)


# For each state: the engine's options, the prompt's length, and how to know that it is there.
STATES = {
    "waiting": ({"max_num_seqs": 1}, 5, lambda stats, _: stats.num_waiting == 1),
    "loading": ({}, 5, lambda stats, _: stats.num_waiting == 1 and stats.adapter_bytes_used),
    "mid prompt": ({"max_num_batched_tokens": 8}, 100, lambda _, batch: not batch[-1].sample_specs),
    "decoding": ({}, 50, lambda _, batch: batch[-1].start > 52),
    "preempted": (
        {"kv_cache_memory_bytes": 2 * TINY_BLOCK_BYTES} | NO_DRAFTS,
        15,
        lambda stats, _: stats.num_preemptions == 1,
    ),
}


@pytest.mark.parametrize("state", STATES)
def test_abort_in_each_state(tiny_model, make_adapter, state):
    options, length, is_reached = STATES[state]
    with Rig(tiny_model, make_adapter, **options) as rig:
        engine, adapter, aborted = front(rig), rig.adapter(0), threading.Event()
        if state == "loading":
            rig.on_load = lambda _: aborted.wait()
        else:
            rig.answer("Load it", None, adapter)

        def abort_there(batch):
            if not aborted.is_set() and is_reached(rig.llm.stats(), batch):
                asyncio.run(engine.abort("id"))
                aborted.set()

        with rig.held():
            call = rig.start(collect, engine.generate([9] * length, greedy(500), "id", adapter))
            rig.on_step = abort_there
        last = call.result()[-1]
        assert last.finished and last.outputs[0].finish_reason == "abort"
        assert bool(tokens(last)) == (state in ("decoding", "preempted"))


@pytest.mark.parametrize("method", ["agenerate", "astream", "AsyncLLMEngine"])
def test_callers_that_are_cancelled_leave_no_work(tiny_model, method):
    with Rig(tiny_model) as rig:
        engine, commands = front(rig), rig.llm.engine.loop().commands

        async def ask(name):
            if method == "agenerate":
                await rig.llm.agenerate(PROMPT, greedy(1000))
            elif method == "astream":
                await anext(rig.llm.astream(PROMPT, greedy(1000)))
            else:
                await anext(engine.generate(PROMPT, greedy(1000), name))

        async def leave():
            tasks = [asyncio.create_task(ask(str(number))) for number in range(100)]
            await asyncio.to_thread(until, lambda: commands.qsize() == len(tasks))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        with rig.held():
            asyncio.run(leave())
    assert max(step.num_sequences for step in rig.steps) == 1
