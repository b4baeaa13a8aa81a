"""Each request gets the weights that it asked for, and gets them in its turn."""

import shutil
import sys
import threading
import weakref

import pytest
from safetensors.numpy import load_file

from multigraft import LLM, LoRARequest
from multigraft.core.waiting import MAX_OVERTAKES
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora import loader
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source import folder as folder_source
from multigraft.utils.deferred import run
from tests.engine import oddities
from tests.engine.rig import NO_DRAFTS, Rig, greedy, leased, tokens, until
from tests.lora.fake_clock import wait_for_whole_saves
from tests.oracle import Oracle, greedy_tokens

PROMPT = list(range(100, 140))  # long enough for the prefix cache
ADAPTER_BYTES = 2 * 8 * 2 * (2 * 128 + 2 * 96 + 3 * 160)  # layers, rank, bytes, inputs and outputs


@pytest.fixture(scope="module")
def wanted(tiny_model, make_adapter):
    """The answer of each adapter, by its seed."""
    adapters = [make_adapter(tiny_model, seed=seed) for seed in range(20)]
    with LLM(tiny_model, enable_prefix_caching=False) as llm:
        answers = list(map(tokens, llm.generate([PROMPT] * 20, greedy(), lora_request=adapters)))
    assert len(set(map(tuple, answers))) == 20
    return answers


@pytest.fixture
def rig(tiny_model, make_adapter):
    with Rig(tiny_model, make_adapter, adapter_memory_bytes=2 * ADAPTER_BYTES) as rig:
        yield rig


def test_two_adapters_under_one_name_and_one_integer(rig, wanted):
    adapters = [LoRARequest("same", 1, rig.adapter(seed)) for seed in (0, 1)] * 2
    assert list(map(tokens, rig.generate([PROMPT] * 4, None, adapters))) == wanted[:2] * 2


def test_twenty_adapters_in_one_call_with_room_for_two(rig, wanted):
    adapters, used = [rig.adapter(seed) for seed in range(20)], []
    rig.on_step = lambda _: used.append(rig.llm.stats().adapter_bytes_used)
    with rig.held():
        call = rig.start(rig.generate, [PROMPT] * 40, None, adapters * 2)
    assert list(map(tokens, call.result())) == wanted * 2
    assert max(used) == 2 * ADAPTER_BYTES
    assert max(len(step.adapters) for step in rig.steps) <= 2


@pytest.mark.parametrize("change", ["overwritten", "link swapped", "name moved"])
def test_an_earlier_request_keeps_its_version_and_the_next_gets_the_new(
    rig, wanted, tmp_path, change
):
    folder, link = rig.adapter(0), tmp_path / "current"
    link.symlink_to(folder)
    rig.llm.load_adapter("name", link)
    whole = rig.answer(PROMPT, greedy(40), "name")
    with rig.held():
        old = rig.start(rig.answer, PROMPT, greedy(40), "name")
        if change == "overwritten":
            rig.adapter(1, path=folder)
        elif change == "link swapped":
            link.unlink()
            link.symlink_to(rig.adapter(1))
        else:
            rig.llm.load_adapter("name", rig.adapter(1))
        new = rig.start(rig.generate, PROMPT, None, "name")
    assert old.result() == whole and whole[:8] == wanted[0]
    assert tokens(new.result()[0]) == wanted[1]
    assert new.result()[0].num_cached_tokens == 0


def test_a_folder_rewritten_between_the_check_and_the_load_gives_the_new_version(rig, wanted):
    folder = rig.adapter(0, rank=4)
    with rig.held():
        call = rig.start(rig.answer, PROMPT, None, folder)
        rig.adapter(1, path=folder)
    assert call.result() == wanted[1]


def test_a_folder_that_is_rewritten_during_every_wait_is_served(rig, wanted, monkeypatch):
    folder, loop_client, seeds = rig.adapter(0), rig.llm.engine.loop(), []
    real_submit = loop_client.submit

    def submit(*arguments):
        seeds.append(len(seeds) + 1)
        rig.adapter(seeds[-1], path=folder)
        real_submit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop_client, "submit", submit)
        assert rig.answer(PROMPT, None, folder) == wanted[seeds[-2]]
    until(lambda: rig.llm.stats().adapter_bytes_used == 0)


def test_a_trainer_caught_between_the_weights_and_the_config_gives_no_mix(rig, wanted, monkeypatch):
    wait_for_whole_saves(monkeypatch)
    folder, new = rig.adapter(0, lora_alpha=32), rig.adapter(1)
    rig.answer(PROMPT, None, folder)
    shutil.copy(new / "adapter_model.safetensors", folder)
    trainer = threading.Timer(0.1, shutil.copy, (new / "adapter_config.json", folder))
    trainer.start()
    assert rig.answer(PROMPT, None, folder) == wanted[1]
    trainer.join()


def test_a_folder_deleted_before_its_load_fails_that_request(rig, tiny_model, make_adapter):
    folder = make_adapter(tiny_model)
    with rig.held():
        call = rig.start(rig.answer, PROMPT, None, folder)
        shutil.rmtree(folder)
    with pytest.raises(AdapterError, match=folder.name):
        call.result()


def test_a_name_unloaded_while_its_request_waits_is_freed_after_it(rig, wanted):
    rig.llm.load_adapter("name", rig.adapter(0))
    rig.answer(PROMPT, None, "name")  # Otherwise `start` may take the preload for the request.
    with rig.held():
        call = rig.start(rig.answer, PROMPT, None, "name")
        rig.llm.unload_adapter("name")
    assert call.result() == wanted[0]
    assert rig.llm.stats().adapter_bytes_used == 0


def test_endless_traffic_for_one_adapter_does_not_starve_another(tiny_model, make_adapter, wanted):
    with Rig(tiny_model, make_adapter, max_cpu_loras=1, max_num_seqs=128) as rig:
        busy, rare = rig.adapter(0), rig.adapter(1)
        rig.answer(PROMPT, None, busy)
        with rig.held():
            rig.start(rig.answer, PROMPT, greedy(50), busy)
            waiter = rig.start(rig.generate, PROMPT, None, rare)
            flood = rig.start(rig.generate, [PROMPT] * 4 * MAX_OVERTAKES, None, busy)
        [output] = waiter.result()
        started = output.metrics.first_scheduled_time
        overtakers = [o for o in flood.result() if o.metrics.first_scheduled_time < started]
        assert len(overtakers) == MAX_OVERTAKES
        assert tokens(output) == wanted[1]


def test_others_decode_and_load_during_a_slow_load(rig, wanted):
    slow, quick = rig.adapter(0), rig.adapter(1)
    begun, released = threading.Event(), threading.Event()
    rig.on_load = lambda _: begun.is_set() or begun.set() or released.wait()
    with rig.held():
        call = rig.start(rig.answer, PROMPT, None, slow)
    begun.wait()
    assert rig.answer(PROMPT, None, quick) == wanted[1]
    assert not call.done()
    released.set()
    assert call.result() == wanted[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
@pytest.mark.parametrize("hangs_in", ["check", "load"])
def test_a_read_that_hangs_ends_its_requests_in_time(rig, wanted, monkeypatch, hangs_in):
    stuck, other = rig.adapter(0), rig.adapter(1)
    assert rig.answer(PROMPT, None, other) == wanted[1]
    if hangs_in == "load":
        rig.llm.get_tokenizer(stuck)  # which checks the adapter, and does not load it
    with monkeypatch.context() as patch, leased(stuck / "adapter_model.safetensors"):
        patch.setattr(loader, "READ_SECONDS", 1.0)
        late, good = rig.generate([PROMPT] * 2, None, [stuck, other], on_error="return")
    assert isinstance(late.error, OverloadedError) and "could not be read in 1 s" in str(late.error)
    assert tokens(good) == wanted[1]
    assert rig.answer(PROMPT, None, stuck) == wanted[0]


def test_a_read_that_hangs_gives_up_its_room(tiny_model, make_adapter, wanted, monkeypatch):
    with Rig(tiny_model, make_adapter, max_cpu_loras=1) as rig:
        stuck, other, loads, released = rig.adapter(0), rig.adapter(1), [], threading.Event()
        rig.on_load = lambda _: loads.append(1) or len(loads) > 1 or released.wait(60)
        for path in (stuck, other):
            rig.llm.get_tokenizer(path)
        for _ in range(2):
            with monkeypatch.context() as patch, pytest.raises(OverloadedError):
                patch.setattr(loader, "READ_SECONDS", 1.0)
                rig.answer(PROMPT, None, stuck)
            assert rig.answer(PROMPT, None, other) == wanted[1]
        assert len(loads) == 3  # The stuck adapter has one read.
        released.set()
        assert rig.answer(PROMPT, None, stuck) == wanted[0]


def test_weights_are_read_once_and_never_on_the_callers_thread(rig, wanted, monkeypatch):
    real_open, real_read, threads, reads = folder_source.open_weights, AdapterReader.read, set(), []

    def open_weights(*args):
        threads.add(threading.current_thread().name)
        return real_open(*args)

    monkeypatch.setattr(folder_source, "open_weights", open_weights)
    monkeypatch.setattr(AdapterReader, "read", lambda *given: reads.append(1) or real_read(*given))
    for seed in range(3):  # There is room for two.
        rig.llm.load_adapter(f"a{seed}", rig.adapter(seed))
    assert rig.llm.stats().adapter_bytes_used == 2 * ADAPTER_BYTES
    assert [*map(tokens, rig.generate([PROMPT] * 2, None, ["a0", "a1"]))] == wanted[:2]
    assert len(reads) == 3
    assert rig.answer(PROMPT, None, "a2") == wanted[2]
    assert (len(reads), threads) == (4, {"multigraft-loader"})


def test_a_deleted_folder_leaves_memory_with_no_further_call(rig, tiny_model, make_adapter):
    rig.answer(PROMPT, None, path := make_adapter(tiny_model))
    shutil.rmtree(path)
    until(lambda: rig.llm.stats().adapter_bytes_used == 0)


def test_closing_frees_adapters_that_were_given_as_tensors(tiny_model, make_adapter):
    tensors = load_file(make_adapter(tiny_model, targets=["q_proj"]) / "adapter_model.safetensors")
    with LLM(tiny_model) as llm:
        llm.load_adapter("live", ({"r": 8, "target_modules": ["q_proj"]}, tensors))
        weights = weakref.ref(run(llm.engine.resolve_adapters("live")).blend[0][0].read())
        llm.generate(PROMPT, greedy(), lora_request="live", use_tqdm=False)
        assert weights()
    assert weights() is None


def test_tensors_that_are_unloaded_before_their_request_starts_are_freed(rig):
    tensors = load_file(rig.adapter(0, targets=["q_proj"]) / "adapter_model.safetensors")
    rig.llm.load_adapter("live", ({"r": 8, "target_modules": ["q_proj"]}, tensors))
    stream = rig.llm.stream(PROMPT, greedy(), lora_request="live")
    rig.llm.unload_adapter("live")
    rig.llm.stats()
    assert list(stream)[-1].finished
    until(lambda: rig.llm.stats().adapter_bytes_used == 0)


def test_a_huge_call_lets_another_caller_in(tiny_model):
    with Rig(tiny_model, max_num_seqs=4, **NO_DRAFTS) as rig:
        with rig.held():
            huge = rig.start(rig.generate, [PROMPT] * 100, greedy(2))
            small = rig.start(rig.generate, PROMPT)
        started = small.result()[0].metrics.first_scheduled_time
        assert sum(o.metrics.first_scheduled_time <= started for o in huge.result()) == 4


def test_an_odd_adapter_equals_peft_or_is_refused_by_name(tiny_model, tmp_path):
    originals, oracle = oddities.write(tiny_model, tmp_path), Oracle(tiny_model)
    with Rig(tiny_model, dtype="float32") as rig:
        rig.folders, base = [tmp_path / name for name in originals], rig.answer(PROMPT)
        with rig.held():
            call = rig.start(rig.generate, [PROMPT] * len(originals), None, rig.folders)
            for name, word in oddities.REFUSED.items():
                with pytest.raises(AdapterError, match=word):
                    rig.generate(PROMPT, None, tmp_path / name)
        for output, original in zip(call.result(), originals.values(), strict=True):
            output.lora_request = original
            assert tokens(output) == greedy_tokens(output, oracle.logprobs(output)) != base
