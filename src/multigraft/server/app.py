"""The HTTP routes. FastAPI runs a route that is not async on a worker thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from multigraft.errors import MultigraftError
from multigraft.lora.events import log_event
from multigraft.server.client import Client
from multigraft.server.errors import Json, error_response
from multigraft.server.generation.response import GenerationResponse
from multigraft.server.http.body_limits import forget_body
from multigraft.server.http.middleware import QUEUED_PATHS, AdmissionMiddleware
from multigraft.server.http.routing import routed_path
from multigraft.server.openai import bodies
from multigraft.server.openai.generate import GenerateBody, GenerateBuilder
from multigraft.server.rollouts.routes import Rollouts
from multigraft.server.service import GenerationService
from multigraft.server.telemetry.asked import find_adapters
from multigraft.server.telemetry.metrics.report import exposition
from multigraft.server.telemetry.metrics.responses import ResponseMetrics
from multigraft.server.telemetry.recorder import Recorder
from multigraft.server.telemetry.sinks import open_sinks
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred, arun
from multigraft.utils.tenant_threads import to_thread

_MODEL_PATHS = (*QUEUED_PATHS, "/tokenize", "/detokenize")
_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}


def build_app(service: GenerationService) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watchdog = asyncio.create_task(service.watchdog())
        yield
        watchdog.cancel()

    # FastAPI's own pages load their scripts from elsewhere.
    app = FastAPI(title="multigraft", docs_url=None, redoc_url=None, lifespan=lifespan)

    async def handle(request: Request, error: Exception) -> Response:
        fields = error.body if isinstance(error, RequestValidationError) else None
        if isinstance(fields, dict) and routed_path(request.scope) in _MODEL_PATHS:
            request.scope["asked"] = service.asked(fields)
        await find_adapters(request.scope, service.engine)
        return error_response(
            service.models.public(error, request.scope["caller"], request.scope.get("models", ()))
        )

    for kind in (MultigraftError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    responses = ResponseMetrics(service.models.base_names[0])
    for routes in (_generation_routes, _text_routes):
        app.include_router(routes(service))
    app.include_router(_operation_routes(service, responses))
    if service.settings.allows_updates:
        app.include_router(_update_routes(service))
    if adapter_dir := service.models.adapter_dir:
        app.include_router(Rollouts(service, adapter_dir).router())
    app.mount("/page", StaticFiles(directory=_PAGE))
    # Refusing a flood outside FastAPI's own middleware leaves more CPU time for the engine.
    return Recorder(
        AdmissionMiddleware(app, service.settings, service.check_room, service.memory),
        [responses.add, *open_sinks(service.settings)],
    )


def _generation_routes(service: GenerationService) -> APIRouter:
    router = APIRouter()

    def accept(body: bodies.GenerationBody, request: Request) -> None:
        request.scope["asked"] = service.asked(vars(body))
        forget_body(request)

    @router.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, request: Request) -> Response:
        accept(body, request)
        return GenerationResponse(service, service.response_builder(body))

    @router.post("/v1/chat/completions")
    async def chat_completions(body: bodies.ChatBody, request: Request) -> Response:
        accept(body, request)
        return GenerationResponse(service, service.response_builder(body))

    if service.settings.has_generate_route:

        @router.post("/generate")
        async def generate(body: GenerateBody, request: Request) -> Response:
            accept(body, request)
            return GenerationResponse(
                service, GenerateBuilder(body, body.model or service.models.base_names[0])
            )

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        cards = await arun(service.models.cards(request.scope["caller"]))
        return await to_thread(Json, {"object": "list", "data": cards})

    return router


def _text_routes(service: GenerationService) -> APIRouter:
    router, engine = APIRouter(), service.engine

    def encode(body: bodies.TokenizeText | bodies.TokenizeChat, client: Client) -> Deferred[Json]:
        adapter = yield from service.models.choose(client, body.model)
        prompt = (
            body.prompt if isinstance(body, bodies.TokenizeText) else body.chat(service.settings)
        )
        tokens, tokenizer = yield from engine.tokenize(
            prompt, adapter, body.add_special_tokens, client.tenant
        )
        names = [*map(tokenizer.token_name, tokens)] if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": engine.max_model_len}
        return Json(counts | {"tokens": tokens, "token_strs": names})

    def decode(body: bodies.DetokenizeBody, client: Client) -> Deferred[Json]:
        adapter = yield from service.models.choose(client, body.model)
        _, vocabulary = yield from engine.resolve_adapters(adapter)
        tokens = checks.token_ids("tokens", body.tokens, vocabulary.size)
        return Json({"prompt": vocabulary.tokenizer.decode(tokens)})

    @router.post("/tokenize")
    async def tokenize(
        body: bodies.TokenizeText | bodies.TokenizeChat, request: Request
    ) -> Response:
        request.scope["asked"] = service.asked(vars(body))
        request.scope["models"] = [body.model]  # for an error's message
        async with service.tokenizing(held := request.scope["body"], held.shape.text_bytes):
            return await arun(encode(body, request.scope["caller"]))

    @router.post("/detokenize")
    async def detokenize(body: bodies.DetokenizeBody, request: Request) -> Response:
        request.scope["asked"] = service.asked(vars(body))
        request.scope["models"] = [body.model]
        async with service.tokenizing(request.scope["body"], len(body.tokens)):
            return await arun(decode(body, request.scope["caller"]))

    return router


def _operation_routes(service: GenerationService, responses: ResponseMetrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        service.check_health()
        return Response()

    @router.get("/version")
    def package_version() -> Response:
        return Json({"version": version("multigraft")})

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        client = request.scope["caller"]
        return exposition([*service.metrics.report(client), *responses.report(client)])

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers=_PAGE_HEADERS)

    return router


def _update_routes(service: GenerationService) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: bodies.LoadBody, request: Request) -> Response:
        try:
            await arun(service.models.load(body.lora_name, body.lora_path, body.load_inplace))
        except MultigraftError as error:
            log_event("failure", body.lora_name[:255], reason=f"it was not loaded: {error}"[:1000])
            shown = await to_thread(
                service.models.public, error, request.scope["caller"], (), body.lora_path
            )
            return error_response(shown)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: bodies.UnloadBody) -> Response:
        if await arun(service.models.unload(body.lora_name)):
            return PlainTextResponse(
                f"Success: LoRA adapter {body.lora_name!r} has left memory. --adapter-dir still "
                "serves that name, until its folder is deleted."
            )
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} removed successfully.")

    return router
