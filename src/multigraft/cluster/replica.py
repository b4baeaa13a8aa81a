"""An engine and the server's own app, as a deployment of Ray Serve."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prometheus_client import Metric
from ray import serve
from starlette.types import ASGIApp, Message

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.loopback import restrict_grpc_port
from multigraft.cluster.names import SharedModels
from multigraft.cluster.resources import fit_to_replica
from multigraft.cluster.shared_state import SharedState
from multigraft.cluster.wire import RelayedRequest, ResponseChunk, model_id
from multigraft.engine.engine import Engine
from multigraft.errors import MultigraftError
from multigraft.server.app import build_app
from multigraft.server.client import Client
from multigraft.server.http.transport.run import NUM_WORKERS
from multigraft.server.service import GenerationService
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry import recorder
from multigraft.server.telemetry.logs.format import configure_log

logger = logging.getLogger("multigraft")

# A message through Ray takes time from the steps. So the more requests are open, the more of a
# stream's events go together. The first and the last never wait.
_HOLD_SECONDS_EACH, _MAX_HOLD_SECONDS = 0.01, 0.25


class Replica:
    def __init__(
        self, config: EngineConfig, settings: ServerSettings, shared_state: SharedState
    ) -> None:
        restrict_grpc_port(needs_grpc=False)
        settings = replace(settings, is_replica=True)
        self._rank = serve.get_replica_context().rank.rank
        # Serve may turn sys.stderr into a file of its own. Ray shows the real one to the command.
        configure_log(settings, sys.__stderr__, self._rank)
        config = replace(config, hf_token=shared_state.hub_token() or config.hf_token)
        try:
            engine = Engine(fit_to_replica(config, self._rank))
            self._models = SharedModels(engine, settings, shared_state)
            self._service = GenerationService(engine, settings, self._models)
        except MultigraftError as error:
            shared_state.note_failure(error)  # Ray would report it inside a traceback.
            raise
        shared_state.note_start()
        self._app = build_app(self._service)
        self._open: dict[str, _Response] = {}  # by id
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(NUM_WORKERS))
        self._watchdog = loop.create_task(self._service.watchdog())
        gc.freeze()  # A full collection of all that was imported would pause every stream.

    async def respond(self, request: RelayedRequest) -> AsyncIterator[ResponseChunk]:
        """Yield a request's response in chunks. Cancelling this call aborts the request."""
        response = self._open[request.id] = _Response(self._app, request)
        try:
            chunk = await response.take(0)
            if chunk.start and chunk.start["status"] == 503:
                self._service.check_health()  # If it raises, the ingress asks another replica.
            yield chunk
            while not chunk.is_last:
                hold = min(_HOLD_SECONDS_EACH * (len(self._open) - 1), _MAX_HOLD_SECONDS)
                yield (chunk := await response.take(hold))
        finally:
            self._open.pop(request.id, None)
            response.abandon()

    async def abort(self, request_id: str) -> None:
        """End a request, if it is here, with a last chunk that says what it has used."""
        if response := self._open.get(request_id):
            response.abandon()

    async def metrics(self, client: Client | None) -> tuple[int, list[Metric]]:
        return self._rank, self._service.metrics.report(client)

    async def is_healthy(self) -> bool:
        with suppress(MultigraftError):
            self._service.check_health()
            return True
        return False

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._service.check_health()
        # An idle replica must free unloaded adapters too. A failure in that is not the engine's.
        asyncio.get_running_loop().run_in_executor(None, self._models.catch_up)

    async def record_routing_stats(self) -> dict[str, Any]:
        """Return the state that Ray hands to every router."""
        adapters = frozenset(map(model_id, self._service.engine.adapters_in_memory()))
        return {"adapters": adapters, "is_unhealthy": not await self.is_healthy()}


class _Response:
    """Runs a request through an app, and keeps what it sends until that is taken."""

    def __init__(self, app: ASGIApp, request: RelayedRequest) -> None:
        self._scope = request.scope
        self._unread: list[Message] = [{"type": "http.request", "body": request.body}]
        self._start: Message | None = None
        self._bodies: list[bytes] = []
        self._pieces: list[bytes] = []  # of an unfinished event, or of an unfinished whole response
        self._has_data, self._is_whole = asyncio.Event(), asyncio.Event()
        self._is_abandoned = False
        self._task = asyncio.ensure_future(app(self._scope, self._receive, self._send))
        self._task.add_done_callback(lambda _: self._has_data.set())

    async def take(self, hold_seconds: float) -> ResponseChunk:
        if hold_seconds:
            with suppress(TimeoutError):
                async with asyncio.timeout(hold_seconds):
                    await self._is_whole.wait()
        if not self._task.done():
            await self._has_data.wait()
        notes = recorder.notes(self._scope)
        if self._is_abandoned and self._task.done():
            return ResponseChunk(None, b"", True, notes)
        if not self._bodies:
            # Ray would log a cause's message, which may quote a prompt.
            logger.error("A response ended early.", exc_info=self._task.exception())
            raise MultigraftError("the response ended early")
        chunk = ResponseChunk(self._start, b"".join(self._bodies), self._is_whole.is_set(), notes)
        self._start, self._bodies = None, []
        self._has_data.clear()
        return chunk

    def abandon(self) -> None:
        if not self._is_whole.is_set() and not self._is_abandoned:
            self._is_abandoned = True
            self._task.cancel()

    async def _receive(self) -> Message:
        return self._unread.pop() if self._unread else await asyncio.Future()

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        self._pieces.append(body := message.get("body", b""))
        # If this replica dies, the ingress sends an error, which must not land inside an event.
        if body.endswith(b"\n") or not message.get("more_body"):
            self._bodies += self._pieces
            self._pieces.clear()
            self._has_data.set()
        if not message.get("more_body"):
            self._is_whole.set()
