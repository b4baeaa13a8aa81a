"""The outermost middleware, which makes the record of each request."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multigraft.server.http.middleware import QUEUED_PATHS
from multigraft.server.http.request_id import sent_id
from multigraft.server.http.routing import routed_path
from multigraft.server.rollouts.access import ROLLOUT_PATHS
from multigraft.server.telemetry.record import (
    CLIENT_LEFT,
    POLLED_ROUTES,
    Asked,
    RequestRecord,
    Sink,
)

logger = logging.getLogger("multigraft")

_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Recorder:
    def __init__(self, app: ASGIApp, sinks: Sequence[Sink]) -> None:
        self._app, self._sinks = app, sinks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("arrival_time", time.time())
        if scope["type"] != "http":
            return await self._app(scope, receive, partial(self._close_at_shutdown, send))
        start, status, is_complete = time.monotonic(), 0, False

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = "status" not in message and not message.get("more_body")
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        except Exception:
            status, is_complete = 500, True
            raise
        finally:
            record = _record(scope, status if is_complete else None, time.monotonic() - start)
            for sink in self._sinks:
                try:
                    sink(record)
                except Exception:
                    logger.exception("A request could not be recorded.")

    async def _close_at_shutdown(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.shutdown.complete":
            for sink in self._sinks:
                if close := getattr(sink, "close", None):
                    close()
        await send(message)


def notes(scope: Scope) -> dict[str, Any]:
    """What the app has learned of a request. A replica sends this to the ingress's scope."""
    keys = ("asked", "bill", "failure", "request_id", "to_store")
    found = {key: scope[key] for key in keys if key in scope}
    return found | {"route_pattern": _route(scope)}


def _record(scope: Scope, status: int | None, seconds: float) -> RequestRecord:
    client, failure = scope.get("caller"), scope.get("failure") if status else None
    headers = (each for each in scope["headers"] if each[0] in _TRACE_HEADERS)
    return RequestRecord(
        time=scope["arrival_time"],
        seconds=seconds,
        method=scope["method"],
        path=scope["path"][:255],
        route=_route(scope),
        status=failure.status if failure else status or CLIENT_LEFT,
        tenant=client.tenant.name if client else "",
        request_id=scope.get("request_id") or sent_id(scope),
        asked=scope.get("asked") or _rollout(scope),
        bill=scope.get("bill"),
        failure=failure,
        trace_headers={name.decode(): value.decode("latin-1") for name, value in headers},
    )


def _rollout(scope: Scope) -> Asked | None:
    """A push names its adapter in the query, so even one that is refused at once has a name."""
    if routed_path(scope) not in ROLLOUT_PATHS:
        return None
    names = parse_qs(scope["query_string"][:4096].decode("latin-1")).get("lora_name")
    return Asked(names[-1][:255]) if names else None


def _route(scope: Scope) -> str:
    if (path := routed_path(scope)) in (*QUEUED_PATHS, *POLLED_ROUTES):  # even if refused early
        return path
    return str(scope.get("route_pattern") or getattr(scope.get("route"), "path", ""))
