"""The routes of the Responses API."""

from functools import partial
from operator import setitem

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from multigraft.errors import MultigraftError
from multigraft.server.client import Client
from multigraft.server.errors import Json
from multigraft.server.generation.response import GenerationResponse
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.http.body_limits import BodyRoute, forget_body
from multigraft.server.http.request_id import sent_id
from multigraft.server.openai.responses.body import ResponsesBody
from multigraft.server.openai.responses.builder import ResponsesBuilder
from multigraft.server.openai.responses.request import ResponsesRequest, read_request
from multigraft.server.openai.responses.store import ResponseStore
from multigraft.server.openai.responses.stored_routes import COUNT_PATH, CREATE_PATH, stored_routes
from multigraft.server.openai.responses.truncation import truncate
from multigraft.server.service import GenerationService
from multigraft.utils.deferred import Deferred, arun


def responses_routes(service: GenerationService) -> APIRouter:
    router, engine, settings = APIRouter(route_class=BodyRoute), service.engine, service.settings
    # Under replicas the ingress has the store, and the scope carries items to and from it.
    store = None if settings.is_replica else ResponseStore(settings, service.memory)

    async def read(body: ResponsesBody, request: Request) -> ResponsesRequest:
        scope = request.scope
        scope["asked"] = service.asked(vars(body))
        scope["models"] = body.lora_weights or [body.model]  # for an error's message
        if label := sent_id(scope, getattr(body, "request_id", None)):
            scope["request_id"] = label
        if body.return_tokens_as_token_ids is None:
            body.return_tokens_as_token_ids = settings.chat.return_tokens_as_token_ids
        forget_body(request)
        if store:
            recalled = store.recall(scope["caller"], body.previous_response_id, body.input)
        else:
            recalled = scope.pop("recalled")
        return await read_request(body, recalled, scope["body"])

    def turn_of(given: ResponsesRequest) -> ChatTurn:
        body = given.body.chat_body(given.conversation.messages)
        return ChatTurn(body, engine, settings, splits_reasoning=True)

    def fit(given: ResponsesRequest, client: Client, counts: bool) -> Deferred[int]:
        """Truncate the conversation if the body says so, and perhaps count its tokens."""
        body, tenant = given.body, client.tenant
        try:
            adapter = yield from service.models.choose(client, body.model, body.lora_weights)
            if not counts:
                engine.require_generation((yield from engine.resolve_adapters(adapter)))
            if body.truncation == "auto":
                yield from truncate(turn_of(given), given.conversation, engine, adapter, tenant)
            if not counts:
                return 0
            turn = turn_of(given)
            _ = turn.tools  # which checks them
            found = yield from engine.tokenize(turn.chat, adapter, body.add_special_tokens, tenant)
        except MultigraftError as error:
            error.args = (given.conversation.in_own_names(str(error)),)
            raise
        return len(found[0])

    @router.post(CREATE_PATH)
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        given = await read(body, request)
        client, held = request.scope["caller"], request.scope["body"]
        if body.truncation == "auto":
            async with service.tokenizing_chat(held, given.conversation.messages):
                await arun(fit(given, client, counts=False))
        keep = partial(store.put, client) if store else partial(setitem, request.scope, "to_store")
        model = body.model or service.models.base_names[0]
        return GenerationResponse(service, ResponsesBuilder(given, turn_of(given), model, keep))

    @router.post(COUNT_PATH)
    async def count_input_tokens(body: ResponsesBody, request: Request) -> Response:
        body.store = False
        given = await read(body, request)
        async with service.tokenizing_chat(request.scope["body"], given.conversation.messages):
            num_tokens = await arun(fit(given, request.scope["caller"], counts=True))
        return Json({"object": "response.input_tokens", "input_tokens": num_tokens})

    if store:
        router.include_router(stored_routes(store))
    return router
