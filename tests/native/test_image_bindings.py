"""No tower, crop or image gets past the bindings. `make sanitize` shows a stray read."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.binding import Binding
from multigraft.backends.cpu.tower import CpuTower
from multigraft.backends.interface import ImageRows
from multigraft.model import ops
from multigraft.model.operands import Buffer, Weight
from multigraft.model.vision.tower import stages
from tests.backends.programs import GEMMA, random_adapter, with_images
from tests.backends.towers import HIDDEN_SIZE, TOWERS, random_crop
from tests.fuzzing import fuzz
from tests.native.test_bindings import (
    REFUSALS,
    Meddler,
    built,
    good_input,
    machines,
    numbers,
    ones,
    read,
    runner_of,
)

PORTABLE = "portable", False
DECODER = with_images(GEMMA, lambda op: True, has_mrope=True)


def tower_of(tower, machine=PORTABLE):
    return CpuTower(tower, read, *machine, lambda: built(0, PORTABLE)[1])


def finish(encoding, tower, first_stage=0):
    for stage in range(first_stage, len(stages(tower.ops))):
        encoding.run(stage, range(5 * tower.merge_size**2))
    return encoding.result()


@cache
def decoder(machine):
    return runner_of(Binding(DECODER, read, *machine, None, 1).model)


@fuzz(80)
@given(st.sampled_from([*TOWERS.values()]), machines, st.data())
def test_any_tower_is_run_or_refused(tower, machine, data):
    built(0, PORTABLE)
    meddler, real = Meddler(_native.Model(*machine, 1, True), data, 120), _native.Encoding
    with pytest.MonkeyPatch.context() as patch, suppress(*REFUSALS):
        patch.setattr(_native, "Model", lambda *_: meddler)
        patch.setattr(_native, "Encoding", lambda _, *rest: real(meddler.model, *rest))
        finish(tower_of(tower, machine).start(random_crop(tower, 5), []), tower)


@fuzz(80)
@given(machines, st.data())
def test_any_images_are_run_or_refused(machine, data):
    small = st.integers(-1, 20)
    arrays = st.builds(ones, st.integers(0, 20), st.sampled_from([HIDDEN_SIZE] * 5 + [1, 73]))
    images = data.draw(st.lists(st.builds(ImageRows, small | numbers, arrays), max_size=2))
    shapes = st.sampled_from([(3, 19)] * 3 + [(3, 0), (3, 20), (19, 3), (57,)])
    positions = data.draw(numbers | st.builds(np.full, shapes, small, st.just(np.int32)))
    runner = decoder(machine)
    expected = runner.run([good_input()])
    with suppress(*REFUSALS):
        [(finite, *_)] = runner.run(
            [good_input()._replace(images=images, rotary_positions=positions)]
        )
        assert finite
    assert runner.run([good_input()]) == expected


def test_images_for_a_model_that_takes_none():
    with pytest.raises(ValueError, match="takes no images"):
        built(0, PORTABLE)[1].run([good_input()._replace(images=[(0, ones(2, HIDDEN_SIZE))])])


def test_refused_piece_leaves_the_encoding_as_it_was():
    tower = TOWERS["siglip"]
    loaded, crop = tower_of(tower), random_crop(tower, 5)
    encoding = loaded.start(crop, [])
    encoding.run(0, range(8))
    for stage, start, stop in (1, 8, 20), (0, 0, 8), (0, 12, 20), (0, 8, 8), (0, 8, 9), (0, 8, 24):
        with pytest.raises(ValueError, match="a piece is out of"):
            encoding.run(stage, range(start, stop))
    encoding.run(0, range(8, 20))
    np.testing.assert_array_equal(finish(encoding, tower, 1), finish(loaded.start(crop, []), tower))
    with pytest.raises(ValueError, match="out of order"):
        encoding.run(len(stages(tower.ops)), range(20))


def test_encoding_keeps_an_adapter_and_a_tower_that_python_drops():
    tower = TOWERS["siglip"]
    loaded, crop = tower_of(tower), random_crop(tower, 5)
    blend = [(loaded.prepare_adapter(random_adapter(tower.ops, 3)), 1.0)]
    expected, encoding = finish(loaded.start(crop, blend), tower), loaded.start(crop, blend)
    blend.clear()
    del loaded
    np.testing.assert_array_equal(finish(encoding, tower), expected)
    with pytest.raises(ValueError, match="another model"):
        tower_of(tower).start(crop, [(built(0, PORTABLE)[2], 1.0)])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (ops.Rope, {"num_sections": 4}, "sections must divide"),
        (ops.AttendAll, {"num_kv_heads": 4}, "wrong width"),
        (ops.Clamp, {"dst": Buffer("dst", 3)}, "wrong width"),
        (ops.Standardize, {"mean": Weight("mean", (3,))}, "wrong size"),
        (ops.Merge, {"dst": Buffer("dst", 53)}, "wrong width"),
        (ops.Merge, {"count": 0}, "one Merge"),
    ],
)
def test_op_that_does_not_fit(kind, changes, message):
    tower = TOWERS["gemma"]
    op = next(op for op in tower.ops if type(op) is kind)
    with pytest.raises(ValueError, match=message):
        tower_of(replace(tower, ops=(replace(op, **changes),)))


def test_towers_and_decoders_do_not_mix():
    with pytest.raises(ValueError, match="another kind of model"):
        Binding(TOWERS["siglip"].ops, read, *PORTABLE, None, 1)
    with pytest.raises(ValueError, match="another kind of model"):
        Binding(GEMMA, read, *PORTABLE, None, 1, is_tower=True)
    with pytest.raises(ValueError, match="runs no step"):
        runner_of(Binding(TOWERS["siglip"].ops, read, *PORTABLE, None, 1, is_tower=True).model)
