"""The routes that balancers poll, which one engine and an ingress both answer."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from starlette.responses import Response

from multigraft.server.errors import Json


def probe_routes(
    check_health: Callable[[], Awaitable[None]], num_requests: Callable[[], int]
) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping")
    async def health() -> Response:
        await check_health()
        return Response()

    @router.get("/load")
    async def load() -> Response:
        return Json({"server_load": num_requests()})

    return router
