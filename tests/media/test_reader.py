"""How much work on images goes on at once."""

import threading
from contextlib import closing
from contextvars import copy_context

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import InvalidRequestError
from multigraft.media.reader import ImageReader
from multigraft.utils.deferred import run
from multigraft.utils.tenant_threads import current_tenant


@pytest.fixture
def reader():
    with closing(ImageReader(EngineConfig(model="unused"))) as reader:
        yield reader


def test_tenants_share_one_bound_for_each_size_and_no_size_waits_for_a_larger(reader):
    huge, photo, small = (8000, 6000), (4000, 3000), (640, 480)
    started, reached, may_end = [], threading.Semaphore(0), threading.Event()

    def submit(tenant, size):
        def work():
            started.append(size)
            reached.release()
            may_end.wait()

        current_tenant.set(tenant)
        return reader.run(work, size)

    try:
        calls = [copy_context().run(submit, t, size) for size in (huge, photo) for t in "abcd"]
        assert all(reached.acquire(timeout=60) for _ in range(3))
        assert run(reader.run(lambda: sorted(started), small)) == [photo, photo, huge]
    finally:
        may_end.set()
    for call in calls:
        run(call)
    assert len(started) == 8


def test_bare_base64_of_an_unknown_format_is_not_taken_for_a_path(reader, monkeypatch):
    monkeypatch.delattr("multigraft.media.reader.Path")
    with pytest.raises(InvalidRequestError, match="base64 goes in a data URL"):
        run(reader.open("x", "Qk0+" * 5000))
