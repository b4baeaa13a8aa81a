"""Prompts that go through the recurrent layers chunk by chunk, against the NumPy interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from multigraft.backends.cuda.steps.state_tables import state_sections
from multigraft.backends.interface import SequenceInput
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import DTYPES, cuda_target
from tests.backends.rig import Rig, assert_close

EXACT, TOLERANCE = cuda_target("float32"), 1e-4
[[_MAMBA], *_] = programs._NEMOTRON.layers
DELTA_NET, MAMBA = (
    build_program(programs._with_layers((block,)))
    for block in (
        replace(programs._DELTA_NET, key_size=20, value_size=13),
        replace(_MAMBA, num_heads=4, head_size=18, dt_limit=(0.0, np.inf)),
    )
)
both = pytest.mark.parametrize("program", [DELTA_NET, MAMBA], ids=["delta-net", "mamba"])


def rig_with(program, given, target=EXACT):
    """Its heads forget slowly, so that each chunk depends on those before it."""
    return Rig(target, program, {"0.mixer.A_log": np.float32([-6, -4, -2, 0])} | given)


@both
def test_state_is_written_at_any_position_and_spoilt_by_no_other_sequence(program):
    table = programs.random_weight(program[0].tokens)
    table[0] = np.nan
    rig = rig_with(program, {program[0].tokens.name: table})
    resumed, fresh, short = rig.sequence(132), rig.sequence(65), rig.sequence(2)
    rig.backend.run([rig.seq_input(resumed[:3])])
    writes = [(at, rig.slot()) for at in (4, 36, 36, 69, 131)]
    batch = [
        rig.scoring(resumed[3:131], 40)._replace(state_writes=writes),
        rig.scoring(short),
        rig.scoring(fresh)._replace(state_writes=[]),
        rig.seq_input(rig.sequence([0] * 64)),
    ]
    *outputs, spoilt = rig.backend.run(batch)
    assert not spoilt.finite
    for output, sequence in zip(outputs, (resumed[91:131], short, fresh), strict=True):
        assert_close(rig.logits_of(output), rig.expected(sequence), TOLERANCE)
    forks = (replace(resumed, slots={at: slot})[at : at + 1] for at, slot in writes)
    rig.check(*forks, tolerance=TOLERANCE)


@both
def test_keys_that_repeat_and_decays_that_underflow(program):
    """One head never forgets, and one forgets at once. In the last, the log of a decay is -inf."""
    given = {"0.mixer.A_log": np.float32([-30, 0, 12, 88]), "0.mixer.dt_bias": np.float32([3] * 4)}
    rig = rig_with(program, given)
    sequence = rig.sequence([5] * 250 + [6, 5] * 5)
    [output] = rig.backend.run([rig.scoring(sequence, 40)])
    assert_close(rig.logits_of(output), rig.expected(sequence[220:]), TOLERANCE)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision(dtype):
    rig = rig_with(DELTA_NET, {}, cuda_target(dtype))
    sequence = rig.sequence(257)
    [output] = rig.backend.run([rig.scoring(sequence, 3)])
    tolerance = 0.01 if dtype == "float16" else 0.08
    assert_close(rig.logits_of(output), rig.expected(sequence[254:]), tolerance)


def test_a_graphs_tables_keep_their_lengths_and_take_every_row_once():
    def tables(*inputs):
        ends = np.cumsum([length for length, _ in inputs])
        rows = [range(end - length, end) for (length, _), end in zip(inputs, ends, strict=True)]
        batch = [
            SequenceInput([0] * length, 0, [], state_writes=[(at, 0) for at in writes])
            for length, writes in inputs
        ]
        found = state_sections(batch, rows, 512, 8)
        chunked = [row for row in found["state.chunk_rows"] if row >= 0]
        walked = [
            row
            for start, first, last in found["state.sequences"].reshape(-1, 3)
            if first < last
            for row in range(start, found["state.segments"][2 * last - 2])
        ]
        assert sorted(chunked + walked) == list(range(ends[-1]))
        return len(chunked), {name: len(table) for name, table in found.items()}

    _, lengths = tables((1, [1]))
    assert tables((512, [496, 512])) == (512, lengths)
    assert tables((1, [1]), (64, [64]), (63, [63]), (300, [])) == (364, lengths)
    # The chunks of this many writes do not fit, so that prompt goes token by token.
    assert tables((300, range(1, 40)), (200, [200])) == (200, lengths)
