"""vLLM's `AsyncLLMEngine`. One engine serves any number of event loops."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from multigraft.api.engine_config import DEFAULT_MODEL, EngineConfig
from multigraft.api.lora_request import AdapterChoice
from multigraft.api.outputs import RequestOutput
from multigraft.api.pooling_outputs import PoolingOutput, PoolingRequestOutput, pooling_output
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import RequestOutputKind, SamplingParams
from multigraft.engine.engine import Engine
from multigraft.engine.handle import RequestHandle
from multigraft.engine.inputs import Prompt, RawRequest
from multigraft.entrypoints.pooling import tokenize_options, with_task
from multigraft.utils import checks
from multigraft.utils.deferred import arun


class AsyncEngineArgs(SimpleNamespace):
    """The options of `LLM`, as attributes."""

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__(**vars(EngineConfig.from_options({"model": model, **options})) | options)


class AsyncLLMEngine:
    def __init__(self, config: EngineConfig) -> None:
        self.engine = Engine(config)
        self._handles: dict[str, RequestHandle] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs, **_: Any) -> Self:
        return cls(EngineConfig.from_options(vars(engine_args)))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: AdapterChoice = None,
        *,
        priority: int = 0,
        arrival_time: float | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` says. Cancelling or closing aborts."""
        kind = getattr(sampling_params, "output_kind", RequestOutputKind.CUMULATIVE)
        request = named_request(
            request_id, prompt, sampling_params, lora_request, priority, arrival_time
        )
        async with aclosing(self._outputs(request, kind)) as outputs:
            async for output in outputs:
                yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: AdapterChoice = None,
        *,
        priority: int = 0,
        arrival_time: float | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """One output, whose data is empty if it was aborted. Cancelling or closing aborts."""
        params = with_task(pooling_params, None)
        request = named_request(request_id, prompt, params, lora_request, priority, arrival_time)
        options = tokenize_options(truncate_prompt_tokens, tokenization_kwargs)
        request = replace(request, tokenize=options)
        async with aclosing(self._outputs(request, RequestOutputKind.FINAL_ONLY)) as outputs:
            async for output in outputs:
                yield pooling_output(output)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """A request's last output has the finish reason "abort". An unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if handle := self._handles.pop(each, None):
                handle.abort()

    async def check_health(self) -> None:
        self.engine.check_health()

    async def get_tokenizer(self, lora_request: AdapterChoice = None) -> Any:
        tokenizer = await arun(self.engine.adapter_tokenizer(lora_request))
        return await asyncio.to_thread(lambda: tokenizer.hf)

    def shutdown(self) -> None:
        self.engine.close()

    async def _outputs(
        self, request: RawRequest, kind: RequestOutputKind
    ) -> AsyncGenerator[RequestOutput, None]:
        request_id = request.request_id
        handle = self.engine.generate([request], streaming=kind is not RequestOutputKind.FINAL_ONLY)
        if self._handles.setdefault(request_id, handle) is not handle:
            raise checks.refuse("request_id", request_id, "one that no unfinished request has")
        try:
            whole: RequestOutput | None = None
            cumulative = kind is not RequestOutputKind.DELTA
            async with aclosing(handle.aoutputs()) as outputs:
                async for _, delta in outputs:
                    if delta.finished:
                        self._forget(request_id, handle)  # The caller need not ask for more.
                    whole = delta.joined([whole, delta]) if whole and cumulative else delta
                    yield whole
        finally:
            self._forget(request_id, handle)

    def _forget(self, request_id: str, handle: RequestHandle) -> None:
        if self._handles.get(request_id) is handle:
            self._handles.pop(request_id, None)


def named_request(
    request_id: str,
    prompt: Prompt,
    params: SamplingParams | PoolingParams | None,
    adapter: AdapterChoice,
    priority: int | None,
    arrival_time: float | None,
) -> RawRequest:
    """A request whose caller gives its id, and may give the time from which its latency counts."""
    if not isinstance(request_id, str):
        raise checks.refuse("request_id", request_id, "a string")
    since = time.time() if arrival_time is None else checks.number("arrival_time", arrival_time, 0)
    priority = 0 if priority is None else priority
    return RawRequest(request_id, prompt, params, adapter, priority=priority, arrival_time=since)
