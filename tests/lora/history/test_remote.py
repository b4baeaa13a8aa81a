"""Versions in an object store."""

# ruff: noqa: F811 (pytest finds the imported fixtures by name)

import itertools
import json
import time

import pytest

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.remote import cache, lease, snapshot
from tests.lora.history.test_history import *  # noqa: F403 (to run them on this storage too)
from tests.lora.remote.conftest import bucket, s3, shared_bucket  # noqa: F401


@pytest.fixture
def rollouts(shared_rollouts, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "SETTLE_SECONDS", 0)
    shared_rollouts.open(f"{bucket.url}/adapters", tmp_path / "cache")
    return shared_rollouts


def test_format_1_opens(rollouts, bucket):
    for number, previous in ((1, None), (2, 1)):
        stem = f".versions/sql/00000{number}-{rollouts.digest(number)}"
        bucket.upload(rollouts.folder(number), f"adapters/{stem}")
        record = {"format": 1, "pushed_at": "2026-12-31T05:00:00Z", "previous": previous}
        bucket.put(f"adapters/{stem}.json", json.dumps(record))
    bucket.put("adapters/sql/multigraft_version.json", json.dumps({"format": 1, "target": stem}))
    assert (rollouts.serves(), rollouts.pinned(1), rollouts.versions()) == (2, 1, [[2], 1])
    rollouts.roll_back()
    assert rollouts.serves() == 1


def test_another_machine_gets_every_version(rollouts, bucket, tmp_path):
    for seed in (0, 1):
        rollouts.push(seed)
    assert bucket.keys("adapters/.versions/.uploads") == []
    rollouts.open(f"{bucket.url}/adapters", tmp_path / "other")
    assert (rollouts.pinned(0), rollouts.serves()) == (0, 1)
    assert rollouts.listing()["sql"].digest == rollouts.digest(1)
    bucket.gate.fail()
    assert (rollouts.pinned(0), rollouts.pinned(1)) == (0, 1)
    with pytest.raises(OverloadedError):  # An outage does not show that a version is missing.
        rollouts.pinned(2)


def test_pushes_and_uploads_take_turns_at_a_name(rollouts, bucket):
    bucket.upload(rollouts.folder(7), "adapters/sql")
    rollouts.push(0)
    assert (rollouts.serves(), rollouts.versions()) == (0, [[0], 7])
    assert "adapters/sql/adapter_model.safetensors" in bucket.keys("adapters/")
    time.sleep(1.05)  # The store's times are whole seconds.
    bucket.upload(rollouts.folder(6), "adapters/sql")
    assert (rollouts.versions(), rollouts.serves()) == ([[6], 0, 7], 6)
    rollouts.roll_back()
    assert (rollouts.serves(), rollouts.versions()) == (0, [6, [0], 7])


def test_a_push_that_loses_the_store_at_any_write(rollouts, bucket, monkeypatch):
    """From the nth write on nothing gets through, as if the server had been killed."""

    def count(request):
        if not request.startswith(("GET", "HEAD")) and next(writes) >= limit:
            bucket.gate.fail(status="403 Forbidden")

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.6)
    outcomes = []
    for limit in itertools.count(3):  # The first three writes are the upload's.
        rollouts.push(0, name := f"sql{limit}")
        writes, bucket.gate.before = itertools.count(), count
        try:
            rollouts.push(1, name)
        except OverloadedError:
            bucket.gate.mend()
            assert (rollouts.versions(name), rollouts.serves(name)) == ([[0]], 0)
            with pytest.raises(UnknownAdapterError):
                rollouts.pinned(1, name)
        else:
            bucket.gate.mend()
            assert (rollouts.versions(name), rollouts.serves(name)) == ([[1], 0], 1)
        outcomes.append(serving := rollouts.serves(name))
        rollouts.push(2, name)
        assert rollouts.versions(name) == [[2], *([1] * serving), 0]
        assert len(bucket.keys(f"adapters/.versions/{name}/")) == 3 * (2 + serving)
        if serving:
            break
    assert len(outcomes) > 4


def test_a_push_that_the_disk_cache_cannot_hold_changes_nothing(
    rollouts, tiny_model, make_adapter, monkeypatch
):
    rollouts.push(0)
    size = sum(path.stat().st_size for path in rollouts.folder(0).iterdir())
    monkeypatch.setattr(rollouts.dir._mirror.disk, "_max_bytes", size + 100)
    with pytest.raises(AdapterError, match="--adapter-cache-bytes"):
        rollouts.push(make_adapter(tiny_model, rank=64))
    assert (rollouts.versions(), rollouts.serves()) == ([[0]], 0)


def test_a_pinned_version_counts_as_used(rollouts, bucket, monkeypatch):
    monkeypatch.setattr(cache, "_GRACE_SECONDS", 0.01)
    size = sum(path.stat().st_size for path in rollouts.folder(0).iterdir())
    monkeypatch.setattr(rollouts.dir._mirror.disk, "_max_bytes", int(3.5 * size))
    for seed in range(3):
        rollouts.push(seed)
    rollouts.pinned(0)
    rollouts.push(3)
    bucket.gate.fail()
    assert rollouts.pinned(0) == 0


def test_a_push_does_not_hide_a_folder_of_gguf_files(rollouts, bucket):
    bucket.put("adapters/team/small/a.gguf", b"")
    bucket.put("adapters/team/small/b.gguf", b"")
    with pytest.raises(AdapterError, match="holds other adapters"):
        rollouts.push(0, "team")
