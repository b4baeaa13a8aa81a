"""Pushes, pins and rollbacks, on every kind of storage."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import AdapterError


def test_a_push_serves_at_once_and_older_versions_by_digest(rollouts):
    assert rollouts.push(0) == (rollouts.digest(0), None, [])
    assert rollouts.serves() == 0
    assert rollouts.push(1) == (rollouts.digest(1), rollouts.digest(0), [])
    assert (rollouts.serves(), rollouts.pinned(0), rollouts.pinned(1)) == (1, 0, 1)
    assert rollouts.serves(f"sql@{rollouts.digest(0)[:8].upper()}") == 0
    with pytest.raises(UnknownAdapterError, match="no version of 'sql'"):
        rollouts.pinned(2)
    rollouts.push(1)
    assert rollouts.versions() == [[1], 0]
    assert list(rollouts.listing()) == ["sql"]


def test_a_rollback_returns_to_what_served_before_the_push(rollouts):
    for seed in range(3):
        rollouts.push(seed)
    assert rollouts.roll_back() == (rollouts.digest(1), rollouts.digest(2), [])
    rollouts.push(3)
    rollouts.roll_back()
    assert (rollouts.serves(), rollouts.versions()) == (1, [3, 2, [1], 0])
    rollouts.roll_back()
    with pytest.raises(UnknownAdapterError, match="from before"):
        rollouts.roll_back()
    assert rollouts.serves() == 0
    rollouts.roll_back(3)
    assert rollouts.serves() == 3


def test_the_last_few_are_kept_with_the_one_to_roll_back_to(rollouts):
    for seed in range(4):
        rollouts.push(seed, keep=3)
    assert rollouts.versions() == [[3], 2, 1]
    with pytest.raises(UnknownAdapterError):
        rollouts.pinned(0)
    rollouts.roll_back(1)
    rollouts.push(4, keep=3)
    assert rollouts.versions() == [[4], 3, 1]


def test_pushes_at_once_are_all_kept(rollouts):
    with ThreadPoolExecutor(4) as pool:
        changes = list(pool.map(rollouts.push, range(4)))
    assert len({change.previous for change in changes}) == 4
    [current], *older = rollouts.versions()
    assert (rollouts.serves(), sorted([current, *older])) == (current, [0, 1, 2, 3])


def test_a_refused_push_changes_nothing(rollouts, tiny_model, make_adapter):
    rollouts.push(0)
    with pytest.raises(AdapterError, match="answers as the base does"):
        rollouts.push(make_adapter(tiny_model, size=0))
    with pytest.raises(AdapterError, match="NaN"):
        rollouts.push(make_adapter(tiny_model, size=float("nan")))
    assert (rollouts.serves(), rollouts.versions()) == (0, [[0]])


def test_names_may_nest_but_not_in_each_other(rollouts):
    for seed in (0, 1):
        rollouts.push(seed, "acme/sql")
    rollouts.roll_back(name="acme/sql")
    with pytest.raises(AdapterError, match="holds other adapters"):
        rollouts.push(2, "acme")
    with pytest.raises(AdapterError, match="would lie inside"):
        rollouts.push(2, "acme/sql/v2")
    assert (rollouts.serves("acme/sql"), list(rollouts.listing())) == (0, ["acme/sql"])
