"""A lock in an object store, which a killed holder gives up by no longer rewriting it."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from multigraft.errors import OverloadedError
from multigraft.lora.remote import store
from multigraft.lora.remote.store import StoreError

EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.1


@contextmanager
def leased(url: str) -> Iterator[None]:
    _acquire(url)
    is_over = threading.Event()

    def renew() -> None:
        while not is_over.wait(EXPIRY_SECONDS / 6):
            with suppress(StoreError):
                store.write(url, uuid.uuid4().bytes)

    (thread := threading.Thread(target=renew, name="multigraft-loader", daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        with suppress(StoreError):
            store.delete(url)


def _acquire(url: str) -> None:
    """Expiry goes by how long the content has stayed the same, so no two clocks are compared."""
    started = changed = time.monotonic()
    seen = None
    while not store.write(url, uuid.uuid4().bytes, replaces=False):
        now = time.monotonic()
        if now > started + 2 * EXPIRY_SECONDS:
            raise OverloadedError("another push or rollback of that name is under way; try again")
        if (content := store.read(url)) != seen:
            seen, changed = content, now
        elif now > changed + EXPIRY_SECONDS:
            store.delete(url)
        time.sleep(_POLL_SECONDS)
