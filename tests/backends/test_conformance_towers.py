"""The `Backend` protocol: towers, their adapters, and encodings in pieces."""

from itertools import zip_longest

import numpy as np
import pytest

from multigraft.backends.interface import DeviceLostError, ModuleDelta
from multigraft.model.program import projections
from tests.backends.programs import random_adapter
from tests.backends.rig import TowerRig, assert_close
from tests.backends.test_conformance_features import biases, dora, ia3, some_rows, trained_norms
from tests.backends.towers import HIDDEN_SIZE, PIXELS, RESIDUAL, TOWERS, random_crop, siglip

ONE_LAYER = siglip(num_layers=1)
all_towers = pytest.mark.parametrize("name", TOWERS)


@pytest.fixture
def tolerance(target):
    return 5e-5 if target.dtype == "float32" else 0.08 if target.rounds_activations else 0.02


def trained_rows(ops):
    inputs = projections(ops)["connector"].weight.shape[1]
    return {
        "patch": ModuleDelta(rows=some_rows(range(RESIDUAL.width), PIXELS.width, 0.2)),
        "connector": ModuleDelta(rows=some_rows([3, HIDDEN_SIZE - 1], inputs, 0.2)),
    }


@all_towers
def test_towers_whole_and_in_pieces(target, tolerance, name):
    rig = TowerRig(target, TOWERS[name])
    crop, adapter = random_crop(rig.tower, 5), random_adapter(rig.tower.ops, {"0.out": 3, "or": 5})
    rig.check(crop, tolerance=tolerance)
    rig.check(crop, [(adapter, 0.8)], sizes=[2, 3, 4], tolerance=tolerance)
    for buffer, values in random_crop(rig.tower, 5).items():
        np.testing.assert_array_equal(crop[buffer], values)


@pytest.mark.parametrize(
    ("num_heads", "head_size", "num_tokens"), [(3, 7, 1), (2, 64, 33), (3, 72, 17), (1, 130, 3)]
)
def test_head_sizes_and_lengths(target, tolerance, num_heads, head_size, num_tokens):
    rig = TowerRig(target, siglip(num_heads, head_size, num_layers=1))
    rig.check(random_crop(rig.tower, num_tokens), sizes=[20], tolerance=tolerance)


@pytest.mark.parametrize("kind", [biases, trained_rows, dora, ia3, trained_norms])
def test_every_kind_of_change(target, tolerance, kind):
    rig = TowerRig(target, ONE_LAYER)
    crop, modules = random_crop(ONE_LAYER, 3), kind(ONE_LAYER.ops)
    if kind is ia3:
        modules = {"0.down": modules["0.down"], "connector": modules["1.out"]}
    rig.check(crop, [(modules, 1.0)], tolerance=tolerance)
    with pytest.raises(AssertionError):
        assert_close(rig.expected(crop), rig.expected(crop, [(modules, 1.0)]), 3 * tolerance)


def test_blend_between_clamps_and_on_norms_of_heads(target, tolerance):
    rig = TowerRig(target, TOWERS["gemma"])
    first = random_adapter(rig.tower.ops, {"1.v": 17, "0.down": 1, "connector": 4}, seed=1)
    second = random_adapter(rig.tower.ops, {"1.v": 2}, seed=2)
    norms = {name: each for name, each in biases(rig.tower.ops).items() if "_norm" in name}
    blend = [(first, 0.7), (second, -1.5), (norms, 0.5), (trained_rows(rig.tower.ops), 0.4)]
    rig.check(random_crop(rig.tower, 2), blend, tolerance=tolerance)


def test_encodings_and_steps_take_turns(target, tolerance):
    rig = TowerRig(target, ONE_LAYER)
    adapter = random_adapter(ONE_LAYER.ops, {"0.v": 3})
    jobs = [(random_crop(ONE_LAYER, 2, 1), []), (random_crop(ONE_LAYER, 20, 2), [(adapter, 1.0)])]
    encodings, dropped = [rig.start(*job) for job in jobs], rig.start(*jobs[1])
    dropped.run(0, range(4))
    del dropped
    sequence = rig.decoder.sequence(3)
    turns = zip_longest(rig.pieces(jobs[0][0]), rig.pieces(jobs[1][0], [17]))
    for turn, pieces in enumerate(turns):
        for encoding, piece in zip(encodings, pieces, strict=True):
            if piece:
                encoding.run(*piece)
        if turn == 1:
            rig.decoder.check(sequence, tolerance=tolerance)
    for encoding, job in zip(encodings, jobs, strict=True):
        assert_close(encoding.result(), rig.expected(*job), tolerance)


def test_crop_that_is_not_finite_spoils_no_other(target, tolerance):
    rig, bad = TowerRig(target, ONE_LAYER), random_crop(ONE_LAYER, 5)
    bad[PIXELS][-1, 0] = np.nan
    assert not np.isfinite(rig.encode(bad)).any()
    rig.check(random_crop(ONE_LAYER, 3), tolerance=tolerance)


def test_malformed_work_raises_and_leaves_the_tower_usable(target, tolerance):
    rig, crop = TowerRig(target, ONE_LAYER), random_crop(ONE_LAYER, 3)
    faults = [
        lambda: rig.start(crop).run(0, range(16)),
        lambda: rig.start(crop).run(2, range(12)),
        lambda: rig.start(crop).result(),
        lambda: rig.encode(crop | {RESIDUAL: crop[RESIDUAL][:8]}),
        lambda: rig.encode(crop | {PIXELS: crop[PIXELS][:, :5].copy()}),
        lambda: rig.encode({buffer: values[:7] for buffer, values in crop.items()}),
        lambda: rig.backend.start(crop, [(object(), 1.0)]).run(0, range(12)),
    ]
    for fault in faults:
        with pytest.raises(Exception) as caught:
            fault()
        assert not isinstance(caught.value, DeviceLostError)
    rig.check(crop, tolerance=tolerance)


@all_towers
def test_pieces_and_threads_change_no_bit_on_a_cpu(cpu, name):
    tower = TOWERS[name]
    crop = random_crop(tower, 19)
    blend = [(random_adapter(tower.ops, rank, seed=rank), 0.7) for rank in (1, 20)]
    whole = TowerRig(cpu, tower, num_threads=1).encode(crop, blend)
    for num_threads, sizes in (1, [1]), (5, [3, 14, 8]):
        rig = TowerRig(cpu, tower, num_threads=num_threads)
        np.testing.assert_array_equal(rig.encode(crop, blend, sizes), whole)
