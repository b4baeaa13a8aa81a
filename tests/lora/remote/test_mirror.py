"""Adapters that are named by a URL."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.api.lora_request import LoRARequest, ServedName
from multigraft.core.adapter import StaleAdapterError, UnknownAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.registry import AdapterRegistry
from multigraft.lora.remote import refresh, snapshot, store
from multigraft.lora.remote.store import StoreError
from multigraft.utils.deferred import run
from tests.lora.conftest import Saved
from tests.lora.gguf_lora import save_gguf
from tests.pooling.files import add_mean_and_dense
from tests.server.rig import until

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def newer(llama, save):
    return save(llama.graft(seed=1, lora_alpha=12))


def read(registry, source):
    [(ref, _)] = registry.resolve(source)
    return ref.read()


def size_of(saved):
    return saved.config.stat().st_size + saved.weights.stat().st_size


def copies(tmp_path):
    return list((tmp_path / "cache/copies").iterdir())


def test_only_needed_files_are_fetched_once(start, bucket, saved, tmp_path):
    for name in ("optimizer.pt", "adapter_model.bin", "checkpoint-1/tokenizer.json"):
        bucket.put(f"run/{name}", b"large")
    bucket.put("run/generation_config.json", b"{}")
    url, registry = bucket.upload(saved.path, "run"), start()
    with ThreadPoolExecutor() as pool:
        for adapter in pool.map(lambda _: read(registry, url), range(4)):
            saved.assert_equals(adapter)
    saved.assert_equals(read(start(), url.replace("s3:", "s3a:") + "/"))
    assert bucket.gate.fetched() == [CONFIG, WEIGHTS, "generation_config.json"]
    assert {path.stat().st_mode & 0o77 for path in (tmp_path / "cache").iterdir()} == {0}
    saved.assert_equals(read(registry, saved.path.as_uri()))


def test_the_modules_of_sentence_transformers_are_fetched(start, bucket, saved):
    weight = add_mean_and_dense(saved.path, 16)
    bucket.put("run/checkpoint-1/1_Pooling/config.json", b"of another adapter")
    [dense] = read(start(), bucket.upload(saved.path, "run")).head
    assert (dense.weight == weight).all()
    assert not any("checkpoint" in name for name in bucket.gate.fetched())


def test_a_gguf_file_and_its_folder(start, bucket, llama, tmp_path):
    live, registry = llama.graft(), start()
    saved = Saved(live, save_gguf(live, llama.folder, tmp_path / "gguf/a.gguf"))
    url = bucket.upload(saved.path.parent, "gguf")
    for source in (url, f"{url}/a.gguf"):
        saved.assert_equals(read(registry, source))
    bucket.put("gguf/b.gguf", b"a model, perhaps")
    with pytest.raises(AdapterError, match="several GGUF files"):
        registry.load("a", url)
    assert bucket.gate.fetched() == ["a.gguf"]


def test_errors_name_the_url(start, bucket, saved, tmp_path):
    registry = start()
    with pytest.raises(AdapterError, match=f"{bucket.url}/a has no adapter_config.json and no"):
        registry.resolve(f"{bucket.url}/a")
    bucket.put(f"a/{CONFIG}", saved.config.read_bytes())
    with pytest.raises(AdapterError, match=f"^{bucket.url}/a has no {WEIGHTS}"):
        registry.resolve(f"{bucket.url}/a")
    saved.edit_tensors(lambda tensors: next(iter(tensors.values())).fill_(float("nan")))
    with pytest.raises(AdapterError, match=f"^{bucket.url}/b/{WEIGHTS}"):
        read(registry, bucket.upload(saved.path, "b"))
    with pytest.raises(StoreError, match="its bucket was not found"):
        registry.resolve(f"{bucket.url}-absent/a")
    bucket.gate.fail(status="403 Forbidden")
    with pytest.raises(StoreError, match=f"{bucket.url}/c refused access"):
        registry.resolve(f"{bucket.url}/c")


def test_a_name_follows_the_store(start, bucket, saved, newer, always_asks):
    registry = start()
    registry.load("a", bucket.upload(saved.path, "a"))
    bucket.upload(newer.path, "a")
    newer.assert_equals(read(registry, ServedName("a")))
    bucket.delete("a/")
    with pytest.raises(UnknownAdapterError, match=f"{bucket.url}/a: .* is gone"):
        registry.resolve(ServedName("a"))
    assert not run(registry.listing())
    bucket.upload(saved.path, "a")
    saved.assert_equals(read(registry, ServedName("a")))


def test_a_request_soon_after_another_does_not_wait(start, bucket, saved, newer, monkeypatch):
    monkeypatch.setattr(refresh, "FRESH_SECONDS", 0)
    registry = start()
    first = read(registry, url := bucket.upload(saved.path, "a")).digest
    bucket.upload(newer.path, "a")
    bucket.gate.stall()
    assert read(registry, url).digest == first
    bucket.gate.mend()
    until(lambda: read(registry, url).digest != first)


def test_a_new_process_waits_for_the_new_version(start, bucket, saved, newer, monkeypatch):
    monkeypatch.setattr(refresh, "WAIT_SECONDS", 0)
    read(start(), url := bucket.upload(saved.path, "a"))
    bucket.upload(newer.path, "a")
    newer.assert_equals(read(start(), url))


def test_a_copy_is_of_one_version(start, bucket, saved, newer):
    def overtake(request):
        if request.endswith(CONFIG):
            bucket.gate.before = None
            bucket.upload(newer.path, "a")

    newer.config.write_text(newer.config.read_text().replace('alpha": 12', 'alpha":12'))
    assert size_of(newer) == size_of(saved)
    url, bucket.gate.before = bucket.upload(saved.path, "a"), overtake
    newer.assert_equals(read(start(), url))


@pytest.mark.parametrize("order", [(CONFIG, WEIGHTS), (WEIGHTS, CONFIG)])
def test_half_an_upload_is_not_served(start, bucket, saved, newer, always_asks, monkeypatch, order):
    registry = start()
    read(registry, url := bucket.upload(saved.path, "a"))
    for name in ("SETTLE_SECONDS", "WEIGHTS_SECONDS"):
        monkeypatch.setattr(snapshot, name, 100)
    for name, wanted in zip(order, (saved, newer), strict=True):
        bucket.put(f"a/{name}", (newer.path / name).read_bytes())
        wanted.assert_equals(read(registry, url))


@pytest.mark.parametrize("fault", ["stall", "fail"])
def test_only_a_cached_adapter_serves_in_an_outage(start, bucket, saved, monkeypatch, fault):
    read(start(), url := bucket.upload(saved.path, "a"))
    other, registry = bucket.upload(saved.path, "b"), start()
    monkeypatch.setattr(store, "CALL_SECONDS", 0.1)
    getattr(bucket.gate, fault)()
    run(AdapterRegistry.load(registry, "a", url, fresh=False))
    saved.assert_equals(read(registry, ServedName("a")))
    for refused in (
        lambda: registry.resolve(other),
        lambda: registry.load("again", url),
        lambda: registry.resolve(LoRARequest("a", 1, url, load_inplace=True)),
    ):
        with pytest.raises(StoreError):
            refused()
    saved.assert_equals(read(registry, url))


def test_a_stall_after_an_idle_time_ends_the_wait(start, bucket, saved, always_asks, monkeypatch):
    registry = start()
    read(registry, url := bucket.upload(saved.path, "a"))
    monkeypatch.setattr(refresh, "WAIT_SECONDS", 0.1)
    monkeypatch.setattr(store, "CALL_SECONDS", 100)
    bucket.gate.stall()
    bucket.delete("a/")  # A request that waited for the store would learn of this.
    for _ in range(3):
        saved.assert_equals(read(registry, url))


def test_a_replica_takes_no_older_copy_than_the_pinned(start, bucket, saved, newer, tmp_path):
    replica, url = start(), bucket.upload(saved.path, "a")
    first = run(replica.pin(url, False))
    (tmp_path / "cache").rename(tmp_path / "aside")
    bucket.upload(newer.path, "a")
    second = run(start().pin(url, True))
    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    (tmp_path / "aside").rename(tmp_path / "cache")
    bucket.gate.fail()
    replica.bind("a", first)
    saved.assert_equals(read(replica, ServedName("a")))
    replica.bind("a", second)
    with pytest.raises(OverloadedError):
        replica.resolve(ServedName("a"))
    bucket.gate.mend()
    replica.bind("a", second)
    newer.assert_equals(read(replica, ServedName("a")))


def test_the_least_recently_used_is_evicted(start, bucket, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(refresh, "FRESH_SECONDS", 100)  # A refresh would fetch an evicted copy.
    registry = start(2 * size_of(saved))
    a, b, c = (bucket.upload(saved.path, name) for name in "abc")
    registry.load("b", b)
    [(waiting, _)] = registry.resolve(ServedName("b"))
    read(registry, a)
    for url in (b, a, c):
        time.sleep(0.1)  # Files' times are coarse.
        read(registry, url)
    assert len(copies(tmp_path)) == 2
    bucket.gate.requests.clear()
    read(registry, a)
    assert not bucket.gate.fetched()
    assert list(run(registry.listing())) == ["b"]
    with pytest.raises(StaleAdapterError):  # for which the engine resolves the name again
        waiting.read()
    saved.assert_equals(read(registry, ServedName("b")))


def test_an_eviction_before_the_check_fails_no_request(start, bucket, saved, monkeypatch):
    registry, other = start(size_of(saved)), start(size_of(saved))
    registry.load("a", bucket.upload(saved.path, "a"))
    check, evicting = registry.table.check, [bucket.upload(saved.path, "b")]

    def evict_first(name):
        while evicting:
            other.resolve(evicting.pop())
        return check(name)

    monkeypatch.setattr(registry.table, "check", evict_first)
    saved.assert_equals(read(registry, ServedName("a")))
    assert bucket.gate.fetched().count(WEIGHTS) == 3


def test_an_adapter_over_the_limit(start, bucket, saved, newer, always_asks):
    registry = start(size_of(saved))
    read(registry, url := bucket.upload(saved.path, "a"))
    bucket.upload(newer.path, "a")
    with pytest.raises(AdapterError, match=f"{url} has .* raise adapter_cache_bytes"):
        registry.resolve(url)
    assert bucket.gate.fetched() == [CONFIG, WEIGHTS]


def test_a_killed_download_leaves_nothing(start, bucket, saved, tmp_path):
    url, partial = bucket.upload(saved.path, "a"), tmp_path / "cache/partial"
    bucket.gate.stall(f"a/{CONFIG}")
    script = (
        "import pathlib, sys\n"
        "from multigraft.lora.remote.mirror import DiskCache, Mirror\n"
        "from multigraft.utils.deferred import run\n"
        "run(Mirror(DiskCache(pathlib.Path(sys.argv[1]), 2**30)).fetch(sys.argv[2]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "cache", url]) as child:
        try:
            until(lambda: CONFIG in bucket.gate.fetched())
            read(start(), bucket.upload(saved.path, "b"))
            assert [path.name for path in partial.glob("*/*")] == [WEIGHTS]
        finally:
            child.kill()
    bucket.gate.mend()
    saved.assert_equals(read(start(), url))
    assert not list(partial.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_fetches(start, bucket, saved):
    registry, other = start(), bucket.upload(saved.path, "b")
    read(registry, bucket.upload(saved.path, "a"))
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if read(registry, other).modules else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
