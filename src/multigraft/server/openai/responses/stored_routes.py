"""The routes that read and delete stored responses. Under replicas, the ingress has them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope, Send

from multigraft.server.errors import Json, to_json
from multigraft.server.http.routing import routed_path
from multigraft.server.openai.responses.store import (
    Images,
    ResponseStore,
    StoredResponse,
    image_bytes,
)
from multigraft.utils import checks
from multigraft.utils.tenant_threads import to_thread

CREATE_PATH, COUNT_PATH = "/v1/responses", "/v1/responses/input_tokens"
_ONE_PATH = "/v1/responses/resp_{key}"  # With its prefix, an id is never taken for `input_tokens`.
_IMAGE_URLS = "message.input_image.image_url"
_PIECE_CHARS = 1 << 19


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
        return await _with_items(request, response.head, b"output", response, response.outputs, {})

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
        query = request.query_params
        has_urls = _IMAGE_URLS in (*query.getlist("include"), *query.getlist("include[]"))
        images = {
            each: response.images[each] for each in page if has_urls and each in response.images
        }
        return await _with_items(request, head, b"data", response, page, images)

    return router


async def _with_items(
    request: Request,
    head: bytes,
    key: bytes,
    response: StoredResponse,
    ids: Sequence[str],
    images: Images,
) -> Response:
    size = len(head) + sum(len(response.items[each]) for each in ids) + image_bytes(images)
    # A client that never reads holds this copy, and the socket's buffer holds another.
    request.scope["body"].memory.resize(outputs=2 * size)

    def pieces() -> Iterator[bytes]:
        yield b'%b,"%b":[' % (head[:-1], key)
        for index, each in enumerate(ids):
            yield b"," if index else b""
            yield from _with_urls(response.items[each], images.get(each, ()))
        yield b"]}"

    content = await to_thread(b"".join, pieces()) if images else b"".join(pieces())
    return Response(content, media_type="application/json")


def _with_urls(item: bytes, urls: Sequence[str]) -> Iterator[bytes]:
    """A URL is written a piece at a time, since the encoder holds the GIL."""
    first, *rest = item.split(b'"image_url":null', len(urls))
    yield first
    for url, after in zip(urls, rest, strict=True):
        yield b'"image_url":"'
        for at in range(0, len(url), _PIECE_CHARS):
            yield to_json(url[at : at + _PIECE_CHARS])[1:-1]
        yield b'"' + after


def relaying(store: ResponseStore, scope: Scope, fields: dict[str, object], send: Send) -> Send:
    """For an ingress: give the replica what it needs of the store, and store what it returns."""
    if scope["method"] != "POST" or routed_path(scope) not in (CREATE_PATH, COUNT_PATH):
        return send
    client = scope["caller"]
    recalled = store.recall(client, fields.get("previous_response_id"), fields.get("input"))
    scope["body"].memory.resize(conversation=recalled.size + image_bytes(recalled.images))
    scope["recalled"] = recalled

    async def store_and_send(message: Message) -> None:
        if response := scope.pop("to_store", None):  # before the client can hear of it
            store.put(client, response)
        await send(message)

    return store_and_send
