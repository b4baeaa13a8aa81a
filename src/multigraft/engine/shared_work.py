"""What the requests of one call have in common."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.utils.deferred import Deferred

T = TypeVar("T")


class SharedWork:
    """Requests of one call that have the same adapter or parameters are checked once for them."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._digests: dict[str, str] = {}

    def digest(self, salt: str | None) -> str | None:
        """A cache salt may have megabytes, and the scheduler hashes it for every sample."""
        if not salt:
            return None
        if salt not in self._digests:
            self._digests[salt] = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
        return self._digests[salt]

    def cached(self, key: Hashable, work: Callable[[], T]) -> T:
        """For work that never waits, and is quick to fail again."""
        if key not in self._results:
            self._results[key] = work()
        result: T = self._results[key]
        return result

    def once(self, key: Hashable, work: Deferred[T]) -> Deferred[T]:
        if key not in self._results:
            try:
                self._results[key] = yield from work
            except (InvalidRequestError, OverloadedError) as error:
                self._results[key] = error
        result: T | Exception = self._results[key]
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        return result
