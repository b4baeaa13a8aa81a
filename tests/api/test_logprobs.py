"""Packed logprobs behave as the lists of dicts that they stand for."""

import copy
import dataclasses
import operator
import pickle
import tracemalloc

import pytest

from multigraft.api.logprobs import Logprob, LogprobList, PackedLogprobs
from multigraft.api.outputs import CompletionOutput


def positions(width, count=3):
    """The packed list, and the plain one. Only the first position's token is among the best."""
    top, values = [*range(1000, 1000 + width)], [-rank / 4 for rank in range(width)]
    best = {token: Logprob(-i / 4, i + 1, str(token)) for i, token in enumerate(top)}
    own = [(1000, 0.0, 1), *((token, -99.5, 700) for token in range(1, count))]
    lazy = LogprobList(
        PackedLogprobs(token, (value, rank, top, values), lambda token: b"%d" % token)
        for token, value, rank in own
    )
    return lazy, [{token: Logprob(value, rank, str(token))} | best for token, value, rank in own]


READS = {
    "iteration": list,
    "indices": lambda each: [each[0], each[-1], each[-1]],
    "a slice": lambda each: [*each[1:]],
    "reversed": lambda each: [*reversed(each)],
    "a sum": lambda each: [*(each + each)],
    "a copy": lambda each: [*each.copy()],
    "pop": lambda each: [each.pop(), each.pop(0)],
    "pickle": lambda each: pickle.loads(pickle.dumps(each)),
    "deepcopy": copy.deepcopy,
    "joined": lambda each: [
        *CompletionOutput.joined([CompletionOutput(0, logprobs=each)]).logprobs
    ],
}


@pytest.mark.parametrize("width", [0, 5, 256])
def test_every_way_to_read_gives_the_same_dicts_in_the_same_order(width):
    for name, read in READS.items():
        found, expected = map(read, positions(width))
        assert all(isinstance(each, dict) for each in found), name
        assert [[*each.items()] for each in found] == [[*each.items()] for each in expected], name
    lazy, plain = positions(width)
    assert isinstance(lazy, list) and repr(lazy) == repr(plain)
    assert lazy == plain and plain == lazy and lazy == positions(width)[0] and lazy != plain[::-1]
    found, expected = (dataclasses.asdict(CompletionOutput(0, logprobs=e)) for e in (lazy, plain))
    assert found == expected


CHANGES = {
    "set": lambda each: operator.setitem(each, 7, Logprob(-1.0)),
    "del": lambda each: operator.delitem(each, 1001),
    "update": lambda each: each.update({7: Logprob(-1.0)}),
    "|=": lambda each: operator.ior(each, {7: Logprob(-1.0)}),
    "setdefault": lambda each: each.setdefault(7, Logprob(-1.0)),
    "pop": lambda each: each.pop(1001),
    "popitem": lambda each: each.popitem(),
    "clear": lambda each: each.clear(),
}


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_position_stays_however_it_was_reached(width, change):
    for reach in (iter, reversed, copy.copy, lambda each: each[1:], lambda each: each.copy()):
        lazy, plain = positions(width)
        for each in (lazy, plain):
            for position in reach(each):
                CHANGES[change](position)
        assert lazy == plain and [*lazy] == plain
        assert {*map(type, pickle.loads(pickle.dumps(lazy)))} == {dict}


@pytest.mark.parametrize("width", [5, 40])
def test_two_readers_of_a_position_share_it(width):
    lazy, _ = positions(width)
    first, _, second, third = lazy[0], lazy[1], lazy[0], lazy[0]
    assert first is second is third is lazy[:1][0]


def test_wide_positions_stay_packed_after_they_are_read():
    tracemalloc.start()
    try:
        lazy = positions(256, 100)[0]
        assert sum(map(len, lazy)) == sum(len(lazy[index]) for index in range(100))
        assert tracemalloc.get_traced_memory()[0] < 100 * 256 * 16
    finally:
        tracemalloc.stop()
