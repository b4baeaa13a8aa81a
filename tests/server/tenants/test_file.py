"""The `--tenants` file as it changes, and the flag."""

import asyncio
import os
import threading
from types import SimpleNamespace

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.server.flags import read_settings
from multigraft.server.http.auth import listening_on
from multigraft.server.tenants import file
from multigraft.server.tenants.file import TenantsFile


def version(name):
    return f"tenants:\n  {name}:\n    keys: whole-key\n"


async def name_in(tenants):
    [client] = (await tenants.current()).clients.values()
    return client.tenant.name


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(file, "PATIENCE_SECONDS", 60)
    (path := tmp_path / "tenants.yaml").write_text(version("a"))
    return path


def test_a_swapped_link_is_followed(path, tmp_path, monkeypatch):
    """Kubernetes mounts a link into a link to a folder, and swaps the second."""
    monkeypatch.setattr(file, "_TICK_SECONDS", 0)
    for name in "bc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(version(name))
    (tmp_path / "..data").symlink_to("b")
    (tmp_path / "link").symlink_to("..data/file")
    tenants = TenantsFile(read_settings(tenants=str(tmp_path / "link")).tenants_file)
    reads, real = [], file._read
    monkeypatch.setattr(file, "_read", lambda path: reads.append(path) or real(path))
    assert [asyncio.run(name_in(tenants)) for _ in range(9)] == ["b"] * 9
    assert len(reads) == 2
    (tmp_path / "new").symlink_to("c")
    (tmp_path / "new").replace(tmp_path / "..data")
    assert asyncio.run(name_in(tenants)) == "c"


def test_a_rewrite_within_a_tick_of_the_disks_clock_is_seen(path, monkeypatch):
    monkeypatch.setattr(file, "_status", lambda _: (1,))
    monkeypatch.setattr(file, "_TICK_SECONDS", 60)
    tenants = TenantsFile(path)
    for name in "aabc":
        path.write_text(version(name))
        assert asyncio.run(name_in(tenants)) == name


def test_half_of_a_key_is_never_a_key(path, monkeypatch):
    tenants, rest = TenantsFile(path), [version("b")] * 2
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: path.write_text(rest.pop()))
    monkeypatch.setattr(file, "time", clock)
    path.write_text(version("b").removesuffix("hole-key\n"))
    before = tenants.table.clients.keys()
    assert asyncio.run(name_in(tenants)) == "b"
    assert tenants.table.clients.keys() == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "not a file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("tenants:\n  b: {keys: [wh"), "line 2"),
        (lambda path: path.write_text(version("b") + "#" * file.MAX_FILE_BYTES), "over the limit"),
    ],
)
def test_a_bad_version_is_logged_once_and_stops_only_a_start(path, caplog, spoil, cause):
    tenants = TenantsFile(path)
    path.unlink()
    spoil(path)
    assert [asyncio.run(name_in(tenants)) for _ in range(3)] == ["a"] * 3
    [message] = caplog.messages
    assert cause in message
    with pytest.raises(InvalidRequestError, match=f"--tenants .*{cause}"):
        TenantsFile(path)
    path.unlink(missing_ok=True)
    path.write_text(version("c"))
    assert asyncio.run(name_in(tenants)) == "c"


def test_a_stuck_disk_delays_only_the_first_requests(path, monkeypatch):
    tenants, is_back, real = TenantsFile(path), threading.Event(), file._read
    monkeypatch.setattr(file, "_read", lambda path: is_back.wait() and real(path))
    path.write_text(version("b"))

    async def main():
        polling = asyncio.create_task(tenants.poll())
        for patience in (0.01, 600):
            monkeypatch.setattr(file, "PATIENCE_SECONDS", patience)
            assert await name_in(tenants) == "a"
        is_back.set()
        while await name_in(tenants) != "b" or tenants._is_late:
            await asyncio.sleep(0.01)
        path.write_text(version("c"))
        assert await name_in(tenants) == "c"
        polling.cancel()

    asyncio.run(main())


def test_the_flag_counts_as_a_key_and_goes_with_no_other(path):
    assert not listening_on(read_settings(tenants=str(path)), "127.0.0.1").allowed_hosts
    with pytest.raises(InvalidRequestError, match="move that key into the file"):
        read_settings(tenants=str(path), api_key=["key"])
    for unset in ("", {"a": {"keys": "key"}}):
        with pytest.raises(InvalidRequestError, match="give it a YAML file"):
            read_settings(tenants=unset)
