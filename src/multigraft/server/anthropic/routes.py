"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from multigraft.server.anthropic.bodies import CountBody, MessagesBody
from multigraft.server.anthropic.message import MessageBuilder
from multigraft.server.anthropic.request import MessagesRequest
from multigraft.server.client import Client
from multigraft.server.errors import Json
from multigraft.server.generation.response import GenerationResponse
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.http.body_limits import BodyRoute, forget_body
from multigraft.server.http.request_id import sent_id
from multigraft.server.service import GenerationService
from multigraft.utils.deferred import Deferred, arun
from multigraft.utils.tenant_threads import to_thread

COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
_FEW_VALUES = 2048  # Translating a smaller body is faster than handing it to a thread.


def messages_routes(service: GenerationService) -> APIRouter:
    router, engine = APIRouter(route_class=BodyRoute), service.engine

    async def accept(body: MessagesBody, request: Request) -> tuple[MessagesRequest, ChatTurn]:
        request.scope["asked"] = service.asked(vars(body))
        if label := sent_id(request.scope, getattr(body, "request_id", None)):
            request.scope["request_id"] = label
        forget_body(request)
        shape = request.scope["body"].shape
        is_small = shape.num_values <= _FEW_VALUES and not shape.base64_bytes
        asked = MessagesRequest(body) if is_small else await to_thread(MessagesRequest, body)
        return asked, ChatTurn(asked.chat, engine, service.settings, splits_reasoning=True)

    def count(turn: ChatTurn, client: Client) -> Deferred[Json]:
        body = turn.body
        adapter = yield from service.models.choose(client, body.model, body.lora_weights)
        _ = turn.tools  # A tool that /v1/messages refuses is refused here too.
        tokens, _ = yield from engine.tokenize(
            turn.chat, adapter, body.add_special_tokens, client.tenant
        )
        return Json({"input_tokens": len(tokens)})

    @router.post("/v1/messages")
    async def messages(body: MessagesBody, request: Request) -> Response:
        model = body.model or service.models.base_names[0]
        builder = MessageBuilder(*await accept(body, request), model, engine.max_model_len)
        return GenerationResponse(service, builder)

    @router.post(COUNT_TOKENS_PATH)
    async def count_tokens(body: CountBody, request: Request) -> Response:
        request.scope["models"] = body.lora_weights or [body.model]  # for an error's message
        asked, turn = await accept(body, request)
        try:
            async with service.tokenizing_chat(request.scope["body"], turn.chat.messages):
                return await arun(count(turn, request.scope["caller"]))
        except Exception as error:
            asked.reword(error)
            raise

    return router
