"""One request, with the stored items that it continues or refers to, as a chat."""

import json
import uuid
from collections.abc import Iterator

from multigraft.errors import InvalidRequestError
from multigraft.server.generation.builder import Object
from multigraft.server.http.body_limits import (
    MAX_BODY_BYTES,
    MAX_JSON_BYTES,
    Body,
    Shape,
    check_shape,
)
from multigraft.server.openai.responses.body import ResponsesBody
from multigraft.server.openai.responses.items import (
    Messages,
    checked_item,
    image_parts,
    item_id,
    referred_id,
)
from multigraft.server.openai.responses.store import Images, Recalled, image_bytes, too_long
from multigraft.utils.json_shape import JsonShape, JsonTooLargeError
from multigraft.utils.tenant_threads import to_thread, work_for

_SHORT_BYTES = 16 << 10  # Translating less is faster than handing it to a thread.
_CHECKING_COPIES, _MAX_ECHOED_BYTES = 6, 4 << 20
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def compact_json(value: Object) -> bytes:
    """A lone surrogate gets JSON's escape."""
    return _encode(value).encode(errors="backslashreplace")


class ResponsesRequest:
    def __init__(self, body: ResponsesBody, recalled: Recalled) -> None:
        self.body, self.id = body, f"resp_{uuid.uuid4().hex}"
        self.is_stored = recalled.room > 0 and body.store is not False
        self.inputs: dict[str, bytes] = {}  # by id, for the store
        self.images: dict[str, list[str]] = {}
        self.recalled_chars = 0  # of stored images, each time that one is in the conversation
        self.conversation, self.echoed = Messages(), body.echoed()
        _check_echoed(self.echoed)
        if body.instructions:
            system = checked_item({"role": "system", "content": body.instructions}, "instructions")
            self.conversation.add(system, "instructions")
        for data in recalled.history:
            self.conversation.add(self._recall(data, recalled.images), "previous_response_id")
        for number, (item, field) in enumerate(self._inputs(recalled)):
            self.conversation.add(item, field)
            if self.is_stored:
                self._keep(item, item_id(self.id, item["type"], number))
        if image_bytes(self.images) > recalled.room:  # The response then says that it is not kept.
            self.is_stored, self.inputs, self.images = False, {}, {}
        if not self.conversation.messages:
            raise InvalidRequestError("input is missing or empty; send a string or a list of items")

    def _inputs(self, recalled: Recalled) -> Iterator[tuple[Object, str]]:
        if isinstance(items := self.body.input, str):
            yield checked_item({"role": "user", "content": items}, "input"), "input"
            return
        for index, item in enumerate(items or ()):
            stored, field = recalled.referred.get(referred_id(item) or ""), f"input[{index}]"
            given = self._recall(stored, recalled.images) if stored else item
            # A stream's broken call has no valid arguments, and its text follows it as a message.
            if (given.get("type"), given.get("status")) != ("function_call", "incomplete"):
                yield checked_item(given, field), field

    def _recall(self, data: bytes, images: Images) -> Object:
        item: Object = json.loads(data)
        for part, url in zip(image_parts(item), images.get(item["id"], ()), strict=True):
            part["image_url"] = url
            self.recalled_chars += len(url)
        return item

    def _keep(self, item: Object, own_id: str) -> None:
        for part in image_parts(item):
            self.images.setdefault(own_id, []).append(part["image_url"])
            part["image_url"] = None
        self.inputs[own_id] = compact_json(item | {"id": own_id, "status": "completed"})


async def read_request(body: ResponsesBody, recalled: Recalled, held: Body) -> ResponsesRequest:
    """Stored items count towards the body's limits and its memory, as if they had been sent."""
    if recalled.size:
        if (size := held.shape.text_bytes + recalled.size) > MAX_JSON_BYTES:
            raise too_long(size)
        work_for(held.memory.client.tenant.name, size)
        held.memory.resize(conversation=_CHECKING_COPIES * recalled.size)
        held.shape = await to_thread(_joined_shape, held.shape, body, recalled)
    size = held.shape._replace(base64_bytes=0).parsed_bytes()  # No image is copied.
    held.memory.resize(conversation=size + image_bytes(recalled.images))
    if size > _SHORT_BYTES:
        request = await to_thread(ResponsesRequest, body, recalled)
    else:
        request = ResponsesRequest(body, recalled)
    held.shape = held.shape._replace(base64_bytes=held.shape.base64_bytes + request.recalled_chars)
    if (total := held.shape.text_bytes + held.shape.base64_bytes) > MAX_BODY_BYTES:
        raise too_long(total, MAX_BODY_BYTES)
    size += sum(map(len, request.inputs.values()))
    held.memory.resize(conversation=size + image_bytes(recalled.images))
    return request


def _check_echoed(fields: Object) -> None:
    """A stream repeats these three times, and each is written while other streams wait."""
    if (size := len(compact_json(fields))) > _MAX_ECHOED_BYTES:
        largest = max(fields, key=lambda name: len(_encode(fields[name])))
        raise InvalidRequestError(
            f"{largest} is too long: the fields that a response repeats have {size:,} bytes, and "
            f"the limit is {_MAX_ECHOED_BYTES:,}; shorten it"
        )


def _joined_shape(own: Shape, body: ResponsesBody, recalled: Recalled) -> Shape:
    ids = map(referred_id, body.input if isinstance(body.input, list) else ())
    data = b",".join(
        [*recalled.history, *(recalled.referred[each] for each in ids if each is not None)]
    )
    counts = JsonShape()
    counts.num_values, counts.num_parts = own.num_values, own.num_parts
    try:
        counts.add(data)
    except JsonTooLargeError as error:
        raise InvalidRequestError(
            f"input, with the stored items that it continues or refers to, {error}; "
            "start a shorter conversation"
        ) from None
    added = check_shape(data)
    char_bytes = max(own.char_bytes, added.char_bytes)
    text_bytes = own.text_bytes + added.text_bytes
    return Shape(text_bytes, char_bytes, counts.num_values, counts.num_parts, own.base64_bytes)
