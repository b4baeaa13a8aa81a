"""Images in a real engine: rule 5, the two caches, and what happens while the tower loads."""

import math
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from multigraft import LLM, SamplingParams
from multigraft.core.request import Tenant
from multigraft.core.scheduler import Scheduler
from multigraft.engine.inputs import RawRequest
from multigraft.errors import GenerationError
from multigraft.model.vision.tower import Tower
from tests.engine.rig import NO_DRAFTS, PATIENCE_SECONDS, greedy
from tests.images.making import DECODER, FAMILIES, KINDS, picture

GREEDY = greedy(6, logprobs=3)
SAMPLES = SamplingParams(n=2, seed=1, max_tokens=6, logprobs=3, prompt_logprobs=1, ignore_eos=True)
TEXT = {"prompt_token_ids": list(range(30, 60))}


def open_llm(folder, **options):
    small = {"dtype": "float32", "num_threads": 1, "kv_cache_memory_bytes": 2**24}
    return LLM(folder, **small | NO_DRAFTS | options)


def asking(family, seeds, question=" what is that", **fields):
    text = f" see{KINDS[family].placeholder}" * len(seeds) + question
    return {"prompt": text, "multi_modal_data": {"image": [*map(picture, seeds)]}} | fields


def run(llm, *requests):
    prompts, params, adapters = zip(*requests, strict=True)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def bits(output):
    return output.prompt_logprobs, [(each.token_ids, each.logprobs) for each in output.outputs]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def probes(family, image_adapter):
    adapter = image_adapter(family)
    return [
        (asking(family, [0, 1]), GREEDY, None),
        (asking(family, [0]), GREEDY, adapter),
        (asking(family, [2]), SAMPLES, {adapter: 0.5}),
    ]


@pytest.fixture(scope="module")
def roomy(family, image_model):
    with open_llm(image_model(family), max_num_batched_tokens=4096, block_size=16) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(roomy, probes):
    return [bits(*run(roomy, probe)) for probe in probes]


def test_a_mixed_batch_changes_no_bit(family, roomy, probes, alone):
    salted = [(prompt | {"cache_salt": "unseen"}, *rest) for prompt, *rest in probes]
    others = [(TEXT, GREEDY, probes[1][2]), (asking(family, [3]), GREEDY, None)]
    assert [*map(bits, run(roomy, *others, *salted)[2:])] == alone


def test_the_caches_change_no_bit(roomy, probes, alone):
    before = roomy.stats().num_crops_encoded
    outputs = run(roomy, *probes)
    assert [*map(bits, outputs)] == alone
    assert outputs[0].num_cached_tokens
    assert roomy.stats().num_crops_encoded == before


def test_chunks_pieces_and_threads_change_no_bit(family, image_model, probes, alone):
    num_rows = {"gemma3": 25, "gemma4": 70}.get(family, 7)
    options = {"max_num_batched_tokens": num_rows, "long_prefill_token_threshold": 5}
    with open_llm(image_model(family), num_threads=3, mm_processor_cache_gb=0, **options) as llm:
        assert [*map(bits, run(llm, *probes))] == alone
        assert llm.stats().image_cache_bytes_used == 0


def test_preemption_changes_no_bit(family, roomy, probes, alone, monkeypatch):
    """Each sequence is preempted once it has begun its answer, and its blocks are forgotten."""
    real, preempted = Scheduler.schedule, set()

    def schedule(scheduler):
        for each in [*scheduler.running]:
            if each.num_outputs == 2 and each not in preempted:
                preempted.add(each)
                hashes = each.hashes()[1:]
                scheduler._preempt(each)
                for table in scheduler.cache.tables:
                    for block in {*map(table.find, hashes)} - {None}:
                        table.forget(block)
        return real(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", schedule)
    assert [*map(bits, run(roomy, *probes))] == alone
    assert len(preempted) == 4


def test_two_pictures_never_share_a_prefix(family, roomy):
    def ask(seed):
        return run(roomy, (asking(family, [seed], " and" * 30), GREEDY, None))[0]

    first, second, again = ask(10), ask(11), ask(10)
    assert first.prompt_token_ids == second.prompt_token_ids
    start = first.prompt_token_ids.index(roomy.engine.model.vision.image_token)
    assert second.num_cached_tokens <= start < again.num_cached_tokens
    assert bits(again) == bits(first) != bits(second)


@pytest.fixture(scope="module")
def gemma(image_model):
    """An image is one crop, and no prefix hit hides what the embeddings' cache does."""
    with open_llm(image_model("gemma3"), enable_prefix_caching=False) as llm:
        yield llm


def count_encoded(llm, *requests, tenant=""):
    before = llm.stats().num_crops_encoded
    raw = [RawRequest(str(i), *each, tenant=Tenant(tenant)) for i, each in enumerate(requests)]
    assert len([*llm.engine.generate(raw, streaming=False).outputs()]) == len(requests)
    return llm.stats().num_crops_encoded - before


def test_a_second_question_skips_the_tower_unless_its_tenant_or_salt_differs(gemma):
    first, second = (asking("gemma3", [20], question) for question in (" who", " where"))
    assert count_encoded(gemma, (first, GREEDY, None)) == 1
    assert count_encoded(gemma, (second, GREEDY, None)) == 0
    assert count_encoded(gemma, (second | {"cache_salt": "a"}, GREEDY, None)) == 1
    assert count_encoded(gemma, (second, GREEDY, None), tenant="other") == 1


def test_twenty_blends_that_leave_the_tower_alone_encode_once(gemma, image_adapter):
    prompt, adapter = asking("gemma3", [21]), image_adapter("gemma3", (DECODER,))
    requests = [(prompt, GREEDY, {adapter: 1 / count}) for count in range(1, 21)]
    assert count_encoded(gemma, *requests) == 1
    whole = image_adapter("gemma3")
    assert count_encoded(gemma, (prompt, GREEDY, whole), (prompt, GREEDY, {whole: 0.5})) == 2
    assert count_encoded(gemma, (prompt, GREEDY, {whole: 1, adapter: 1})) == 0


def test_text_goes_on_while_the_tower_loads_and_a_failed_load_is_tried_again(image_model, gemma):
    probe = asking("gemma3", [22]), GREEDY, None
    began, go = threading.Event(), threading.Event()

    def fail(*_):
        began.set()
        go.wait(PATIENCE_SECONDS)
        raise MemoryError("no room")

    with open_llm(image_model("gemma3")) as llm, ThreadPoolExecutor(1) as pool:
        real, llm.engine.backend.load_tower = llm.engine.backend.load_tower, fail
        wanted = bits(*run(llm, (TEXT, GREEDY, None)))
        assert not began.is_set()
        waiting = pool.submit(run, llm, probe)
        assert began.wait(PATIENCE_SECONDS)
        assert bits(*run(llm, (TEXT, GREEDY, None))) == wanted
        go.set()
        with pytest.raises(GenerationError, match="could not be encoded: MemoryError: no room"):
            waiting.result()
        assert not llm.stats().kv_blocks_used
        llm.engine.backend.load_tower = real
        assert bits(*run(llm, probe)) == bits(*run(gemma, probe))


def test_embeddings_that_are_not_finite_fail_their_request_and_are_not_cached(gemma, monkeypatch):
    probe, real = (asking("gemma3", [23]), GREEDY, None), Tower.inputs
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "inputs", lambda own, each, table: real(own, each, table * math.nan))
        with pytest.raises(GenerationError, match="the vision tower gave NaN"):
            run(gemma, probe)
    assert count_encoded(gemma, probe) == 1


def test_a_forked_child_reads_images(gemma):
    probe = asking("gemma3", [24]), replace(GREEDY, max_tokens=2), None
    wanted = bits(*run(gemma, probe))

    def check():
        assert bits(*run(gemma, probe)) == wanted
        assert gemma.stats().num_crops_encoded == 1

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(PATIENCE_SECONDS)
    assert child.exitcode == 0
