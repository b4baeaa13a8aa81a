"""The routes that list, describe, load and unload models."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from multigraft.errors import MultigraftError
from multigraft.lora.events import log_event
from multigraft.server.anthropic.models import model_info
from multigraft.server.errors import Json, error_response
from multigraft.server.openai import bodies
from multigraft.server.service import GenerationService
from multigraft.utils.deferred import arun
from multigraft.utils.tenant_threads import to_thread


def model_routes(service: GenerationService) -> APIRouter:
    router, context = APIRouter(), service.engine.max_model_len

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        cards = await arun(service.models.cards(request.scope["caller"]))
        shown = (model_info(card, request.headers, context) for card in cards)
        return await to_thread(lambda: Json({"object": "list", "data": [*shown]}))

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str, request: Request) -> Response:
        if not model:
            return await models(request)
        request.scope["models"] = [model]  # for an error's message
        card = await arun(service.models.card(request.scope["caller"], model))
        return Json(model_info(card, request.headers, context))

    return router


def update_routes(service: GenerationService) -> APIRouter:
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
