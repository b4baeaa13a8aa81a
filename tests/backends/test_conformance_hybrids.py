"""The `Backend` protocol: a block table for each window, state slots, and the ops that use them."""

from dataclasses import replace

import numpy as np
import pytest

from multigraft.backends.interface import NO_SLOT, DeviceLostError, SampleSpec, Sampling
from tests.backends.programs import (
    GEMMA4,
    HYBRIDS,
    LFM,
    NEMOTRON,
    VOCAB_SIZE,
    random_adapter,
    random_weight,
)
from tests.backends.rig import Rig, assert_close

TOLERANCE = 1e-4
GREEDY = SampleSpec(Sampling(), VOCAB_SIZE)

all_programs = pytest.mark.parametrize("name", HYBRIDS)
with_state = pytest.mark.parametrize("name", ["qwen-next", "nemotron", "lfm"])


@all_programs
def test_prompts_chunks_and_decodes_share_steps(exact_target, name):
    rig, adapter = Rig(exact_target, HYBRIDS[name]), random_adapter(HYBRIDS[name], 3)
    a, b, c = rig.sequence(45, adapter), rig.sequence(20), rig.sequence(4, (adapter, -0.5))
    rig.check(a[:2], b[:18], c[:1], tolerance=TOLERANCE)
    rig.check(c[1:2], a[2:44], b[18:19], tolerance=TOLERANCE)
    rig.check(a[44:], b[19:], c[2:], tolerance=TOLERANCE)


def test_state_in_half_precision(target):
    """This program has no experts, whose choice a rounding could change."""
    rig = Rig(target, LFM)
    sequence = rig.sequence(30, random_adapter(LFM, 3))
    tolerance = TOLERANCE if target.dtype == "float32" else 0.15
    rig.check(sequence[:29], tolerance=tolerance)
    rig.check(sequence[29:], tolerance=tolerance)


def test_only_the_last_rows_attend_over_another_layers_cache(exact_target):
    rig = Rig(exact_target, GEMMA4)
    sequences = rig.sequence(35, random_adapter(GEMMA4, 2)), rig.sequence(9), rig.sequence(27)
    batch = [
        rig.scoring(sequences[0], 5),
        rig.seq_input(sequences[1][:8]),
        rig.scoring(sequences[2], 1),
    ]
    five, _, one = rig.backend.run(batch)
    assert_close(rig.logits_of(five), rig.expected(sequences[0])[-5:], TOLERANCE)
    assert_close(rig.logits_of(one), rig.expected(sequences[2])[-1:], TOLERANCE)
    rig.check(sequences[1][8:], tolerance=TOLERANCE)


def test_a_windows_table_may_drop_blocks_that_the_whole_contexts_keeps(exact_target):
    rig = Rig(exact_target, GEMMA4)
    spoiler = random_adapter(GEMMA4, {"0.k": 1, "0.v": 1})
    for change in spoiler.values():
        change.b[:] = np.nan
    dirty, sequence = rig.sequence(16, spoiler), rig.sequence(55)
    outputs = rig.backend.run([rig.seq_input(dirty), rig.seq_input(sequence[:52])])
    assert [output.finite for output in outputs] == [False, True]
    whole, windowed = sequence.blocks
    freed = replace(sequence, blocks=[whole, dirty.blocks[1] * 2 + windowed[2:]])
    rig.check(freed[52:], tolerance=TOLERANCE)


@with_state
def test_snapshots_from_inside_a_chunk_are_shared_and_never_changed(exact_target, name):
    rig = Rig(exact_target, HYBRIDS[name])
    first, snapshots = rig.sequence(35), {position: rig.slot() for position in (2, 16, 32)}
    rig.backend.run([rig.seq_input(first, state_writes=[*snapshots.items()])])

    def fork(position):
        own, shared = rig.sequence([*first.tokens[:position], 5, 6, 7]), position // 16
        tables = zip(first.blocks, own.blocks, strict=True)
        blocks = [old[:shared] + new[shared:] for old, new in tables]
        return replace(own, blocks=blocks, start=position, slots={position: snapshots[position]})

    forks = fork(16), fork(32), fork(16)
    for _ in range(2):
        rig.check(*forks, tolerance=TOLERANCE)
    rig.check(replace(first[2:4], slots={2: snapshots[2]}), tolerance=TOLERANCE)


@with_state
def test_state_that_is_not_finite_fails_alone_and_does_not_leak(exact_target, name):
    program = HYBRIDS[name]
    table = random_weight(program[0].tokens)
    table[0] = np.nan
    rig = Rig(exact_target, program, {program[0].tokens.name: table})
    bystander, clean, slots = rig.sequence(4), rig.sequence(6), (rig.slot(), rig.slot())
    dirty = rig.seq_input(rig.sequence([0] * 9), state_writes=[(8, slots[0]), (9, slots[1])])
    failed, spared = rig.backend.run([dirty, rig.scoring(bystander)])
    assert not failed.finite
    assert_close(rig.logits_of(spared), rig.expected(bystander), TOLERANCE)
    for start, stop, state, write in [(0, 1, *slots), (1, 6, *slots[::-1])]:
        part = replace(clean[start:stop], slots={start: rig.slot()})
        seq_input = rig.scoring(part)._replace(state=state, state_writes=[(stop, write)])
        [output] = rig.backend.run([seq_input])
        assert_close(rig.logits_of(output), rig.expected(part), TOLERANCE)


def test_sigmoid_router_that_gives_nan_fails_alone(exact_target):
    rig, bad = Rig(exact_target, NEMOTRON), random_adapter(NEMOTRON, {"router": 2})
    bad["2.router"].b[7] = np.nan
    sequences = rig.sequence(3, bad), rig.sequence(3)
    outputs = rig.backend.run([rig.seq_input(each, sample_specs=[GREEDY]) for each in sequences])
    assert [output.finite for output in outputs] == [False, True]


def test_bad_slots_and_tables_raise_and_leave_the_back_end_usable(exact_target):
    rig = Rig(exact_target, LFM)
    sequence, past = rig.sequence(6), rig.backend.cache_size.num_slots
    rig.backend.run([rig.seq_input(sequence[:3])])
    good = rig.seq_input(sequence[3:])
    [(_, slot)] = good.state_writes
    for changes in [
        {"blocks": []},
        {"state": NO_SLOT},
        {"state": past},
        *({"state_writes": [(6, each)]} for each in (-1, past, good.state)),
        *({"state_writes": [(position, slot)]} for position in (3, 7)),
    ]:
        with pytest.raises(Exception) as caught:
            rig.backend.run([good._replace(**changes)])
        assert not isinstance(caught.value, DeviceLostError)
    rig.check(sequence[3:], tolerance=TOLERANCE)
