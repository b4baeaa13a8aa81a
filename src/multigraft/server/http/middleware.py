"""What every request passes before a route sees it: host, key, queue and the body's shape."""

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multigraft.server.capacity.queue import MemoryBound
from multigraft.server.client import Client
from multigraft.server.errors import error_response
from multigraft.server.generation.framing import FRAMINGS
from multigraft.server.http.auth import find_client, is_allowed_host
from multigraft.server.http.body_limits import Body, BodyReader
from multigraft.server.http.routing import routed_path
from multigraft.server.pooling.paths import POOLING_PATHS
from multigraft.server.rollouts.access import PUSH_PATH, ROLLOUT_PATHS, require_access
from multigraft.server.settings import ServerSettings
from multigraft.server.tenants.access import TenantAccess
from multigraft.utils.tenant_threads import work_for

QUEUED_PATHS = (*FRAMINGS, *POOLING_PATHS)
_PROBE_PATHS = ("/health", "/ping")
_OPEN_PATHS = ("/", *_PROBE_PATHS, "/metrics")
_OPEN_FOLDER = "/page/"
_ADMIN_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class AdmissionMiddleware:
    """Admits or refuses a request, and stores its `Client`, or None, as scope["caller"]."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        check_room: Callable[[Client], None],
        memory: MemoryBound | None = None,
    ) -> None:
        self._app, self._settings, self._check_room = app, settings, check_room
        self._bodies = BodyReader(memory)
        path = None if settings.is_replica else settings.tenants_file
        self._tenants = TenantAccess(path) if path else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and self._tenants:
            with self._tenants.polling():
                return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        async with AsyncExitStack() as stack:
            place = stack.enter_context(ExitStack())
            try:
                body = await self._admit(Request(scope, receive), stack, place)
            except ClientDisconnect:
                return None
            except Exception as error:  # FastAPI's handlers are further in.
                return await error_response(error)(scope, receive, send)

            async def send_and_leave(message: Message) -> None:
                await send(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    place.close()  # The client's next request may come before the app returns.

            return await self._app(
                scope,
                body.replay(receive) if body else receive,
                send_and_leave if self._tenants else send,
            )

    async def _find_client(self, request: Request) -> Client | None:
        if self._tenants:
            return await self._tenants.find_client(request.headers)
        if self._settings.tenants_file:  # The ingress has set it, and no header reaches a scope.
            return request.scope.get("caller")
        return find_client(request.headers, self._settings.key_digests)

    async def _admit(
        self, request: Request, stack: AsyncExitStack, place: ExitStack
    ) -> Body | None:
        """Return None for an upload, which its route reads."""
        path = routed_path(request.scope)
        limit = self._settings.http.max_header_count
        if limit and len(request.scope["headers"]) > limit:
            raise HTTPException(400, f"the request has over {limit:,} headers; send fewer")
        host = request.headers.get("host", "")
        if path not in _PROBE_PATHS and not is_allowed_host(host, self._settings.allowed_hosts):
            raise HTTPException(
                403,
                f"the Host header is {host[:255]!r}, which does not name this server; "
                "to serve that name, as behind a proxy, add it to --allowed-hosts",
            )
        client = request.scope["caller"] = await self._find_client(request)
        if client is None and path not in _OPEN_PATHS and not path.startswith(_OPEN_FOLDER):
            hint = self._tenants and self._tenants.hint(request.headers)
            raise HTTPException(
                401,
                hint or "the key is missing or wrong; send the header Authorization: Bearer KEY",
                {"WWW-Authenticate": "Bearer"},
            )
        if client and not client.is_admin and path in _ADMIN_PATHS:
            raise HTTPException(403, "only an admin's key may load and unload adapters")
        if client and path in ROLLOUT_PATHS:
            require_access(client, self._settings)
            if (request.method, path) == ("PUT", PUSH_PATH):
                work_for(client.tenant.name, 0)
                return None
        if client and self._tenants and request.method == "POST" and path not in _PROBE_PATHS:
            place.enter_context(self._tenants.place(client))
        if client and path in QUEUED_PATHS:
            self._check_room(client)  # Parsing a flood would take time from admitted requests.
        return await stack.enter_async_context(self._bodies.read(request))
