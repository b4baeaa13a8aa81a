"""Takes an HTTP request through the engine, within the bound on the queue."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jinja2 import TemplateSyntaxError

from multigraft.api.outputs import RequestOutput
from multigraft.engine.engine import Engine
from multigraft.engine.handle import RequestHandle
from multigraft.engine.inputs import RawRequest
from multigraft.engine.output_queue import IndexedOutput
from multigraft.errors import InvalidRequestError, MultigraftError, OverloadedError
from multigraft.server.client import Client
from multigraft.server.metrics import Metrics
from multigraft.server.models import Models
from multigraft.server.openai.bodies import ChatBody, CompletionBody
from multigraft.server.openai.chat import ChatCompletionBuilder
from multigraft.server.openai.completions import CompletionBuilder
from multigraft.server.openai.serving import Object, ResponseBuilder
from multigraft.server.settings import ServerSettings
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils.deferred import Deferred, arun

_WATCHDOG_SECONDS = 0.25
_FRAME_SECONDS = 0.02  # No screen shows chunks faster, and each takes time from the steps.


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
        self._num_samples = 0  # waiting or running
        self._handles: set[RequestHandle] = set()

    def check_health(self) -> None:
        self.engine.check_health()
        if self._deadline < math.inf:
            raise OverloadedError("the server is closing")

    def check_room(self, client: Client, count: int = 1) -> None:
        limit = self.settings.max_num_queued_reqs
        # A request that is past the limit by itself runs alone, or it could never run.
        if self._num_samples and self._num_samples + count > limit:
            raise OverloadedError(
                f"{self._num_samples:,} samples are waiting or running, with no room for {count:,} "
                f"more: --max-num-queued-reqs is {limit:,}; try again later"
            )

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the others this long."""
        self._deadline = time.monotonic() + seconds

    async def watchdog(self) -> None:
        """End the requests that cannot finish, which a stalled engine could not do."""
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            try:
                self.engine.check_health()
                if time.monotonic() > self._deadline:
                    raise OverloadedError("the server closed before the request had finished")
            except MultigraftError as error:
                while self._handles:
                    self._handles.pop().fail(type(error)(*error.args))

    def response_builder(self, body: CompletionBody | ChatBody) -> ResponseBuilder:
        model = body.model or self.models.base_names[0]
        if isinstance(body, CompletionBody):
            return CompletionBuilder(body, model, self.engine)
        return ChatCompletionBuilder(body, model, self.engine, self.settings)

    async def whole(self, builder: ResponseBuilder, client: Client) -> Object:
        deltas: list[list[RequestOutput]] = [[] for _ in builder.prompts]
        async with aclosing(self.deltas(builder, client)) as outputs:
            async for prompt, delta in outputs:
                deltas[prompt].append(delta)
        return builder.whole([RequestOutput.joined(each) for each in deltas])

    async def deltas(
        self, builder: ResponseBuilder, client: Client
    ) -> AsyncGenerator[IndexedOutput, None]:
        self.check_health()
        self.check_room(client, count := len(builder.prompts) * (builder.body.n or 1))
        self._num_samples += count
        handle = None
        try:
            handle = await arun(self._start(builder, client))
            self._handles.add(handle)
            adapters = [*(builder.body.lora_weights or {builder.model} - {*self.models.base_names})]
            tenant, metrics = client.tenant.name, self.metrics
            with (
                metrics.ledger.counting(builder.bill, tenant, adapters, handle.token_counts),
                metrics.watching(tenant, adapters, len(builder.prompts), builder.params) as observe,
            ):
                async with aclosing(handle.aoutputs()) as outputs:
                    async for output in outputs:
                        observe(*output)
                        yield output
        finally:
            self._num_samples -= count
            self._handles.discard(handle)

    def _start(self, builder: ResponseBuilder, client: Client) -> Deferred[RequestHandle]:
        body = builder.body
        adapter = yield from self.models.choose(client, body.model, body.lora_weights)
        resolved = yield from self.engine.resolve_adapters(adapter)
        builder.params, options = (
            builder.checked_params(resolved.vocabulary),
            body.tokenize_options(),
        )
        if client.key_digest:  # Otherwise `cached_tokens` would show what another key has sent.
            options = options._replace(cache_salt=client.key_digest + (options.cache_salt or ""))
        shared = builder.params, adapter, options, builder.markers, resolved
        origin = client.tenant, body.priority or 0, builder.arrival_time
        requests = [
            RawRequest(f"{builder.id}-{index}", prompt, *shared, *origin)
            for index, prompt in enumerate(builder.prompts)
        ]
        caller = self if self.settings.is_batch_job else None
        handle = self.engine.generate(requests, streaming=True, caller=caller)
        builder.tokenizers = handle.tokenizers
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
