"""Images on the CPU: crops past the kernels' blocks, the decoder's threads, forks and memory."""

from pathlib import Path

import numpy as np
import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import ModelError
from tests.backends.cpus import cpu_target
from tests.backends.forking import run_in_fork
from tests.backends.programs import LLAMA, random_adapter, random_weight
from tests.backends.rig import Rig, TowerRig, assert_close
from tests.backends.test_conformance_images import BIDIRECTIONAL
from tests.backends.test_conformance_towers import ONE_LAYER
from tests.backends.towers import TOWERS, random_crop


@pytest.fixture
def portable(monkeypatch):
    return cpu_target("portable-float32", monkeypatch)


def test_crop_longer_than_a_chunk_and_a_block_of_attention(cpu):
    rig = TowerRig(cpu, TOWERS["gemma"])
    crop, blend = random_crop(rig.tower, 67), [(random_adapter(rig.tower.ops, {"1.v": 3}), 1.0)]
    whole = rig.encode(crop, blend)
    assert_close(whole, rig.expected(crop, blend), 5e-5 if cpu.dtype == "float32" else 0.08)
    np.testing.assert_array_equal(rig.encode(crop, blend, [7, 40]), whole)


def test_text_on_the_page_of_an_image_that_reaches_into_the_next_block(cpu):
    rig = Rig(cpu, BIDIRECTIONAL)
    sequence = rig.illustrated([503, (4, 5), 2])
    [whole] = rig.logits(sequence)
    assert_close(whole, rig.expected(sequence), 1e-4 if cpu.dtype == "float32" else 0.08)
    [text], [rest] = rig.logits(sequence[:503]), rig.logits(sequence[503:])
    np.testing.assert_array_equal(np.vstack([text, rest]), whole)


def test_tower_starts_no_thread_and_survives_a_fork(portable):
    rig, crop = TowerRig(portable, ONE_LAYER, num_threads=3), random_crop(ONE_LAYER, 40)
    expected = rig.encode(crop)

    def child():
        with pytest.raises(ValueError, match="fork"):
            rig.encode(crop)
        rig.decoder.backend.after_fork()
        threads = {*Path("/proc/self/task").iterdir()}
        np.testing.assert_array_equal(rig.encode(crop), expected)
        rig.backend = rig.decoder.backend.load_tower(ONE_LAYER, rig.decoder.read)
        np.testing.assert_array_equal(rig.encode(crop), expected)
        assert {*Path("/proc/self/task").iterdir()} == threads

    run_in_fork(child)


def test_tower_takes_the_memory_that_the_budgets_leave(portable, monkeypatch, caplog):
    from multigraft.backends.cpu import budget, machine

    memory, usual = 2**30, EngineConfig(dtype="float32")
    monkeypatch.setattr(machine, "memory_bytes", lambda: memory)
    plan = budget.divide(memory, LLAMA, usual, 64, {})

    def load(**options):
        caplog.clear()
        config = EngineConfig(dtype="float32", num_threads=1, **options)
        portable.build(LLAMA, random_weight, config, 64).load_tower(ONE_LAYER, random_weight)
        return caplog.text

    assert not load(mm_processor_cache_gb=0.05)
    assert "lower mm_processor_cache_gb" in load(mm_processor_cache_gb=0.1)
    with pytest.raises(ModelError, match=r"leave 1,000; lower kv_cache_memory_bytes"):
        load(adapter_memory_bytes=plan.spare_bytes - plan.cache_bytes - 1000)
