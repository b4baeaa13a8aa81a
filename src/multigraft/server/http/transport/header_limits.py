"""Bounds the memory and the sockets of clients that never finish sending a request."""

import asyncio
import resource
from collections import OrderedDict
from contextlib import suppress
from typing import ClassVar

from multigraft.server.http.settings import MAX_HEAD_BYTES
from multigraft.server.http.transport.upgrade import DecliningUpgrades

MAX_ARRIVAL_SECONDS = 180.0  # longer than a body may take, so that a slow upload gets its 408
MAX_ARRIVING = 8192
_WANTED_FILES = 1 << 16


def allow_many_files() -> None:
    """Raise the limit on open files, since the usual 1,024 is far below what the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS may allow fewer than its hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


class HeaderLimits(DecliningUpgrades):
    """A connection is arriving whenever the server owes it no response to a whole request."""

    _arriving: ClassVar[OrderedDict["HeaderLimits", asyncio.TimerHandle]] = OrderedDict()
    max_head_bytes = MAX_HEAD_BYTES
    _head_bytes = 0  # since the last head or piece of a body, so that trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_arrival()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_arrival()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > (limit := self.max_head_bytes) and not self.transport.is_closing():
            self.send_400_response(f"the headers are over the limit of {limit:,} bytes")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle and not self.cycle.response_complete:
            self._end_arrival()

    def on_response_complete(self) -> None:
        is_owed = len(self.pipeline) > 1 or (self.pipeline and not self.cycle.more_body)
        super().on_response_complete()
        if not is_owed and not self.transport.is_closing():
            self._begin_arrival()

    def _begin_arrival(self) -> None:
        self._end_arrival()
        self._arriving[self] = self.loop.call_later(MAX_ARRIVAL_SECONDS, self._drop)
        # Drop the oldest connection: refusing the newest would let idle sockets shut everyone out.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._arriving) > min(MAX_ARRIVING, files // 2):
            next(iter(self._arriving))._drop()

    def _end_arrival(self) -> None:
        if timer := self._arriving.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._end_arrival()
        # A push may take longer than any other body, and its route bounds its idle time.
        if not self.cycle or self.cycle.response_complete or "is_upload" not in self.cycle.scope:
            self.transport.close()
