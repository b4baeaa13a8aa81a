"""Only allowed hosts are asked and allowed files opened. Every host here is the test's own."""

import gzip
import itertools
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.media import fetch
from multigraft.utils.deferred import run
from multigraft.utils.tenant_threads import current_tenant
from tests.media.hosts import hosting

LIMIT = 1000


@pytest.fixture
def host():
    with hosting() as host:
        yield host


def get(url, domains=(), folder=None):
    with closing(fetch.Fetcher(domains, folder and str(folder))) as fetcher:
        return run(fetcher.fetch("image", url, LIMIT))


def refusal(*arguments, **options):
    with pytest.raises(InvalidRequestError, match=r"^image: ") as caught:
        get(*arguments, **options)
    return str(caught.value)


def test_nothing_is_read_by_default(host, tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    assert "--allowed-media-domains" in refusal(host.add(b"a"))
    assert "--allowed-local-media-path" in refusal((tmp_path / "a").as_uri())
    assert not host.asked


def test_a_host_is_the_one_that_the_client_would_connect_to(host):
    url, port = host.add(b"a"), host.server_port
    for allowed in "127.0.0.1", host.name, "*":
        assert get(url, [allowed]) == b"a"
    assert get(f"HTTP://user:secret@LocalHost:{port}/0", ["LOCALHOST"]) == b"a"
    host.asked.clear()
    assert "not in allowed" in refusal(url, [f"127.0.0.1:{port - 1}"])
    for start in "localhost@", "localhost:1@", "localhost\\@", "a@localhost@":
        assert "not in allowed" in refusal(f"http://{start}{host.name}/0", ["localhost"])
    for end in "#@localhost", "?@localhost", "/@localhost":
        assert "not in allowed" in refusal(f"http://{host.name}{end}", ["localhost"])
    assert "not in allowed" in refusal(f"http://localhost.:{port}/0", ["localhost"])
    for bad in f"ftp://{host.name}/0", f"//{host.name}/0", f"{url}\n", "http://", "":
        assert "not a valid" in refusal(bad, ["*"])
    assert not host.asked


@pytest.mark.parametrize("entry", ["http://localhost", "*.localhost", "localhost,b", "localhost:x"])
def test_an_entry_that_could_never_match_gets_a_warning(entry, host, caplog):
    assert "not in allowed" in refusal(f"http://localhost:{host.server_port}", [entry])
    assert "expected a host" in caplog.text


def test_each_redirect_is_checked(host, tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    with hosting() as other:
        away = host.add(status=302, location=other.add(b"a"))
        twice = host.add(status=307, location="/0")
        for url in away, twice:
            assert "redirects has a host that is not" in refusal(url, [host.name])
        assert not other.asked
        assert get(twice, [host.name, other.name]) == b"a"
    to_file = host.add(status=302, location=(tmp_path / "a").as_uri())
    assert "not a valid" in refusal(to_file, ["*"], tmp_path)
    assert "more than 5 times" in refusal(host.add(status=302, location="/3"), [host.name])


def test_bytes_are_bounded_before_and_after_decoding(host):
    full, zipped = b"a" * LIMIT, {"content_encoding": "gzip"}
    assert get(host.add(full), [host.name]) == full
    assert get(host.add(gzip.compress(full), **zipped), [host.name]) == full
    for url in (
        host.add(full + b"a"),
        host.add(content_length="1001"),
        host.add(lambda: itertools.repeat(full)),
        host.add(gzip.compress(full * 500), **zipped),
    ):
        assert "limit of 1,000 bytes" in refusal(url, [host.name])
    assert "Content-Encoding" in refusal(host.add(b"abcd", content_encoding="br"), [host.name])
    assert "could not be fetched" in refusal(host.add(b"a", content_length="9"), [host.name])


def test_a_host_that_keeps_sending_runs_out_of_time(host, monkeypatch):
    def dripping():
        while not is_over.wait(0.02):
            yield b"a"

    is_over = threading.Event()
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.1)
    try:
        assert "did not arrive in 0.1 s" in refusal(host.add(dripping), [host.name])
    finally:
        is_over.set()


def test_a_slow_host_holds_up_no_other_tenant(host, monkeypatch):
    monkeypatch.setattr(fetch, "_THREADS", 3)
    monkeypatch.setattr(fetch, "_THREADS_EACH", 2)
    reached, may_end = threading.Semaphore(0), threading.Event()

    def held():
        reached.release()
        may_end.wait()
        yield b"slow"

    def ask(tenant, url):
        current_tenant.set(tenant)
        return run(fetcher.fetch("image", url, LIMIT))

    slow, quick = host.add(held), host.add(b"quick")
    with closing(fetch.Fetcher([host.name], None)) as fetcher, ThreadPoolExecutor(5) as pool:
        try:
            waiting = [pool.submit(ask, "a", slow) for _ in range(4)]
            assert reached.acquire(timeout=60) and reached.acquire(timeout=60)
            assert pool.submit(ask, "b", quick).result() == b"quick"
            assert not any(each.done() for each in waiting)
        finally:
            may_end.set()
        assert {each.result() for each in waiting} == {b"slow"}


def test_a_signed_query_is_sent_and_never_repeated(host, caplog):
    caplog.set_level(logging.INFO)
    message = refusal(host.add(status=403) + "?signature=SECRET", [host.name])
    assert host.asked == ["/0?signature=SECRET"]
    assert "403" in message and "SECRET" not in message + caplog.text


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "photos" / "in").mkdir(parents=True)
    (folder / "a b.png").write_bytes(b"inside")
    (tmp_path / "photos-private").mkdir()
    (tmp_path / "photos-private" / "a").write_bytes(b"outside")
    return folder.parent


def test_files_within_the_folder_are_read(folder, tmp_path):
    (folder / "link").symlink_to("in/a b.png")
    (alias := tmp_path / "alias").symlink_to(folder)
    for allowed, url in (
        (folder, f"file://{folder}/in/a%20b.png"),
        (folder, f"FILE://localhost{folder}/in/../in/a b.png"),
        (folder, f"file:{folder}/link"),
        (alias, f"file://{alias}/link"),
        (alias, f"file://{folder}/link"),
    ):
        assert get(url, folder=allowed) == b"inside"
    (folder / "large").write_bytes(b"a" * (LIMIT + 1))
    assert "limit of 1,000 bytes" in refusal(f"file://{folder}/large", folder=folder)


def test_every_way_out_of_the_folder_gets_the_error_of_a_missing_file(folder, tmp_path):
    outside = tmp_path / "photos-private"
    (folder / "file").symlink_to(outside / "a")
    (folder / "folder").symlink_to(outside)
    (folder / "dangling").symlink_to(outside / "none")
    (folder / "loop").symlink_to("loop")
    (outside / "back").symlink_to(folder)
    os.mkfifo(folder / "fifo")
    ends = ["/none", "/file", "/folder/a", "/dangling", "/loop", "/fifo", "/in", "", "/a%00"]
    ends += ["-private/a", "-private/none", "-private/back/in/a b.png", "/" + "a" * 5000]
    ends += ["/../photos-private/a", "/%2e%2e%2fphotos-private/a", "/\ud800"]
    [message] = {refusal(f"file://{folder}{end}", folder=folder) for end in ends}
    assert "no readable, regular file" in message and tmp_path.name not in message
    assert "not absolute" in refusal("file://in/a b.png", folder=folder)


def test_a_link_that_appears_after_the_check_is_not_followed(folder, tmp_path, monkeypatch):
    def swap_and_open(*arguments, open_beneath=fetch._open_beneath):
        (folder / "in").rename(folder / "old")
        (folder / "in").symlink_to(tmp_path / "photos-private")
        return open_beneath(*arguments)

    (folder / "in" / "a").write_bytes(b"inside")
    monkeypatch.setattr(fetch, "_open_beneath", swap_and_open)
    assert "no readable" in refusal(f"file://{folder}/in/a", folder=folder)
