"""Keeps responses for `previous_response_id`, within bounds on their bytes and their age."""

import asyncio
import heapq
import sys
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from multigraft.errors import InvalidRequestError
from multigraft.server.capacity.queue import MemoryBound
from multigraft.server.client import Client
from multigraft.server.http.body_limits import MAX_JSON_BYTES
from multigraft.server.openai.responses.items import referred_id, response_id_of
from multigraft.server.settings import ServerSettings
from multigraft.utils import checks

_DEFAULT_BYTES = 256 << 20
_MEMORY_SHARE = 0.1  # of the requests' memory. With this much stored, the largest one still fits.
_RESPONSE_BYTES, _ITEM_BYTES = 1024, 256  # of Python's objects
_SWEEP_SECONDS = 1.0


# The URLs of each item's images, by its id. In the item's JSON each `image_url` is null, so that a
# photo is neither copied nor parsed as it is stored and recalled.
Images = Mapping[str, Sequence[str]]


class StoredResponse(NamedTuple):
    """Only its own turn, as JSON, so that a conversation's memory is linear in its length."""

    id: str
    previous_id: str | None
    head: bytes  # the response without its output
    items: Mapping[str, bytes]  # by id
    inputs: Sequence[str]
    outputs: Sequence[str]
    size: int
    images: Mapping[str, Sequence[str]] = {}


class Recalled(NamedTuple):
    """What a request needs of the store. An ingress sends this to the replica."""

    history: Sequence[bytes] = ()  # the items up to previous_response_id's last output
    referred: Mapping[str, bytes] = {}
    size: int = 0  # of that JSON
    room: int = 0  # the size of the largest response that can be stored
    images: Mapping[str, Sequence[str]] = {}


def stored_size(head: bytes, items: Mapping[str, bytes], images: Images) -> int:
    item_bytes = sum(map(len, items.values())) + _ITEM_BYTES * len(items)
    return _RESPONSE_BYTES + len(head) + item_bytes + image_bytes(images)


def image_bytes(images: Images) -> int:
    return sum(sys.getsizeof(url) for urls in images.values() for url in urls)


@dataclass
class _Owned:
    """The responses of a tenant or a key, from the least recently used, with that use's time."""

    weight: float = 1.0
    size: int = 0
    responses: OrderedDict[str, tuple[StoredResponse, float]] = field(default_factory=OrderedDict)


class ResponseStore:
    """Use it from one event loop only."""

    def __init__(self, settings: ServerSettings, memory: MemoryBound | None = None) -> None:
        """What is stored counts against `memory`."""
        most = int(memory.limit * _MEMORY_SHARE) if memory else None
        if (limit := settings.response_store_bytes) is None:
            limit = min(_DEFAULT_BYTES, most or _DEFAULT_BYTES)
        if most is not None and limit > most:
            expected = f"at most {most:,}, a tenth of --request-memory-bytes; or raise that"
            raise checks.refuse("--response-store-bytes", limit, expected)
        self.size, self._limit, self._seconds = 0, limit, settings.response_store_seconds
        self.has_peers = False  # whether there are other ingresses, which Ray may add at any time
        self._memory, self._is_batch_job = memory, settings.is_batch_job
        self._owners: dict[str, _Owned] = {}
        self._sweep: asyncio.TimerHandle | None = None

    @property
    def why_off(self) -> str | None:
        if self._is_batch_job:
            return "the lines of a batch file run in any order"
        if self.has_peers:
            return "this server has several ingresses, which share no memory"
        return None if self._limit else "--response-store-bytes is 0"

    def put(self, client: Client, response: StoredResponse) -> None:
        if self.why_off or response.size > self._limit or self.get(client, response.id):
            return
        owned = self._owners.setdefault(_owner(client), _Owned())
        owned.weight = client.tenant.weight
        owned.responses[response.id] = response, time.monotonic()
        self._count(owned, response.size)
        self._use(client, self._chain(client, response.id))
        self._evict()
        if not self._sweep:
            self._expire()

    def get(self, client: Client, response_id: str) -> StoredResponse | None:
        owned = None if self.why_off else self._owners.get(_owner(client))
        found = owned.responses.get(response_id) if owned else None
        return found[0] if found else None

    def delete(self, client: Client, response_id: str) -> None:
        self._remove(_owner(client), response_id)

    def recall(self, client: Client, previous_id: object, items: object) -> Recalled:
        """The arguments are the body's fields, which may hold any JSON."""
        history: list[bytes] = []
        images: dict[str, Sequence[str]] = {}
        if previous_id and isinstance(previous_id, str):
            chain = self._chain(client, previous_id)
            if not chain or chain[-1].previous_id:
                what = "an earlier response of its conversation" if chain else "that response"
                raise self._not_found("previous_response_id", what)
            self._use(client, chain)
            for each in reversed(chain):
                history += map(each.items.__getitem__, (*each.inputs, *each.outputs))
                images |= each.images
        referred, size = {}, sum(map(len, history))
        for index, item in enumerate(items if isinstance(items, list) else ()):
            if (item_id := referred_id(item)) is not None:
                response = self.get(client, response_id_of(item_id))
                if not response or item_id not in response.items:
                    raise self._not_found(f"input[{index}].id", "that item")
                self._use(client, [response])
                referred[item_id] = response.items[item_id]
                size += len(referred[item_id])
                if item_id in response.images:
                    images[item_id] = response.images[item_id]
        if size > MAX_JSON_BYTES:
            raise too_long(size)
        return Recalled(history, referred, size, 0 if self.why_off else self._limit, images)

    def absence(self, what: str) -> str:
        """The same words for another tenant's id as for one that never was."""
        if self.why_off:
            return f"no response is stored, since {self.why_off}"
        return (
            f"{what} is not stored: it had store=false, was deleted, was unused for "
            f"--response-store-seconds, was evicted to keep within --response-store-bytes, "
            "or came before a restart"
        )

    def _not_found(self, name: str, what: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{name} was not found; {self.absence(what)}; send the whole conversation in input"
        )

    def _chain(self, client: Client, last_id: str | None) -> list[StoredResponse]:
        """A response and those before it, from the last, as far as they are stored."""
        chain = []
        while last_id and (response := self.get(client, last_id)):
            chain.append(response)
            last_id = response.previous_id
        return chain

    def _use(self, client: Client, chain: Sequence[StoredResponse]) -> None:
        """A conversation's start is used last, so it outlives the responses that need it."""
        responses, now = self._owners[_owner(client)].responses, time.monotonic()
        for response in chain:
            responses[response.id] = response, now
            responses.move_to_end(response.id)

    def _evict(self) -> None:
        """Take from the owner with the most for its weight, who is always over its fair share."""
        if self.size <= self._limit:
            return
        largest = [(-owned.size / owned.weight, name) for name, owned in self._owners.items()]
        heapq.heapify(largest)
        while self.size > self._limit:
            owned = self._owners[name := heapq.heappop(largest)[1]]
            self._remove(name, next(iter(owned.responses)))
            if owned.responses:
                heapq.heappush(largest, (-owned.size / owned.weight, name))

    def _expire(self) -> None:
        oldest = time.monotonic() - self._seconds
        for name, owned in [*self._owners.items()]:
            while (first := next(iter(owned.responses.values()), None)) and first[1] <= oldest:
                self._remove(name, first[0].id)
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(_SWEEP_SECONDS, self._expire) if self._owners else None

    def _remove(self, owner: str, response_id: str) -> None:
        owned = self._owners[owner]
        self._count(owned, -owned.responses.pop(response_id)[0].size)
        if not owned.responses:
            del self._owners[owner]

    def _count(self, owned: _Owned, num_bytes: int) -> None:
        owned.size += num_bytes
        self.size += num_bytes
        if self._memory:
            self._memory.add_unowned(num_bytes)


def too_long(size: int, limit: int = MAX_JSON_BYTES) -> InvalidRequestError:
    return InvalidRequestError(
        f"input has {size:,} bytes with the stored items that it continues or refers to, and the "
        f"limit is {limit:,}; start a shorter conversation"
    )


def _owner(client: Client) -> str:
    """A tenant's keys share its responses, so that a key can be rotated."""
    return client.tenant.name or client.key_digest
