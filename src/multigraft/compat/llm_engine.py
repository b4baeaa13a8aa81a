"""`vllm.LLMEngine`. The engine steps by itself, so `step` only collects what it has made."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import LoRARequest
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.pooling_outputs import pooling_output
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import RequestOutputKind, SamplingParams
from multigraft.compat.pooling import TOKENIZE_KEYWORDS, with_tensor
from multigraft.compat.refusals import Refusing
from multigraft.compat.shared import Loras, ModelConfig, keep_prefix_cache, read_request
from multigraft.engine.engine import Engine
from multigraft.engine.handle import RequestHandle
from multigraft.entrypoints.async_llm import AsyncEngineArgs, named_request
from multigraft.entrypoints.pooling import tokenize_options
from multigraft.errors import MultigraftError
from multigraft.utils import checks
from multigraft.utils.deferred import run


@dataclass
class _Unfinished:
    handle: RequestHandle
    is_cumulative: bool
    last: RequestOutput
    pools: bool

    def next_output(self) -> RequestOutput | None:
        try:
            deltas = [delta for _, delta in self.handle.poll()]
        except MultigraftError as error:  # Raising it would lose the step's other outputs.
            failed = [CompletionOutput(0, finish_reason="error")]
            return replace(self.last, outputs=failed, finished=True, error=error)
        if not deltas:
            return None
        earlier = [self.last] if self.is_cumulative and self.last.outputs else []
        self.last = RequestOutput.joined(earlier + deltas)
        return self.last


class LLMEngine(Refusing):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.model_config = engine, ModelConfig.of(engine)
        self._loras = Loras(engine)
        self._requests: dict[str, _Unfinished] = {}
        self._to_poll: SimpleQueue[str] = SimpleQueue()
        self._stepping = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs, **_: Any) -> Self:
        return cls(Engine(EngineConfig.from_options(vars(engine_args))))

    def add_request(
        self,
        request_id: str,
        prompt: Any = None,
        params: SamplingParams | PoolingParams | None = None,
        fourth: Any = None,
        lora_request: Any = None,
        **keywords: Any,
    ) -> str:
        params = keywords.pop("sampling_params", params)
        if lora_request is not None:
            keywords["lora_request"] = lora_request
        pools = isinstance(params, PoolingParams)
        own = [keywords.pop(name, None) if pools else None for name in TOKENIZE_KEYWORDS]
        prompt, adapter, order = read_request(prompt, fourth, keywords)
        raw = named_request(request_id, prompt, params, adapter, **order)
        kind = getattr(params, "output_kind", RequestOutputKind.CUMULATIVE)
        handle = self.engine.generate(
            [replace(raw, tokenize=tokenize_options(*own))],
            streaming=kind is not RequestOutputKind.FINAL_ONLY,
            on_output=partial(self._to_poll.put, request_id),
        )
        run(handle.process())
        nothing = RequestOutput(request_id, None, [], lora_request=adapter)
        request = _Unfinished(handle, kind is not RequestOutputKind.DELTA, nothing, pools)
        if self._requests.setdefault(request_id, request) is not request:
            raise checks.refuse("request_id", request_id, "one that no unfinished request has")
        self._to_poll.put(request_id)  # The first poll starts the request.
        return request_id

    def step(self) -> list[Any]:
        """Wait for new tokens, and return an output for each request that has some."""
        outputs: list[Any] = []
        with self._stepping:
            while self._requests and not outputs:
                ids = [self._to_poll.get() for _ in range(max(self._to_poll.qsize(), 1))]
                for request_id in dict.fromkeys(ids):
                    if (request := self._requests.get(request_id)) and (
                        output := request.next_output()
                    ):
                        outputs.append(
                            with_tensor(pooling_output(output)) if request.pools else output
                        )
                        if output.finished:
                            self._requests.pop(request_id, None)
        return outputs

    def abort_request(self, request_ids: str | list[str]) -> None:
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._requests.pop(request_id, None):
                request.handle.abort()
                self._to_poll.put(request_id)  # A step on another thread may wait for it.

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer.hf

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return run(self._loras.add(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self._loras.ids()

    def reset_prefix_cache(self, *_: object, **__: object) -> bool:
        return keep_prefix_cache()

    def shutdown(self) -> None:
        self.engine.close()
