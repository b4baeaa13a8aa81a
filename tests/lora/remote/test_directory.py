"""An --adapter-dir in an object store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.api.lora_request import ServedName
from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import OverloadedError
from multigraft.lora.remote import directory, store
from multigraft.lora.remote.pointer import POINTER_FILE
from multigraft.utils.deferred import run
from tests.lora.remote.test_mirror import WEIGHTS, read
from tests.server.rig import until


def test_names_are_listed_with_one_request(start, bucket, saved):
    for name in ("a", "run/checkpoint-5", "b*[1] é", ".hidden"):
        bucket.upload(saved.path, f"root/{name}")
    registry = start(prefix="root")
    assert list(run(registry.listing())) == ["a", "b*[1] é", "run/checkpoint-5"]
    assert len(bucket.gate.requests) == 1
    saved.assert_equals(read(registry, ServedName("b*[1] é")))
    bucket.upload(saved.path, "root/late")
    saved.assert_equals(read(registry, ServedName("late")))
    assert "late" in run(registry.listing())


def test_a_name_stays_under_the_prefix(start, bucket, saved):
    outside = bucket.upload(saved.path, "outside")
    for key in ("root/a", "root/.hidden", "root2"):
        bucket.upload(saved.path, key)
    registry = start(prefix="root")
    names = "../outside", outside, "*", "[a]", "?", "a?versionId=1", "a/", "/a", ".hidden", "a/."
    for name in (*names, "\ud800", "a\n", "/".join(["x" * 255] * 4), saved.path.as_uri()):
        with pytest.raises(UnknownAdapterError):
            registry.resolve(ServedName(name))
    assert not bucket.gate.fetched()
    assert all("root" in request for request in bucket.gate.requests)


def test_a_pointer_stands_for_a_link(start, bucket, saved):
    bucket.upload(saved.path, "root/.versions/x/a/1")
    pointer = {"format": 1, "target": "../.versions/x/a/1"}
    bucket.put(f"root/x/a/{POINTER_FILE}", json.dumps(pointer).encode())
    saved.assert_equals(read(start(prefix="root"), ServedName("x/a")))


def test_a_flood_of_unknown_names_is_cheap(start, bucket, saved, monkeypatch):
    monkeypatch.setattr(directory, "_LOOKUPS_PER_SECOND", 0.001)
    bucket.upload(saved.path, "root/a")
    registry = start(prefix="root")
    for number in range(200):
        with pytest.raises(UnknownAdapterError):
            registry.resolve(ServedName(f"unknown-{number}"))
    assert len(bucket.gate.requests) < 20
    saved.assert_equals(read(registry, ServedName("a")))


def test_a_restart_in_an_outage(start, bucket, saved, always_asks):
    for name in "ab":
        bucket.upload(saved.path, f"root/{name}")
    run((before := start(prefix="root")).listing())
    read(before, ServedName("a"))
    bucket.gate.fail()
    registry = start(prefix="root")
    saved.assert_equals(read(registry, ServedName("a")))
    assert list(run(registry.listing())) == ["a", "b"]
    assert list(registry.table.adapter_dir.examples()) == [f"{bucket.url}/root/a"]
    for name in ("b", "unknown"):
        with pytest.raises(store.StoreError):
            registry.resolve(ServedName(name))
    bucket.gate.mend()
    saved.assert_equals(read(registry, ServedName("b")))
    bucket.delete("root/a/")
    with pytest.raises(UnknownAdapterError):
        until(lambda: not registry.resolve(ServedName("a")))
    assert list(run(registry.listing())) == ["b"]


def test_stalled_downloads_delay_no_other(start, bucket, llama, save, always_asks, monkeypatch):
    saved, newer = save(llama.graft()), save(llama.graft(seed=1))
    names = [f"cold{number}" for number in range(12)]  # more than a client has connections
    for name in (*names, "cached", "deleted"):
        bucket.upload(saved.path, f"root/{name}")
    registry = start(prefix="root")
    run(registry.listing())
    for name in ("cached", "deleted"):
        read(registry, ServedName(name))
    bucket.gate.stall(WEIGHTS)
    monkeypatch.setattr(directory, "REQUEST_SECONDS", 0.3)
    with ThreadPoolExecutor(len(names)) as pool:
        waiting = [pool.submit(registry.resolve, ServedName(name)) for name in names]
    assert all(isinstance(each.exception(), OverloadedError) for each in waiting)
    monkeypatch.setattr(directory, "REQUEST_SECONDS", 30)
    saved.assert_equals(read(registry, ServedName("cached")))
    newer.assert_equals(read(registry, newer.path))
    assert not run(registry.shadows_base("base"))
    bucket.delete("root/deleted/")
    with pytest.raises(UnknownAdapterError):
        until(lambda: not registry.resolve(ServedName("deleted")))
    bucket.gate.mend()
    for name in names:
        saved.assert_equals(read(registry, ServedName(name)))
