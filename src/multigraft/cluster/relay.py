"""Takes one request to a replica, and its response back."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Receive, Scope, Send

from multigraft.cluster.wire import RelayedRequest
from multigraft.errors import EngineClosedError, MultigraftError
from multigraft.server.errors import envelope, error_response
from multigraft.server.generation.framing import FRAMINGS, Framing
from multigraft.server.generation.response import disconnect
from multigraft.server.http.routing import routed_path
from multigraft.server.rollouts.access import changes_versions

logger = logging.getLogger("multigraft")

MAX_ATTEMPTS = 3  # or a request that kills its replica would kill them all, again and again
_RETRY_SECONDS = 0.5  # for the routers to hear of a replica that has become unhealthy
_ABORT_SECONDS = 2.0  # for which the log waits for the tokens of a request whose client has left
_SCOPE_KEYS = (
    *("type", "http_version", "method", "scheme", "path", "query_string", "server"),
    *("caller", "arrival_time", "upload_id", "recalled", "base64"),
)


class Relay:
    def __init__(self, handle: DeploymentHandle[Any], scope: Scope, body: bytes) -> None:
        self._handle, self._scope, self._has_left = handle, scope, False
        plain = {key: scope[key] for key in _SCOPE_KEYS if key in scope}
        self._request = RelayedRequest(
            plain | {"headers": [*scope["headers"]]}, body, uuid.uuid4().hex
        )
        self._start: Message | None = None  # once it is sent
        self._num_events = 0  # that have been sent, of a stream
        self._failure: asyncio.Future[MultigraftError] = asyncio.Future()

    def fail(self, error: MultigraftError) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    async def run(
        self, receive: Receive, send: Send, abort: Callable[[str], Awaitable[None]]
    ) -> None:
        work = asyncio.create_task(self._attempts(send))
        leaving = asyncio.create_task(disconnect(receive))
        ends: list[asyncio.Future[Any]] = [work, leaving, self._failure]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if leaving.done() and not work.done():
                # Ray sends nothing more from a cancelled call, so the log would lack its tokens.
                self._has_left = True
                ends.append(asyncio.ensure_future(abort(self._request.id)))
                await asyncio.wait([work], timeout=_ABORT_SECONDS)
        finally:
            for task in {*ends} - {self._failure}:
                task.cancel()
        if work.done() and not work.cancelled() and work.result():
            return
        reason = "the replica stopped before the request had finished"
        if changes_versions(self._scope):
            reason += "; multigraft versions shows whether it made the change"
        self.fail(EngineClosedError(reason))
        if not leaving.done():
            await self._send_error(self._failure.result(), receive, send)

    async def _attempts(self, send: Send) -> bool:
        # A replica may have made its change before it died, and a second rollback goes back two.
        for attempt in range(1 if changes_versions(self._scope) else MAX_ATTEMPTS):
            await asyncio.sleep(_RETRY_SECONDS if attempt else 0)
            try:
                return await self._attempt(send)
            except (RayError, RayServeException) as error:
                logger.warning("A replica failed a request, with %s.", type(error).__name__)
                if self._start or self._has_left:
                    break
        return False

    async def _attempt(self, send: Send) -> bool:
        chunks: Any = self._handle.remote(self._request)
        try:
            async for chunk in chunks:
                self._scope.update(chunk.notes)
                if self._has_left:
                    continue
                if chunk.start:
                    self._start = chunk.start
                    await send(chunk.start)
                self._num_events += chunk.body.count(b"\n\n")
                more = not chunk.is_last
                await send({"type": "http.response.body", "body": chunk.body, "more_body": more})
                if chunk.is_last:
                    return True
        except asyncio.CancelledError:
            chunks.cancel()
            raise
        return False

    async def _send_error(self, error: MultigraftError, receive: Receive, send: Send) -> None:
        if self._start is None:
            return await error_response(error)(self._scope, receive, send)
        framing = FRAMINGS.get(routed_path(self._scope), Framing())
        last = framing.last([framing.error_event(envelope(error, self._scope), self._num_events)])
        return await send({"type": "http.response.body", "body": last})
