"""The app in front of the replicas. It answers probes and /metrics, and relays the rest."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import Metric
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.relay import Relay
from multigraft.cluster.wire import model_id
from multigraft.errors import MultigraftError, OverloadedError
from multigraft.lora.history.pins import split_pin
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.server.capacity.queue import SampleBound
from multigraft.server.client import Client
from multigraft.server.errors import error_response
from multigraft.server.http.base64_strings import Base64Strings
from multigraft.server.http.edge import with_edge
from multigraft.server.http.middleware import QUEUED_PATHS, AdmissionMiddleware
from multigraft.server.http.probes import probe_routes
from multigraft.server.http.routing import routed_path
from multigraft.server.openai.invocations import adapter_in_header
from multigraft.server.openai.responses.store import ResponseStore
from multigraft.server.openai.responses.stored_routes import relaying, stored_routes
from multigraft.server.rollouts.access import PUSH_PATH
from multigraft.server.rollouts.uploads import Uploads
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.metrics.report import exposition
from multigraft.server.telemetry.metrics.responses import ResponseMetrics
from multigraft.server.telemetry.recorder import Recorder
from multigraft.server.telemetry.sinks import open_sinks

MAX_OUTAGE_SECONDS = 120.0  # for which requests wait while no replica is healthy
_ASK_SECONDS = 3.0
_WATCHDOG_SECONDS, _PROBE_SECONDS = 0.25, 5.0


class Ingress:
    """Relays requests to the replicas. Use it from one event loop only."""

    def __init__(
        self, replicas: DeploymentHandle[Any], config: EngineConfig, settings: ServerSettings
    ) -> None:
        # Calls go as Ray's own, whatever the cluster prefers, since replicas open no gRPC port.
        self._replicas, self._settings = replicas.options(_by_reference=True), settings
        self._base_names = settings.names or [config.model]
        self._responses = ResponseMetrics(self._base_names[0])
        self._deadline = math.inf  # for requests to finish, once the server is closing
        self._relays: set[Relay] = set()
        self._queue = SampleBound(settings.max_num_queued_reqs, "requests")
        self.store = ResponseStore(settings)
        self._uploads: Uploads | None = None
        if settings.adapter_dir:
            storage = open_adapter_dir(settings.adapter_dir, config).storage
            self._uploads = Uploads(storage, self._base_names, settings.max_upload_bytes)

    def build_app(self) -> ASGIApp:
        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            tasks = [asyncio.create_task(each) for each in (self._watchdog(), self._probe())]
            yield
            for task in tasks:
                task.cancel()

        async def handle(_: object, error: Exception) -> Response:
            return error_response(error)

        app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
        for kind in (MultigraftError, RequestValidationError, HTTPException, Exception):
            app.add_exception_handler(kind, handle)
        app.include_router(probe_routes(self._check_health, lambda: self._queue.num_requests))
        app.get("/metrics")(self._metrics)
        app.include_router(stored_routes(self.store))
        app.router.default = self._relay
        recorder = Recorder(
            AdmissionMiddleware(app, self._settings, self._check_room),
            [self._responses.add, *open_sinks(self._settings)],
        )
        return with_edge(recorder, self._settings)

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the others this long."""
        self._deadline = time.monotonic() + seconds

    def _check_open(self) -> None:
        if self._deadline < math.inf:
            raise OverloadedError("the server is closing")

    def _check_room(self, client: Client) -> None:
        self._check_open()
        self._queue.check(client)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if not self._uploads or (request.method, routed_path(scope)) != ("PUT", PUSH_PATH):
            return await self._forward(scope, await request.body(), receive, send)
        self._check_open()
        name = request.query_params.get("lora_name", "")
        async with self._uploads.receive(request, name) as scope["upload_id"]:
            return await self._forward(scope, b"", receive, send)

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        fields = _fields(body, scope.get("base64", Base64Strings()))
        handle = self._replicas.options(
            method_name="respond", stream=True, multiplexed_model_id=self._adapter_id(scope, fields)
        )
        send = relaying(self.store, scope, fields, send)
        del fields  # It takes several times the body's bytes.
        is_queued = routed_path(scope) in QUEUED_PATHS
        with self._queue.hold(scope["caller"]) if is_queued else nullcontext():
            self._relays.add(relay := Relay(handle, scope, body))
            try:
                await relay.run(receive, send, self._abort)
            finally:
                self._relays.discard(relay)

    async def _abort(self, request_id: str) -> None:
        """Ray does not tell which replica has a request."""
        async for _ in self._ask_all("abort", request_id):
            pass

    def _adapter_id(self, scope: Scope, fields: dict[str, object]) -> str:
        """Return the id to route by, or "" for the base and for a body that will be refused."""
        if name := adapter_in_header(scope):
            return "" if name in self._base_names else model_id(split_pin(name)[0])
        match fields:
            case {"lora_weights": dict(blend)} if blend:
                return model_id(split_pin(min(blend))[0])
            case {"model": str(name)} if name and name not in self._base_names:
                return model_id(split_pin(name)[0])
        return ""

    async def _check_health(self) -> None:
        self._check_open()
        if not await self._has_healthy():
            raise OverloadedError("no replica is healthy")

    async def _metrics(self, request: Request) -> Response:
        client = request.scope["caller"]
        reports = [each async for each in self._ask_all("metrics", client)]
        return exposition([*_merged(reports), *self._responses.report(client)])

    async def _has_healthy(self) -> bool:
        async with aclosing(self._ask_all("is_healthy")) as results:
            async for is_healthy in results:
                if is_healthy:
                    return True
        return False

    async def _ask_all(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """Yield the results that come in time. Ray's `results_async` gives none if one is late."""
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                broadcast = self._replicas.broadcast(method, *arguments)
                calls = await broadcast._fetch_replica_results_async()
        except (RayServeException, TimeoutError):
            return

        async def result_of(call: Any) -> list[Any]:
            with suppress(Exception):
                return [await asyncio.wait_for(call.get_async(), _ASK_SECONDS)]
            return []

        for results in asyncio.as_completed([*map(result_of, calls)]):
            for result in await results:
                yield result

    async def _watchdog(self) -> None:
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            if time.monotonic() > self._deadline:
                self._fail_all("the server closed before the request had finished")

    async def _probe(self) -> None:
        """Fail waiting requests after a long outage, since Ray would keep them for ever."""
        last_good = time.monotonic()
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if not self._relays or await self._has_healthy():
                last_good = time.monotonic()
            elif time.monotonic() > last_good + MAX_OUTAGE_SECONDS:
                self._fail_all(f"no replica has been healthy for {MAX_OUTAGE_SECONDS:.0f} s")

    def _fail_all(self, reason: str) -> None:
        for relay in self._relays:
            relay.fail(OverloadedError(reason))


def _fields(body: bytes, images: Base64Strings) -> dict[str, object]:
    """A replica refuses a body that is not a JSON object."""
    with suppress(ValueError):
        if isinstance(fields := images.loads(body), dict):
            return fields
    return {}


def _merged(reports: Iterable[tuple[int, list[Metric]]]) -> Iterable[Metric]:
    """Every replica's metrics, with its rank as the label `engine`, as vLLM tells its own apart."""
    merged: dict[str, Metric] = {}
    for rank, families in sorted(dict(reports).items()):
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            merged.setdefault(family.name, empty).samples += [
                sample._replace(labels=sample.labels | {"engine": str(rank)})
                for sample in family.samples
            ]
    return merged.values()
