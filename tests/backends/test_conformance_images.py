"""The `Backend` protocol: an image's rows in a step, M-RoPE and bidirectional attention."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from multigraft.backends.interface import DeviceLostError, ImageRows
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.programs import random_adapter, with_images
from tests.backends.rig import Rig, assert_close
from tests.backends.test_conformance_features import embedding_dora


def _program(*blocks, **changes):
    return build_program(programs._with_layers(*((block,) for block in blocks), **changes))


_PLAIN, _WINDOWED = programs._ATTENTION, replace(programs._ATTENTION, window=9)
_POSITIONS = replace(programs._LLAMA.names, positions="positions")
CAUSAL = with_images(_program(_PLAIN, embedding_scale=1.7, names=_POSITIONS))
MROPE = with_images(_program(replace(_PLAIN, rotary=programs.rotary(7, 1.2))), has_mrope=True)
HYBRID = with_images(_program(programs._DELTA_NET, _PLAIN), has_mrope=True)
BIDIRECTIONAL = with_images(_program(_WINDOWED, _PLAIN), lambda op: True)
# As in Gemma 4: only windows are bidirectional, and late layers read the KV of early ones.
SHARED_KV = with_images(
    _program(
        _WINDOWED,
        _PLAIN,
        replace(_WINDOWED, kv_layer=0),
        programs._GEMMA4.layers[0][2],
        before_layers=(programs._INPUTS,),
    ),
    lambda op: op.window > 0,
)


@pytest.fixture
def tolerance(target):
    return 1e-4 if target.dtype == "float32" else 0.08 if target.rounds_activations else 0.02


@pytest.mark.parametrize("program", [CAUSAL, MROPE, HYBRID], ids=["causal", "mrope", "hybrid"])
def test_images_in_chunks_beside_text_and_decodes(target, tolerance, program):
    rig = Rig(target, program)
    a = rig.illustrated([2, (3, 6), 1, (2, 2), 3], random_adapter(program, {"v": 3}))
    b, text = rig.illustrated([(3, 2), 3]), rig.sequence(3)
    rig.check(text[:1], a[:9], b[:7], tolerance=tolerance)
    rig.check(b[7:8], a[9:26], text[1:2], tolerance=tolerance)
    rig.check(a[26:], text[2:], b[8:], tolerance=tolerance)


@pytest.mark.parametrize("program", [BIDIRECTIONAL, SHARED_KV], ids=["all layers", "shared KV"])
def test_rows_of_an_image_see_each_other_and_no_later_row(target, tolerance, program):
    rig = Rig(target, program)
    # The longest image passes the window, a block and a tile. Two have no text between them.
    a, b = rig.illustrated([3, (5, 9), (1, 3), 2]), rig.illustrated([2, (2, 2), 1, (1, 1), 1])
    text = rig.sequence(2)
    rig.check(b[:6], a[:52], text[:1], tolerance=tolerance)
    rig.check(a[52:], text[1:], b[6:], tolerance=tolerance)
    rig.program, [logits] = with_images(program), rig.logits(b[:6])
    with pytest.raises(AssertionError):  # The reference is now causal.
        assert_close(logits, rig.expected(b[:6]), 3 * tolerance)


def test_only_the_last_rows_of_an_image_get_logits_or_hidden_states(exact_target):
    rig = Rig(exact_target, SHARED_KV)
    scored, pooled = rig.illustrated([1, (2, 4), 1]), rig.illustrated([(2, 2), 1, (1, 3)])
    first, second = rig.backend.run([rig.scoring(scored, 5), rig.seq_input(pooled, num_hidden=6)])
    assert_close(rig.logits_of(first), rig.expected(scored)[-5:], 1e-4)
    rig.check_hidden(second, pooled, 6, 1e-4)


def test_adapter_on_the_embedding_leaves_an_image_as_it_is(exact_target):
    rig = Rig(exact_target, CAUSAL)
    rig.check(rig.illustrated([1, (2, 2), 1], embedding_dora(CAUSAL)), tolerance=1e-4)


def test_image_that_is_not_finite_fails_alone(target, tolerance):
    rig = Rig(target, CAUSAL)
    bad, good = rig.illustrated([1, (1, 2), 1]), rig.illustrated([(1, 2), 1])
    bad.images[0][1][1, 5] = np.inf
    failed, spared = rig.backend.run([rig.seq_input(bad), rig.scoring(good)])
    assert not failed.finite
    assert_close(rig.logits_of(spared), rig.expected(good), tolerance)


def test_malformed_images_raise_and_leave_the_back_end_usable(exact_target):
    rig = Rig(exact_target, MROPE)
    sequence = rig.illustrated([1, (2, 2), 1])
    good = rig.seq_input(sequence)
    [(_, rows)] = good.images
    for changes in [
        {"images": [ImageRows(-1, rows)]},
        {"images": [ImageRows(3, rows)]},
        {"images": [ImageRows(1, rows[:, :5].copy())]},
        {"images": [ImageRows(0, rows), ImageRows(2, rows)]},
        {"rotary_positions": good.rotary_positions[:, :5].copy()},
        {"rotary_positions": good.rotary_positions[:2]},
    ]:
        with pytest.raises(Exception) as caught:
            rig.backend.run([good._replace(**changes)])
        assert not isinstance(caught.value, DeviceLostError)
    rig.check(sequence, tolerance=1e-4)


@pytest.mark.parametrize(
    ("program", "cuts"),
    [
        (HYBRID, [0, 1, 7, 40, 74, 76, 85, 86]),
        (BIDIRECTIONAL, [0, 2, 3, 73, 85, 86]),
        (SHARED_KV, [0, 75, 76, 82, 86]),
    ],
    ids=["hybrid", "bidirectional", "shared KV"],
)
def test_chunks_neighbours_and_threads_change_no_bit_on_a_cpu(cpu, program, cuts):
    parts, adapter = [3, (7, 10), 3, (2, 3), 4], random_adapter(program, 3)
    rig = Rig(cpu, program, num_threads=1)
    [alone] = rig.logits(rig.illustrated(parts, adapter))
    rig = Rig(cpu, program, num_threads=5, block_size=32)
    sequence, other = rig.illustrated(parts, adapter), rig.illustrated([1, (3, 3)])
    for start, stop in pairwise(cuts):
        _, logits = rig.logits(other, sequence[start:stop])
        np.testing.assert_array_equal(logits, alone[start:stop])
