"""Neighbours, chunks, the cache, preemption and threads change no bit of an answer."""

import random
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from multigraft import LLM, SamplingParams
from multigraft.core.request import Tenant
from multigraft.engine.inputs import RawRequest
from multigraft.model.cache import cache_layout
from tests.engine.rig import NO_DRAFTS

PROMPT_TOKENS, NEW_TOKENS = 45, 24
GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=0.9, top_p=0.9, seed=7, frequency_penalty=0.3)


def random_prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(20, 9000), k=length)}


def bits(output):
    """Python's floats hold a float32 exactly, and no NaN equals itself."""
    return output.outputs[0].token_ids, output.outputs[0].logprobs


@dataclass
class Rig:
    model: object
    dtype: str
    probes: list  # of (prompt, params, adapter)

    def open(self, **options):
        return LLM(self.model, **{"dtype": self.dtype, "num_threads": 2} | NO_DRAFTS | options)


def run(llm, requests):
    prompts, params, adapters = zip(*requests, strict=True)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


@pytest.fixture(scope="module", params=["smollm2-bfloat16", "tiny-float32"])
def rig(request, tiny_model, make_adapter):
    name, dtype = request.param.split("-")
    model = tiny_model if name == "tiny" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    first, second = make_adapter(model, rank=5, seed=1), make_adapter(model, rank=16, seed=2)
    kinds = [(GREEDY, None), (GREEDY, first), (SEEDED, {first: 0.5, second: 0.75})]
    probes = [(random_prompt(seed, PROMPT_TOKENS), *kind) for seed, kind in enumerate(kinds)]
    return Rig(model, dtype, probes)


@pytest.fixture(scope="module")
def roomy(rig):
    with rig.open(max_num_batched_tokens=1024) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(rig, roomy):
    before = roomy.stats().num_steps
    outputs = [run(roomy, [probe])[0] for probe in rig.probes]
    assert roomy.stats().num_steps - before == len(outputs) * NEW_TOKENS  # no prompt was split
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0]
    return list(map(bits, outputs))


def test_among_forty(rig, roomy, alone):
    adapters = [adapter for _, _, adapter in rig.probes]
    others = [(random_prompt(100 + i, 1 + i % 13), SEEDED, adapters[i % 3]) for i in range(40)]
    probes = [(prompt | {"cache_salt": "unseen"}, *rest) for prompt, *rest in rig.probes]
    outputs = run(roomy, others[:17] + probes + others[17:])
    last_start = max(output.metrics.first_token_time for output in outputs)
    assert last_start < min(output.metrics.finished_time for output in outputs)  # all ran at once
    assert not any(output.num_cached_tokens for output in outputs)
    assert list(map(bits, outputs[17:20])) == alone
    assert roomy.stats().kv_blocks_used == 0


def test_from_the_prefix_cache(rig, roomy, alone):
    outputs = run(roomy, rig.probes)
    assert [output.num_cached_tokens for output in outputs] == [32, 32, 32]
    assert list(map(bits, outputs)) == alone


def test_in_chunks(rig, alone):
    with rig.open(max_num_batched_tokens=7) as llm:
        for probe, wanted in zip(rig.probes, alone, strict=True):
            before = llm.stats().num_steps
            assert bits(*run(llm, [probe])) == wanted
            assert llm.stats().num_steps - before >= NEW_TOKENS + PROMPT_TOKENS // 7


def test_among_tenants_that_take_turns_at_two_seats(rig, alone):
    tenants = [Tenant("a", 3), Tenant("b"), Tenant("b")]
    requests = [
        RawRequest(str(index), *probe, tenant=tenant, priority=-index)
        for index, (probe, tenant) in enumerate(zip(rig.probes, tenants, strict=True))
    ]
    requests.append(replace(requests[0], request_id="again", tenant=Tenant("c")))
    options = {"scheduling_policy": "priority", "long_prefill_token_threshold": 11}
    with rig.open(max_num_seqs=2, **options) as llm:
        # The base's requests could otherwise end while the adapters load.
        run(llm, [(random_prompt(9, 1), replace(GREEDY, max_tokens=1), rig.probes[2][2])])
        by_index = dict(llm.engine.generate(requests, streaming=False).outputs())
        outputs = [by_index[index] for index in range(len(requests))]
        assert llm.stats().num_preemptions == 0
    assert list(map(bits, outputs)) == [*alone, alone[0]]
    assert not any(output.num_cached_tokens for output in outputs)
    first, late, urgent, again = (output.metrics for output in outputs)
    on_seats = first, urgent, again  # Three were under way at once.
    assert max(e.first_token_time for e in on_seats) < min(e.finished_time for e in on_seats)
    assert urgent.finished_time < late.finished_time


def test_preempted(rig, roomy, alone):
    """The cache fits an older request and the probe at first. The younger one then gives way."""
    token_bytes = sum(cache_layout(roomy.engine.model.program).kv_values)
    token_bytes *= roomy.engine.backend.bytes_per_value
    options = {"kv_cache_memory_bytes": 7 * 16 * token_bytes, "max_model_len": 112}
    with rig.open(enable_prefix_caching=False, **options) as llm:
        for probe, wanted in zip(rig.probes, alone, strict=True):
            before = llm.stats().num_preemptions
            older = (random_prompt(99, 33), GREEDY, probe[2])
            _, output = run(llm, [older, probe])
            assert llm.stats().num_preemptions > before
            assert bits(output) == wanted


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="threads are counted in /proc")
def test_at_any_number_of_threads(rig, alone, monkeypatch):
    """Python's threads are not counted, since pools start and end theirs by the clock."""
    started, pythons, start = [], [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: pythons.append(self) or start(self))
    for num_threads in (1, 2, 3):
        before = set(Path("/proc/self/task").iterdir())
        with rig.open(num_threads=num_threads) as llm:
            assert list(map(bits, run(llm, rig.probes))) == alone
            new = set(Path("/proc/self/task").iterdir()) - before
        started.append(len({int(task.name) for task in new} - {each.native_id for each in pythons}))
    assert [count - started[0] for count in started] == [0, 1, 2]
