"""The routes that read and delete stored responses. Under replicas, the ingress has them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope, Send

from multigraft.server.errors import Json, to_json
from multigraft.server.http.routing import routed_path
from multigraft.server.openai.responses.store import ResponseStore, StoredResponse
from multigraft.utils import checks

CREATE_PATH, COUNT_PATH = "/v1/responses", "/v1/responses/input_tokens"
_ONE_PATH = "/v1/responses/resp_{key}"  # With its prefix, an id is never taken for `input_tokens`.


def stored_routes(store: ResponseStore) -> APIRouter:
    router = APIRouter()

    def find(key: str, request: Request) -> StoredResponse:
        if response := store.get(request.scope["caller"], f"resp_{key}"):
            return response
        raise HTTPException(404, store.absence("that response"))

    @router.get(_ONE_PATH)
    async def retrieve_response(key: str, request: Request, stream: bool = False) -> Response:
        if stream:
            raise checks.refuse("stream", stream, "false, since a stream's events are not kept")
        response = find(key, request)
        return _with_items(request, response.head, b"output", response, [*response.outputs])

    @router.delete(_ONE_PATH)
    async def delete_response(key: str, request: Request) -> Response:
        store.delete(request.scope["caller"], response_id := find(key, request).id)
        return Json({"id": response_id, "object": "response", "deleted": True})

    @router.get(f"{_ONE_PATH}/input_items")
    async def input_items(
        key: str,
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        response = find(key, request)
        ids = [*response.inputs][:: 1 if order == "asc" else -1]
        if after is not None and after not in ids:
            raise checks.refuse("after", after, "the id of one of the response's input items")
        rest = ids[0 if after is None else ids.index(after) + 1 :]
        page = rest[:limit]
        ends = {"first_id": page[0] if page else "", "last_id": page[-1] if page else ""}
        head = to_json({"object": "list", "has_more": len(rest) > limit} | ends)
        return _with_items(request, head, b"data", response, page)

    return router


def _with_items(
    request: Request, head: bytes, key: bytes, response: StoredResponse, ids: list[str]
) -> Response:
    items = [response.items[each] for each in ids]
    # A client that never reads holds this copy, and the socket's buffer holds another.
    request.scope["body"].memory.resize(outputs=2 * (len(head) + sum(map(len, items))))
    content = b'%b,"%b":[%b]}' % (head[:-1], key, b",".join(items))
    return Response(content, media_type="application/json")


def relaying(store: ResponseStore, scope: Scope, fields: dict[str, object], send: Send) -> Send:
    """For an ingress: give the replica what it needs of the store, and store what it returns."""
    if scope["method"] != "POST" or routed_path(scope) not in (CREATE_PATH, COUNT_PATH):
        return send
    client = scope["caller"]
    recalled = store.recall(client, fields.get("previous_response_id"), fields.get("input"))
    scope["body"].memory.resize(conversation=recalled.size)
    scope["recalled"] = recalled

    async def store_and_send(message: Message) -> None:
        if response := scope.pop("to_store", None):  # before the client can hear of it
            store.put(client, response)
        await send(message)

    return store_and_send
