"""Four faults that users of other engines reported, each set up as reported, on real weights."""

import asyncio
from itertools import pairwise

import pytest

from multigraft import LoRARequest
from multigraft.errors import AdapterError
from tests.engine.rig import NO_DRAFTS, SMOLLM, Rig, greedy, tokens

BLOCK_BYTES = 16 * 30 * 2 * 192 * 2  # tokens, layers, keys and values, their width, bytes
ATTENTION = ["q_proj", "v_proj"]


def most_preempted_in_a_step(steps):
    return max(b.num_preemptions - a.num_preemptions for a, b in pairwise(steps))


def test_preempted_adapter(llm, make_adapter):
    # The long ones outgrow their blocks together. The rest are short to save time.
    prompts = [[500 + number] * (16 if number < 12 else 1) for number in range(214)]
    params = greedy(3, top_p=0.99, presence_penalty=0.07)
    with Rig(
        SMOLLM,
        make_adapter,
        max_loras=1,
        max_lora_rank=64,
        max_cpu_loras=8,
        max_model_len=256,
        gpu_memory_utilization=0.85,
        enable_prefix_caching=True,
        enforce_eager=True,
        kv_cache_memory_bytes=16 * BLOCK_BYTES,
    ) as rig:
        adapter = LoRARequest("one", 1, rig.adapter(0, rank=64, targets=ATTENTION))
        with rig.held():
            cramped = rig.start(rig.generate, prompts, params, adapter)
        cramped = list(map(tokens, cramped.result()))
        assert most_preempted_in_a_step(rig.steps) >= 3
    before = llm.stats().num_preemptions
    assert cramped == list(map(tokens, llm.generate(prompts, params, lora_request=adapter)))
    assert llm.stats().num_preemptions == before
    assert cramped[-8:] != list(map(tokens, llm.generate(prompts[-8:], params)))


@pytest.mark.parametrize("how", ["preempted", "aborted"])
def test_adapter_released_twice(llm, make_adapter, how):
    # Three sequences of one block each outgrow it in the same step. Two others have a block each.
    prompts = [[first] * 14 for first in (100, 200, 300)]
    num_blocks = 5 if how == "preempted" else 16
    with Rig(
        SMOLLM,
        make_adapter,
        max_loras=1,
        kv_cache_memory_bytes=num_blocks * BLOCK_BYTES,
        **NO_DRAFTS,
    ) as rig:
        first, second = rig.adapter(1), rig.adapter(2)
        for adapter in (first, second):
            rig.answer("Load it", greedy(1), adapter)

        def leave():
            begun.result()
            pair.close()

        with rig.held():
            runner = rig.start(rig.answer, prompts[0], greedy(8), first)
            if how == "preempted":
                pair = rig.start(rig.generate, prompts[1:], greedy(8), first)
            else:
                pair = rig.llm.stream(prompts[1], greedy(100, n=2), lora_request=first)
                begun = rig.start(next, pair)
                rig.on_step = lambda batch: len(batch) == 4 and batch[-1].start > 14 and leave()
            waiter = rig.start(rig.answer, prompts[0], greedy(4), second)
        if how == "preempted":
            wanted = llm.generate(prompts[1:], greedy(8), lora_request=first)
            assert list(map(tokens, pair.result())) == list(map(tokens, wanted))
        assert runner.result() == tokens(llm.generate(prompts[0], greedy(8), lora_request=first)[0])
        assert waiter.result() == tokens(
            llm.generate(prompts[0], greedy(4), lora_request=second)[0]
        )
        assert max(len(step.adapters) for step in rig.steps) == 1
        # The adapters take turns, and the runner goes on after two sequences have left at once.
        last = max(index for index, step in enumerate(rig.steps) if step.num_sequences == 4)
        before, *after = rig.steps[last:]
        assert before.adapters == {0}
        assert after[0].num_preemptions - before.num_preemptions == (2 if how == "preempted" else 0)
        assert any(step.adapters == {0} for step in after)


def test_threads(make_adapter):
    with Rig(SMOLLM, make_adapter, dtype="float16", revision="main") as rig:
        adapters = [None, rig.adapter(3, targets=ATTENTION)] * 4
        prompts = [f"Caller {name} would like to" for name in "ABCDEFGH"]
        orders = [
            (each, greedy(), adapter) for each, adapter in zip(prompts, adapters, strict=True)
        ]
        wanted = [rig.answer(*order) for order in orders]
        assert len(set(map(tuple, wanted))) > 2

        async def executor():
            return await asyncio.gather(*(asyncio.to_thread(rig.answer, *o) for o in orders[4:7]))

        async def notebook():
            return rig.answer(*orders[7])

        with rig.held():
            workers = [rig.start(rig.answer, *order) for order in orders[:4]]
            pooled = rig.start(asyncio.run, executor(), num_calls=3)
            cell = rig.start(asyncio.run, notebook())
        assert [*(each.result() for each in workers), *pooled.result(), cell.result()] == wanted
        assert max(step.num_sequences for step in rig.steps) == len(orders) + 1


def test_unloadable_adapter(llm, make_adapter):
    large = make_adapter(SMOLLM, rank=256, targets=ATTENTION)
    prompt = "The capital of France is"
    with Rig(SMOLLM, max_lora_rank=16) as rig, rig.held():  # so the refusal needs no step
        with pytest.raises(AdapterError, match=r"256.*max_lora_rank"):
            rig.generate(prompt, adapters=large)
        with pytest.raises(AdapterError, match=r"256.*max_lora_rank"):
            rig.llm.load_adapter("large", large)
    base, adapted = llm.generate([prompt] * 2, greedy(12), lora_request=[None, large])
    assert tokens(base) != tokens(adapted)
