"""A folder as a server sees it: a rewrite takes over only once it is still and has been read."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multigraft.adapter import Adapter, AdapterRef, StaleAdapterError
from multigraft.errors import AdapterError
from multigraft.lora.folder import is_still, present_version, wait_until_still


class Watched:
    """Safe from any thread. The old version serves for as long as the engine still holds it."""

    def __init__(self, folder: Path, check: Callable[[Path], AdapterRef]) -> None:
        self.folder = folder
        self.error: str | None = None  # why the folder's present contents are not served
        self.good: AdapterRef | None = None  # the latest version that was read whole
        self._check = check
        self._was_read = False
        self._bad_version: object = None
        self._trying = threading.Lock()

    def current(self) -> AdapterRef:
        if good := self.good:
            return self._newer_than(good) or good
        try:
            if self._was_read:
                wait_until_still(self.folder)
            return self._checked()
        except AdapterError as error:
            self.error = str(error)
            raise

    def refreshed_error(self) -> str | None:
        """It looks at the folder again if that is served."""
        if good := self.good:
            self._newer_than(good)
        return self.error

    def _newer_than(self, good: AdapterRef) -> AdapterRef | None:
        if not self._trying.acquire(blocking=False):
            return None
        version = None
        try:
            version = present_version(self.folder)
            if version == good.version:
                self.error = None
            elif version != self._bad_version and is_still(version):
                ref = self._checked()
                ref.read()
                return ref
        except AdapterError as error:
            self.error, self._bad_version = str(error), version
        finally:
            self._trying.release()
        return None

    def _checked(self) -> AdapterRef:
        ref = self._check(self.folder)
        return replace(ref, read=partial(self._read, ref))

    def _read(self, ref: AdapterRef) -> Adapter:
        try:
            adapter = ref.read()
        except AdapterError as error:
            if ref == self.good:  # It was evicted, and its files are gone.
                self.good = None
            if not isinstance(error, StaleAdapterError):
                self.error = str(error)
            raise
        self.good = replace(ref, read=partial(self._read, ref))
        self.error, self._was_read = None, True
        return adapter
