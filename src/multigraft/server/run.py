"""Serve an app with uvicorn until a signal comes, and then drain."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.types import ASGIApp

from multigraft.errors import InvalidRequestError

# They mostly wait, for a folder that is being saved or for a long text's tokens.
_NUM_WORKERS = 64
_GRACE_SECONDS = 5  # for the errors of ended requests to reach their clients
_BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InvalidRequestError(
            f"cannot listen on {host} port {port} ({error.strerror}); change --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        drain_seconds: int,
        refuse_more: Callable[[], None],
        end_requests: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            ws="none",
            timeout_graceful_shutdown=drain_seconds + _GRACE_SECONDS,
        )
        super().__init__(config)
        self._drain_seconds = drain_seconds
        self._refuse_more, self._end_requests = refuse_more, end_requests

    def run_until_signal(self, listener: socket.socket) -> None:
        # uvicorn sends itself the signal again once it has drained, and that is no failure.
        signal.signal(signal.SIGTERM, lambda *_: None)
        gc.freeze()  # A full collection of all that was imported would pause every stream.
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_NUM_WORKERS))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._refuse_more()
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_seconds, loop.run_in_executor, None, self._end_requests)
        await super().shutdown(sockets)
