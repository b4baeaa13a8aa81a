"""Serve an app with uvicorn until a signal comes, and then drain."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.types import ASGIApp

from multigraft.server.http.transport import stderr
from multigraft.server.http.transport.connection import Connection, TlsConnection
from multigraft.server.http.transport.header_limits import allow_many_files
from multigraft.server.http.transport.listener import BACKLOG
from multigraft.server.http.transport.tls import Certificates

logger = logging.getLogger("multigraft")

# Worker threads mostly wait, for a tokenizer or the disk, so there are more of them than cores.
NUM_WORKERS = 64
_GRACE_SECONDS = 2  # after the drain, for the errors of ended requests to reach their clients


class Server(uvicorn.Server):
    """A uvicorn server that drains, and ends the process if it still runs `exit_seconds` later."""

    def __init__(
        self,
        app: ASGIApp,
        drain: Callable[[float], None],
        drain_seconds: int,
        exit_seconds: int,
        max_head_bytes: int,
        certificates: Certificates | None,
    ) -> None:
        # uvicorn takes a class, and gives its instances no arguments of ours.
        attributes = {"max_head_bytes": max_head_bytes, "certificates": certificates}
        protocol = type("Protocol", (TlsConnection if certificates else Connection,), attributes)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            # uvloop accepts one connection a pass, so a newcomer would wait behind a whole flood.
            loop="asyncio",
            http=protocol,
            ws="none",
            timeout_graceful_shutdown=drain_seconds + _GRACE_SECONDS,
        )
        super().__init__(config)
        self._certificates = certificates
        self._drain, self._drain_seconds, self._exit_seconds = drain, drain_seconds, exit_seconds

    def run_until_signal(self, listener: socket.socket) -> None:
        # uvicorn sends itself the signal again once it has drained, and that is no failure.
        signal.signal(signal.SIGTERM, lambda *_: None)
        stderr.unblock()
        allow_many_files()
        gc.freeze()  # A full collection of all that was imported would pause every stream.
        gc.enable()
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NUM_WORKERS))
        if self._certificates and self._certificates.settings.refreshes:
            self._watcher = asyncio.create_task(self._certificates.watch())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain(self._drain_seconds)
        timer = threading.Timer(self._drain_seconds + self._exit_seconds, _exit_now)
        timer.daemon = True
        timer.start()
        await super().shutdown(sockets)


def _exit_now() -> None:
    """End the process, the only way to stop a thread that is stuck in a step or a file read."""
    logger.error("A step or a read has not returned; exiting without it.")
    stderr.flush()
    os._exit(1)
