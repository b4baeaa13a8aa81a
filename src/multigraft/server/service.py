"""Takes an HTTP request through the engine, within the bound on the queue."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from typing import Any, cast

from jinja2 import TemplateSyntaxError

from multigraft.engine.engine import Engine
from multigraft.engine.handle import RequestHandle
from multigraft.engine.inputs import ProcessedRequest, RawRequest
from multigraft.engine.output_queue import IndexedOutput
from multigraft.errors import InvalidRequestError, MultigraftError, OverloadedError
from multigraft.lora.history.pins import split_pin
from multigraft.server.capacity import heap
from multigraft.server.capacity.footprint import (
    Footprint,
    GenerationFootprint,
    chat_size,
    reading_bytes,
    tokenizing_bytes,
)
from multigraft.server.capacity.queue import MemoryBound, SampleBound
from multigraft.server.capacity.turns import Lines, Pacer, Turns
from multigraft.server.client import Client
from multigraft.server.generation.builder import GenerationBuilder, ResponseBuilder
from multigraft.server.generation.image_parts import NO_IMAGES, SentImages
from multigraft.server.http.body_limits import Body
from multigraft.server.models import Models
from multigraft.server.openai.bodies import ChatBody, CompletionBody
from multigraft.server.openai.chat import ChatCompletionBuilder
from multigraft.server.openai.completions import CompletionBuilder
from multigraft.server.pooling.builders import PoolingBuilder
from multigraft.server.pooling.footprint import PoolingFootprint
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.asked import read_asked
from multigraft.server.telemetry.metrics.report import Metrics
from multigraft.server.telemetry.record import Asked
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils.deferred import Deferred, arun

_WATCHDOG_SECONDS = 0.25
_TRIM_BYTES = 32 << 20
_FRAME_SECONDS = 0.02  # No screen shows chunks faster, and each takes time from the steps.
# How many of a tenant's requests are tokenized at once, by the bytes of text that they must exceed.
# The others wait with no memory reserved for it. A huge text never holds up one that is only long.
_TOKENIZED_AT_ONCE = {256 << 10: 1, 16 << 10: 2, 1 << 10: 4}
_FETCHING_AT_ONCE = 8  # of a tenant's requests
_HUGE_SHARE = 1 / 16  # of the memory. A text that takes more is huge, whatever its length.
_PROMPT_BYTES = 256  # Checking one more prompt takes about as long as tokenizing this much.


class GenerationService:
    """Call every method from one event loop."""

    def __init__(
        self, engine: Engine, settings: ServerSettings, models: Models | None = None
    ) -> None:
        if settings.chat_template:
            _check_syntax(settings.chat_template, engine.tokenizer)
        self.engine, self.settings = engine, settings
        engine.set_min_stream_interval(_FRAME_SECONDS)
        self.models = models or Models(engine, settings)
        self.metrics = Metrics(engine, self.models.base_names[0])
        self._deadline = math.inf  # for requests to finish, once the server is closing
        self.memory = MemoryBound(engine.request_budget_bytes)
        self.writing = Turns()  # at making the JSON of long responses
        self._pacer = Pacer()
        self._samples, self._tokenizing = SampleBound(settings.max_num_queued_reqs), Lines()
        self._handles: set[RequestHandle] = set()

    def check_health(self) -> None:
        self.engine.check_health()
        if self._deadline < math.inf:
            raise OverloadedError("the server is closing")

    def check_room(self, client: Client) -> None:
        self._samples.check(client)

    @property
    def num_requests(self) -> int:
        return self._samples.num_requests

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the others this long."""
        self._deadline = time.monotonic() + seconds

    async def watchdog(self) -> None:
        """End the requests that cannot finish, which a stalled engine could not do.

        Also return to the system the memory that requests have freed.
        """
        heap.free_large_blocks_at_once()
        trimmed_at = 0
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            if self.memory.num_freed - trimmed_at > _TRIM_BYTES:
                trimmed_at = self.memory.num_freed
                await asyncio.to_thread(heap.trim)
            try:
                self.engine.check_health()
                if time.monotonic() > self._deadline:
                    raise OverloadedError("the server closed before the request had finished")
            except MultigraftError as error:
                while self._handles:
                    self._handles.pop().fail(type(error)(*error.args))

    def asked(self, fields: Mapping[str, Any]) -> Asked:
        length = self.settings.max_log_len if self.settings.logs_prompts else 0
        return read_asked(fields, self.models.base_names, length)

    def response_builder(self, body: CompletionBody | ChatBody) -> ResponseBuilder:
        model = body.model or self.models.base_names[0]
        if isinstance(body, CompletionBody):
            return CompletionBuilder(body, model, self.engine, self.settings.chat)
        return ChatCompletionBuilder(body, model, self.engine, self.settings)

    @asynccontextmanager
    async def tokenizing(
        self, body: Body, longest: int, num_prompts: int = 1, images: SentImages = NO_IMAGES
    ) -> AsyncIterator[None]:
        """Wait for a turn to tokenize a body's texts, and reserve the memory for the longest."""
        size = longest + (num_prompts - 1) * max(longest, _PROMPT_BYTES)
        if tokenizing_bytes(longest) > self.memory.limit * _HUGE_SHARE:
            size += max(_TOKENIZED_AT_ONCE)
        floor = next((floor for floor in _TOKENIZED_AT_ONCE if size > floor), None)
        fetches = images.num_fetched > 0  # A slow host holds up no request that fetches nothing.
        key = body.memory.client.tenant.name, floor, fetches
        width = _TOKENIZED_AT_ONCE[floor] if floor else _FETCHING_AT_ONCE
        async with self._tokenizing.of(key, width) if floor or fetches else nullcontext():
            image_bytes = reading_bytes(images, self.memory.limit)
            body.memory.resize(text=tokenizing_bytes(longest), images=image_bytes)
            try:
                yield
            finally:
                body.memory.resize(text=0, images=0)

    def tokenizing_chat(self, body: Body, messages: object) -> AbstractAsyncContextManager[None]:
        text_bytes, images = chat_size(body, messages)
        return self.tokenizing(body, text_bytes, images=images)

    async def deltas(
        self, builder: ResponseBuilder, body: Body, asked: Asked
    ) -> AsyncGenerator[IndexedOutput, None]:
        self.check_health()
        client = body.memory.client
        with self._samples.hold(client, builder.num_samples):
            footprint = self._footprint(builder, body)
            handle = await self._admit(builder, body, footprint)
            self._handles.add(handle)
            adapters = asked.adapters = [*dict.fromkeys(map(self._unpinned, asked.names))]
            tenant, counts = client.tenant.name, handle.token_counts
            try:
                with self.metrics.watching(builder, tenant, adapters, counts) as observe:
                    async with aclosing(handle.aoutputs()) as outputs:
                        async for output in outputs:
                            observe(*output)
                            builder.bill.note(output[1])
                            if client.share < 1:
                                await self._pacer.wait(tenant)
                            footprint.add_output(output[1])
                            yield output
            finally:
                self._handles.discard(handle)

    def _footprint(self, builder: ResponseBuilder, body: Body) -> Footprint:
        if isinstance(builder, GenerationBuilder):
            return GenerationFootprint(builder, body, self.engine)
        is_held_whole = self.settings.is_replica or self.settings.is_batch_job
        return PoolingFootprint(cast("PoolingBuilder", builder), body, self.engine, is_held_whole)

    def _unpinned(self, model: str) -> str:
        """An adapter whose own name ends like a digest keeps that name."""
        name, prefix = split_pin(model)
        return model if prefix and self.engine.adapter_paths(model) else name

    async def _admit(
        self, builder: ResponseBuilder, body: Body, footprint: Footprint
    ) -> RequestHandle:
        def on_processed(processed: ProcessedRequest) -> None:
            footprint.add_prompt(processed)
            builder.prepare(processed)

        start = self._start(builder, body.memory.client)
        if footprint.is_small:  # One trip to a worker thread is enough.
            handle = await arun(_processed(start, on_processed))
        else:
            handle = await arun(start)  # A slow adapter holds no turn.
            handle.on_processed = on_processed
            sizes = footprint.longest_text, len(builder.prompts), footprint.images
            async with self.tokenizing(body, *sizes):
                await arun(handle.process())
        footprint.reserve_outputs()
        return handle

    def _start(self, builder: ResponseBuilder, client: Client) -> Deferred[RequestHandle]:
        body = builder.body
        adapter = yield from self.models.choose(client, body.model, body.lora_weights)
        resolved = yield from self.engine.resolve_adapters(adapter)
        builder.check(self.engine, resolved)
        options = body.tokenize_options()
        body.cache_salt = None  # `options` has it, and it may be long.
        if client.key_digest:  # Otherwise `cached_tokens` would show what another key has sent.
            options = options._replace(cache_salt=client.key_digest + (options.cache_salt or ""))
        shared = builder.params, adapter, options, builder.markers, resolved
        origin = client.tenant, body.priority or 0, builder.arrival_time
        requests = [
            RawRequest(f"{builder.bill.id}-{index}", prompt, *shared, *origin, is_compact=True)
            for index, prompt in enumerate(builder.prompts)
        ]
        requests = yield from builder.planned(self.engine, requests)
        caller = self if self.settings.is_batch_job else None
        handle = self.engine.generate(requests, streaming=True, caller=caller)
        builder.tokenizers = handle.tokenizers
        return handle


def _processed(
    start: Deferred[RequestHandle], on_processed: Callable[[ProcessedRequest], None]
) -> Deferred[RequestHandle]:
    handle = yield from start
    handle.on_processed = on_processed
    yield from handle.process()
    return handle


def _check_syntax(template: str, tokenizer: Tokenizer) -> None:
    try:
        tokenizer.render_chat([{"role": "user", "content": "Hi"}], chat_template=template)
    except InvalidRequestError as error:  # A sound template may still refuse this chat.
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise InvalidRequestError(
                f"--chat-template is not valid Jinja, at line {cause.lineno}: {cause.message}"
            ) from error
