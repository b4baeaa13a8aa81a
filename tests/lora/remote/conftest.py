import pytest

from multigraft.lora.remote import cache, directory, refresh, snapshot
from multigraft.lora.remote.mirror import Mirror
from multigraft.model.files.hub import Hub
from tests.lora.blocking import BlockingRegistry
from tests.lora.remote.s3 import Bucket, s3_server


@pytest.fixture(scope="module")
def s3():
    with s3_server() as parts:
        yield parts


@pytest.fixture(scope="module")
def shared_bucket(s3):
    """Each new bucket would cost the product new clients."""
    return Bucket(*s3)


@pytest.fixture
def bucket(shared_bucket):
    shared_bucket.delete("")
    shared_bucket.gate.requests.clear()
    yield shared_bucket
    shared_bucket.gate.mend()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Uploads of a test come faster than a trainer's, and its stalls need not last as long."""
    monkeypatch.setattr(snapshot, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(snapshot, "WEIGHTS_SECONDS", 0)
    monkeypatch.setattr(cache, "_GRACE_SECONDS", 0.1)


@pytest.fixture
def always_asks(monkeypatch):
    """Every request is like one after a long idle time."""
    monkeypatch.setattr(refresh, "FRESH_SECONDS", 0)
    monkeypatch.setattr(refresh, "STALE_SECONDS", 0)
    monkeypatch.setattr(refresh, "WAIT_SECONDS", 20)  # for a busy machine
    monkeypatch.setattr(refresh, "DOWNLOAD_SECONDS", 20)
    monkeypatch.setattr(directory, "FRESH_SECONDS", 0)
    monkeypatch.setattr(directory, "_OBJECTS_PER_SECOND", 10**9)


@pytest.fixture
def start(llama, bucket, tmp_path):
    """Each call gives a registry that shares only the disk with the others, as after a restart."""

    def start(max_bytes=2**30, prefix=None):
        mirror = Mirror(cache.DiskCache(tmp_path / "cache", max_bytes))
        registry = BlockingRegistry(llama.model, Hub(), mirror=mirror)
        if prefix:
            registry.table.adapter_dir = directory.RemoteDir(f"{bucket.url}/{prefix}", mirror)
        return registry

    return start
