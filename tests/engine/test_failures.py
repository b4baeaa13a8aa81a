"""A failure ends the request that caused it, and nothing hangs or leaks."""

import threading
from contextlib import closing

import pytest

from multigraft import LLM
from multigraft.backends.interface import DeviceLostError
from multigraft.engine import engine
from multigraft.errors import (
    AdapterError,
    EngineClosedError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
)
from tests.engine.rig import NO_DRAFTS, TINY_BLOCK_BYTES, Rig, greedy, tokens, until

POISON = 777
PROMPTS = [[first] * 5 for first in range(100, 107)]


def raise_on_poison(batch):
    if any(POISON in work.tokens for work in batch):
        raise RuntimeError("a kernel failed")


def test_a_step_that_raises_ends_one_request(tiny_model):
    with Rig(tiny_model, **NO_DRAFTS) as rig:
        wanted = list(map(tokens, rig.generate(PROMPTS)))
        rig.on_step, rig.steps = raise_on_poison, []
        with rig.held():
            call = rig.start(rig.generate, [[POISON], *PROMPTS], on_error="return")
        culprit, *others = call.result()
        assert [step.num_sequences for step in rig.steps[1:3]] == [9, 4]
        assert isinstance(culprit.error, GenerationError) and "a kernel" in str(culprit.error)
        assert culprit.outputs[0].finish_reason == "error"
        assert list(map(tokens, others)) == wanted


def test_the_first_error_leaves_nothing_of_its_call_queued(tiny_model):
    with Rig(tiny_model, max_num_seqs=4) as rig:
        rig.on_step = raise_on_poison
        with pytest.raises(GenerationError):
            rig.generate([[POISON], *PROMPTS * 100], greedy(1000))


@pytest.mark.parametrize("max_rows", [16, 384], ids=["in a chunk with no logits", "whole"])
def test_a_row_that_turns_to_nan_ends_alone_and_spoils_no_block(tiny_model, make_adapter, max_rows):
    options = {"max_num_batched_tokens": max_rows, "kv_cache_memory_bytes": 6 * TINY_BLOCK_BYTES}
    with Rig(tiny_model, make_adapter, **options) as rig:
        adapter, prompt = rig.adapter(0), list(range(100, 150))
        overflowing, wanted = {str(adapter): 1e38}, rig.answer(prompt, adapter=adapter)
        for _ in range(2):
            with rig.held():
                call = rig.start(rig.generate, prompt, None, overflowing, on_error="return")
            [culprit] = call.result()
            assert isinstance(culprit.error, GenerationError) and "NaN" in str(culprit.error)
            assert culprit.num_cached_tokens == 0
        assert any(step.adapters and step.num_sequences == 2 for step in rig.steps)
        assert rig.answer(prompt, adapter=adapter) == wanted


def test_a_load_that_fails_ends_the_requests_for_it_and_is_tried_again(tiny_model, make_adapter):
    def no_memory(_):
        raise MemoryError

    with Rig(tiny_model, make_adapter) as rig:
        adapter, rig.on_load = rig.adapter(0), no_memory
        with rig.held():
            call = rig.start(
                rig.generate, PROMPTS[:3], None, [adapter, None, adapter], on_error="return"
            )
        assert [type(each.error) for each in call.result()] == [
            AdapterError,
            type(None),
            AdapterError,
        ]
        rig.on_load = lambda _: None
        assert len(rig.answer("Again", adapter=adapter)) == 8


def test_a_lost_device_is_told_to_every_caller(tiny_model):
    def lose(_):
        raise DeviceLostError("unplugged")

    rig = Rig(tiny_model)
    with rig.llm:
        with rig.held():
            calls = [rig.start(rig.generate, prompt) for prompt in PROMPTS]
            rig.on_step = lose
        for ask in (*(call.result for call in calls), rig.llm.engine.check_health):
            with pytest.raises(EngineClosedError, match="unplugged"):
                ask()


def test_a_prompt_larger_than_the_cache_is_refused_and_one_that_fills_it_ends(tiny_model):
    with Rig(tiny_model, kv_cache_memory_bytes=4 * TINY_BLOCK_BYTES) as rig:
        with rig.held():
            with pytest.raises(InvalidRequestError, match="max_model_len"):
                rig.generate([5] * 64)
            call = rig.start(rig.generate, [[5] * 63, [6]], greedy(1000))
        assert [len(tokens(output)) for output in call.result()] == [1, 63]


def test_sixteen_samples_with_room_for_two(tiny_model):
    params = greedy(25, n=16, temperature=1, seed=1)
    with LLM(tiny_model) as roomy:
        [wanted] = roomy.generate(PROMPTS[0], params)
    with Rig(tiny_model, kv_cache_memory_bytes=4 * TINY_BLOCK_BYTES) as rig:
        with rig.held():
            call = rig.start(rig.generate, PROMPTS[0], params)
        assert call.result()[0].outputs == wanted.outputs
        assert rig.llm.stats().num_preemptions > 0


def test_closing_a_stream_aborts_it(tiny_model, make_adapter):
    with Rig(tiny_model, make_adapter) as rig:
        adapter, before, closed = rig.adapter(0), len(rig.steps), threading.Event()
        rig.on_step = lambda _: len(rig.steps) < before + 2 or closed.wait()
        with closing(rig.llm.stream("Go on", greedy(1000), lora_request=adapter)) as stream:
            assert len(tokens(next(stream))) == 1
            until(lambda: len(rig.steps) == before + 2)
            stats = rig.llm.stats()
        closed.set()
        assert (stats.num_running, stats.kv_blocks_used) == (1, 1)
        assert rig.llm.stats().num_steps == before + 2


def test_health_is_red_during_a_stall_and_green_after_it(tiny_model, monkeypatch):
    with Rig(tiny_model) as rig:
        with rig.held():
            rig.llm.engine.check_health()
            monkeypatch.setattr(engine, "STALL_SECONDS", 0)
            with pytest.raises(OverloadedError, match="stalled"):
                rig.llm.engine.check_health()
        until(lambda: rig.llm.stats().num_running == 0)
        rig.llm.engine.check_health()


def test_closing_ends_running_and_waiting_calls_and_refuses_new_ones(tiny_model):
    rig = Rig(tiny_model, max_num_seqs=2)
    with rig.held():
        calls = [rig.start(rig.generate, PROMPTS, greedy(1000)) for _ in range(3)]
        closer = rig.start(rig.llm.close)
    closer.result()
    rig.llm.close()
    for ask in (
        *(call.result for call in calls),
        lambda: rig.generate("More"),
        lambda: rig.llm.stream("More"),
        lambda: rig.llm.load_adapter("name", "folder"),
    ):
        with pytest.raises(EngineClosedError):
            ask()
    assert rig.llm.stats().kv_blocks_used == 0
