"""Drops a client that does not read, since its unsent response holds memory and queue room."""

import asyncio
from typing import cast

from multigraft.server.http.transport.header_limits import HeaderLimits
from multigraft.server.http.transport.tls import Certificates, TlsTransport

MAX_LAG_SECONDS = 60.0


class Connection(HeaderLimits):
    """A client's lag grows while its socket is full and else shrinks, so a trickle counts too."""

    _lag = _since = 0.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Even a short unsent tail keeps a socket open.

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._lag = max(self._lag - self._lap(), 0)
        self._timer = self.loop.call_later(MAX_LAG_SECONDS - self._lag, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._lag += self._lap()
        self._stop_timer()

    def _lap(self) -> float:
        before, self._since = self._since, self.loop.time()
        return self._since - before

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class TlsConnection(Connection):
    certificates: Certificates

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._tls = TlsTransport(transport, self.certificates.context)
        super().connection_made(cast(asyncio.Transport, self._tls))

    def data_received(self, data: bytes) -> None:
        if plain := self._tls.decrypt(data):
            super().data_received(plain)
