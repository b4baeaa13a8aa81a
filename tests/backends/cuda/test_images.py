"""Images on the CUDA back end alone: graphs, halves, memory and the range of float16."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.tp.messages import pack, unpack
from multigraft.backends.cuda.vision import encoding
from multigraft.backends.interface import DeviceLostError
from multigraft.errors import GenerationError, ModelError
from multigraft.model.program import build_program, weights
from tests.backends import programs
from tests.backends.cuda.targets import cuda_target
from tests.backends.cuda.test_running_ahead import passes  # noqa: F401 (a fixture)
from tests.backends.cuda.test_steps import EXACT, SCORED, TOLERANCE, cramp, decode, watch_halves
from tests.backends.programs import random_weight, with_images
from tests.backends.rig import Rig, TowerRig, assert_close
from tests.backends.test_conformance_images import MROPE
from tests.backends.test_conformance_towers import ONE_LAYER
from tests.backends.towers import random_crop

_ATTENTION = replace(programs._ATTENTION, num_heads=2, num_kv_heads=1)
BIDIRECTIONAL = with_images(
    build_program(programs._with_layers((_ATTENTION,), (replace(_ATTENTION, window=3),))),
    lambda op: True,
    has_mrope=True,
)


def test_shifted_decodes_replay_graphs_and_run_ahead(monkeypatch, passes):  # noqa: F811
    sizes, rig = watch_halves(monkeypatch), Rig(EXACT, MROPE)
    [sequence] = decode(rig, [rig.illustrated([1, (2, 3), 1])])
    [sequence] = decode(rig, decode(rig, [sequence]))
    assert (passes, sizes) == ([[8], [1], [1], [1]], [0] + [1] * 7)
    # The pass that was launched ahead has the same token and position, but another shift.
    rotary = sequence.rotary_positions()
    rotary[:, -1] += 5
    decode(rig, [replace(sequence, rotary=rotary)])


def test_pass_launched_ahead_does_not_serve_an_image(passes):  # noqa: F811
    rig = Rig(EXACT, MROPE)
    [sequence] = decode(rig, [rig.sequence(1)])
    assert passes == [[1], [1]]
    decode(rig, [replace(sequence, images=((1, np.ones((1, 72), np.float32)),))])


def test_halves_cut_a_causal_image_and_its_positions(monkeypatch):
    rig = Rig(EXACT, MROPE)
    cramp(monkeypatch, 4)
    rig.check(rig.illustrated([1, (2, 3), 1]), tolerance=TOLERANCE)


def test_bidirectional_image_with_more_logits_than_fit_still_sees_itself(monkeypatch):
    monkeypatch.setattr("multigraft.backends.cuda.backend._LEAST_LOGITS", 2)
    rig = Rig(EXACT, BIDIRECTIONAL, max_num_seqs=2)
    sequence = rig.illustrated([1, (1, 5), 1])
    [output] = rig.backend.run([rig.scoring(sequence, 6)._replace(sample_specs=[SCORED])])
    assert_close(rig.logits_of(output), rig.expected(sequence), TOLERANCE)
    cramp(monkeypatch, 4)
    with pytest.raises(torch.OutOfMemoryError):
        rig.backend.run([rig.seq_input(sequence[1:6])])


def test_message_to_a_rank_has_the_images_and_positions():
    rig = Rig(EXACT, MROPE)
    sequence = rig.illustrated([1, (2, 2), 1])
    batch = [rig.seq_input(sequence[:5], key=3), rig.seq_input(sequence[5:], may_defer=True)]
    np.testing.assert_equal(unpack(pack(batch, id), id), batch)


def test_tower_takes_no_memory_that_was_planned_for_text(monkeypatch):
    monkeypatch.setattr(Device, "memory", lambda _: (10_000_000, 10_000_000))
    monkeypatch.setattr(Device, "peak_bytes", lambda *_: 1_000_000)
    options = {"kv_cache_memory_bytes": None, "enforce_eager": True}
    TowerRig(EXACT, ONE_LAYER, gpu_memory_utilization=0.9, **options)
    with pytest.raises(ModelError, match="100,000 are left; lower gpu_memory_utilization"):
        TowerRig(EXACT, ONE_LAYER, gpu_memory_utilization=0.99, **options)


def test_lack_of_memory_is_explained_and_only_a_fault_loses_the_device(monkeypatch):
    def failing(error):
        def fail(*_, **__):
            raise error

        return fail

    rig, crop = TowerRig(EXACT, ONE_LAYER), random_crop(ONE_LAYER, 1)
    for owner, name in (Device, "empty"), (encoding, "attend_all"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing(torch.OutOfMemoryError))
            with pytest.raises(GenerationError, match="gpu_memory_utilization") as caught:
                rig.decoder.backend.load_tower(ONE_LAYER, random_weight)
                rig.encode(crop)
        assert caught.value.__context__ is None  # whose frames would hold tensors
    rig.check(crop, tolerance=TOLERANCE)
    monkeypatch.setattr(Device, "tensor", failing(RuntimeError("an illegal memory access")))
    monkeypatch.setattr(Device, "check", Device.tensor)
    with pytest.raises(DeviceLostError):
        rig.encode(crop)


def test_towers_sums_and_embeddings_may_pass_the_range_of_float16():
    large = [w for w in weights(ONE_LAYER.ops) if w.name in ("0.down.weight", "connector.weight")]
    given = {weight.name: 6e4 * random_weight(weight) for weight in large}
    rig, crop = TowerRig(cuda_target("float16"), ONE_LAYER, given), random_crop(ONE_LAYER, 2)
    assert abs(rig.expected(crop)).max() > 65504
    rig.check(crop, tolerance=0.02)
