"""`vllm.AsyncLLMEngine`, which new releases also call `AsyncLLM`."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import LoRARequest
from multigraft.api.outputs import RequestOutput
from multigraft.api.pooling_outputs import PoolingOutput, PoolingRequestOutput
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.compat.pooling import TOKENIZE_KEYWORDS, with_tensor
from multigraft.compat.refusals import Refusing
from multigraft.compat.shared import Loras, ModelConfig, keep_prefix_cache, read_request
from multigraft.entrypoints import async_llm
from multigraft.utils.deferred import arun, run


class _AwaitableTokenizer:
    """Old releases await `get_tokenizer()`, and new ones use what it returns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.sleep(0, self._tokenizer).__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tokenizer"), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._tokenizer(*arguments, **options)

    def __len__(self) -> int:
        return len(self._tokenizer)


class AsyncLLMEngine(async_llm.AsyncLLMEngine, Refusing):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.model_config = ModelConfig.of(self.engine)
        self._loras = Loras(self.engine)

    def generate(  # type: ignore[override]
        self,
        prompt: Any = None,
        sampling_params: SamplingParams | None = None,
        request_id: Any = None,
        fourth: Any = None,
        **keywords: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        prompt, adapter, order = read_request(prompt, fourth, keywords)
        return super().generate(prompt, sampling_params, request_id, adapter, **order)

    async def encode(  # type: ignore[override]
        self,
        prompt: Any = None,
        pooling_params: PoolingParams | None = None,
        request_id: Any = None,
        fourth: Any = None,
        **keywords: Any,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        own = {name: keywords.pop(name) for name in TOKENIZE_KEYWORDS if name in keywords}
        prompt, adapter, order = read_request(prompt, fourth, keywords)
        encoded = super().encode(prompt, pooling_params, request_id, adapter, **order, **own)
        async with aclosing(encoded) as outputs:
            async for output in outputs:
                yield with_tensor(output)

    async def add_request(
        self,
        request_id: str,
        prompt: Any = None,
        params: Any = None,
        fourth: Any = None,
        lora_request: Any = None,
        **keywords: Any,
    ) -> AsyncGenerator[Any, None]:
        params = keywords.pop("sampling_params", params)
        if lora_request is not None:
            keywords["lora_request"] = lora_request
        start = self.encode if isinstance(params, PoolingParams) else self.generate
        return start(prompt, params, request_id, fourth, **keywords)

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer.hf

    @property
    def errored(self) -> bool:
        return self.engine.is_closed

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    def get_num_unfinished_requests(self) -> int:
        return len(self._handles)

    def get_tokenizer(self, lora_request: Any = None) -> Any:
        return _AwaitableTokenizer(run(self.engine.adapter_tokenizer(lora_request)).hf)

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await arun(self._loras.add(lora_request))

    async def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    async def list_loras(self) -> set[int]:
        return self._loras.ids()

    async def reset_prefix_cache(self, *_: object, **__: object) -> bool:
        return keep_prefix_cache()

    def shutdown(self, timeout: float | None = None) -> None:
        super().shutdown()

    shutdown_background_loop = shutdown
