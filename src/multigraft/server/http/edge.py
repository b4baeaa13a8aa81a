"""What a server does for proxies and browsers, outside its log and its checks."""

import logging
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from multigraft.errors import InvalidRequestError
from multigraft.server.http.request_id import RequestIdHeader
from multigraft.server.settings import ServerSettings

logger = logging.getLogger("multigraft")


def with_edge(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    http = settings.http
    if settings.is_replica:  # Its ingress has done all this, and a prefix must go only once.
        return app
    if http.root_path:
        app = _RootPath(app, http.root_path)
    if http.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=http.allowed_origins,
            allow_methods=http.allowed_methods,
            allow_headers=http.allowed_headers,
            allow_credentials=http.allows_credentials,
            expose_headers=("Retry-After", "X-Request-Id"),
        )
    return RequestIdHeader(app) if http.sends_request_ids else app


def check_origins(settings: ServerSettings) -> None:
    """With `*`, any page that a browser opens can call what that browser reaches, loopback too."""
    http = settings.http
    if "*" not in http.allowed_origins:
        if http.allows_credentials and not http.allowed_origins:
            logger.warning("--allow-credentials does nothing without --allowed-origins.")
    elif settings.allows_updates and not settings.needs_key:
        raise InvalidRequestError(
            "with --allowed-origins * and --allow-adapter-updates, any web page could replace "
            "this server's adapters; name the origins, or set --api-key"
        )
    elif http.allows_credentials:
        logger.warning(
            "Any web page can call this server with its visitor's cookies and certificates; "
            "name the sites in --allowed-origins."
        )
    elif not settings.needs_key:
        logger.warning("Any web page can call this server; name the origins, or set --api-key.")


class _RootPath:
    """Removes a prefix that a proxy has left, so that the checks and the router see one path.

    With ASGI's `root_path`, the router would remove a prefix that the checks had not.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == self._prefix:  # The page's links are relative to a folder.
            return await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
        if scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)

        async def send_with_prefix(message: Message) -> None:
            if message.get("status") == 307:  # from a route with a slash at its end
                headers = MutableHeaders(scope=message)
                url = urlsplit(headers["location"])
                headers["location"] = self._prefix + url._replace(scheme="", netloc="").geturl()
            await send(message)

        return await self._app(scope, receive, send_with_prefix)
