"""The HTTP routes. FastAPI runs a route that is not async on a worker thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from multigraft.errors import MultigraftError
from multigraft.server.anthropic.routes import COUNT_TOKENS_PATH, messages_routes
from multigraft.server.client import Client
from multigraft.server.errors import Json, error_response
from multigraft.server.generation.response import GenerationResponse, accept, labelled
from multigraft.server.http.body_limits import BodyRoute
from multigraft.server.http.edge import with_edge
from multigraft.server.http.middleware import QUEUED_PATHS, AdmissionMiddleware
from multigraft.server.http.page import add_page
from multigraft.server.http.probes import probe_routes
from multigraft.server.http.routing import routed_path
from multigraft.server.model_routes import model_routes, update_routes
from multigraft.server.openai import bodies
from multigraft.server.openai.generate import GenerateBody, GenerateBuilder
from multigraft.server.openai.invocations import INVOCATIONS_PATH, Invocation, adapter_in_header
from multigraft.server.openai.responses.routes import responses_routes
from multigraft.server.openai.responses.stored_routes import COUNT_PATH
from multigraft.server.pooling.bodies import PoolingBody
from multigraft.server.pooling.routes import pooling_response, pooling_routes
from multigraft.server.rollouts.routes import Rollouts
from multigraft.server.service import GenerationService
from multigraft.server.telemetry.asked import find_adapters
from multigraft.server.telemetry.metrics.report import exposition
from multigraft.server.telemetry.metrics.responses import ResponseMetrics
from multigraft.server.telemetry.recorder import Recorder
from multigraft.server.telemetry.sinks import open_sinks
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred, arun

_MODEL_PATHS = (*QUEUED_PATHS, COUNT_PATH, COUNT_TOKENS_PATH, "/tokenize", "/detokenize")


def build_app(service: GenerationService) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watchdog = asyncio.create_task(service.watchdog())
        yield
        watchdog.cancel()

    http = service.settings.http
    app = FastAPI(
        title="multigraft",
        openapi_url="/openapi.json" if http.has_schema else None,
        servers=[{"url": http.root_path}] if http.root_path else None,
        docs_url=None,  # FastAPI's own pages load their scripts from elsewhere.
        redoc_url=None,
        lifespan=lifespan,
    )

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
    for routes in (
        _generation_routes,
        responses_routes,
        messages_routes,
        pooling_routes,
        _text_routes,
        model_routes,
    ):
        app.include_router(routes(service))
    app.include_router(_operation_routes(service, responses))
    if service.settings.allows_updates:
        app.include_router(update_routes(service))
    if adapter_dir := service.models.adapter_dir:
        app.include_router(Rollouts(service, adapter_dir).router())
    add_page(app)
    # Refusing a flood outside FastAPI's own middleware leaves more CPU time for the engine.
    recorder = Recorder(
        AdmissionMiddleware(app, service.settings, service.check_room, service.memory),
        [responses.add, *open_sinks(service.settings)],
    )
    return with_edge(recorder, service.settings)


def _generation_routes(service: GenerationService) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    def respond(body: bodies.CompletionBody | bodies.ChatBody, request: Request) -> Response:
        accept(service, body, request)
        return labelled(service, service.response_builder(body), request.scope)

    @router.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, request: Request) -> Response:
        return respond(body, request)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: bodies.ChatBody, request: Request) -> Response:
        return respond(body, request)

    @router.post(INVOCATIONS_PATH)
    async def invocations(body: Invocation, request: Request) -> Response:
        body.model = adapter_in_header(request.scope) or body.model
        if isinstance(body, PoolingBody):
            return pooling_response(service, body, request)
        return respond(body, request)

    if service.settings.has_generate_route:

        @router.post("/generate")
        async def generate(body: GenerateBody, request: Request) -> Response:
            accept(service, body, request)
            return GenerationResponse(
                service, GenerateBuilder(body, body.model or service.models.base_names[0])
            )

    return router


def _text_routes(service: GenerationService) -> APIRouter:
    router, engine = APIRouter(route_class=BodyRoute), service.engine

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
        messages = body.messages if isinstance(body, bodies.TokenizeChat) else ()
        async with service.tokenizing_chat(request.scope["body"], messages):
            return await arun(encode(body, request.scope["caller"]))

    @router.post("/detokenize")
    async def detokenize(body: bodies.DetokenizeBody, request: Request) -> Response:
        request.scope["asked"] = service.asked(vars(body))
        request.scope["models"] = [body.model]
        async with service.tokenizing(request.scope["body"], len(body.tokens)):
            return await arun(decode(body, request.scope["caller"]))

    if service.settings.chat.enable_tokenizer_info_endpoint:

        @router.get("/tokenizer_info")
        def tokenizer_info() -> Response:
            config, template = engine.tokenizer.config(), service.settings.chat_template
            return Json(config | {"chat_template": template} if template else config)

    return router


def _operation_routes(service: GenerationService, responses: ResponseMetrics) -> APIRouter:
    async def check_health() -> None:
        service.check_health()

    router = probe_routes(check_health, lambda: service.num_requests)

    @router.get("/version")
    def package_version() -> Response:
        return Json({"version": version("multigraft")})

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        client = request.scope["caller"]
        return exposition([*service.metrics.report(client), *responses.report(client)])

    return router
