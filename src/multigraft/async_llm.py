"""vLLM's `AsyncLLMEngine`. One engine serves any number of event loops."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any, Self

from multigraft import checks
from multigraft.adapter import AdapterChoice
from multigraft.config import DEFAULT_MODEL, EngineConfig
from multigraft.engine.call import Call
from multigraft.engine.door import Order, Prompt
from multigraft.engine.engine import Engine
from multigraft.outputs import RequestOutput
from multigraft.sampling_params import RequestOutputKind, SamplingParams


class AsyncEngineArgs(SimpleNamespace):
    """The options of `LLM`, as attributes."""

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__(**vars(EngineConfig.from_options({"model": model, **options})) | options)


class AsyncLLMEngine:
    def __init__(self, config: EngineConfig) -> None:
        self.engine = Engine(config)
        self._calls: dict[str, Call] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs, **_: Any) -> Self:
        return cls(EngineConfig.from_options(vars(engine_args)))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: AdapterChoice = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` says. Cancelling or closing aborts."""
        if not isinstance(request_id, str):
            raise checks.refuse("request_id", request_id, "a string")
        kind = getattr(sampling_params, "output_kind", RequestOutputKind.CUMULATIVE)
        order = Order(request_id, prompt, sampling_params, lora_request)
        call = Call(self.engine, [order], streaming=kind is not RequestOutputKind.FINAL_ONLY)
        if self._calls.setdefault(request_id, call) is not call:
            raise checks.refuse("request_id", request_id, "one that no unfinished request has")
        try:
            whole: RequestOutput | None = None
            cumulative = kind is not RequestOutputKind.DELTA
            async with aclosing(call.aletters()) as letters:
                async for _, delta in letters:
                    if delta.finished:
                        self._forget(request_id, call)  # The caller need not ask for more.
                    whole = delta.joined([whole, delta]) if whole and cumulative else delta
                    yield whole
        finally:
            self._forget(request_id, call)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its last output has the finish reason "abort". An unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.pop(each, None):
                call.abort()

    async def check_health(self) -> None:
        self.engine.check_health()

    async def get_tokenizer(self, lora_request: AdapterChoice = None) -> Any:
        vocabulary = await asyncio.to_thread(self.engine.door.vocabulary, lora_request)
        return vocabulary.tokenizer.hf

    def shutdown(self) -> None:
        self.engine.close()

    def _forget(self, request_id: str, call: Call) -> None:
        if self._calls.get(request_id) is call:
            self._calls.pop(request_id, None)
