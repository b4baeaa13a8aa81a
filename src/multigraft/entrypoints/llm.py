"""The Python front: vLLM's `LLM`, safe from any thread and any event loop."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import AdapterChoice
from multigraft.api.outputs import RequestOutput, Stats
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.engine.handle import RequestHandle
from multigraft.engine.inputs import Chat, Prompt
from multigraft.entrypoints.calls import (
    Adapters,
    Priorities,
    as_list,
    new_requests,
    one_each,
    raises,
    read_prompts,
    with_processor_kwargs,
)
from multigraft.entrypoints.pooling import PoolingMethods
from multigraft.entrypoints.progress import Progress
from multigraft.utils import checks
from multigraft.utils.deferred import run

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | PoolingParams | None] | None


class LLM(PoolingMethods):
    """One model with any number of adapters. `EngineConfig` lists the options."""

    def __init__(
        self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any
    ) -> None:
        config = EngineConfig.from_options({"model": model, "tokenizer": tokenizer, **options})
        self.engine = Engine(config)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: bool | Callable[..., Any] = True,
        on_error: str = "raise",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order. With `on_error="return"`, see each one's `error`."""
        listed = with_processor_kwargs(read_prompts(prompts), mm_processor_kwargs)
        handle = self._handle(listed, sampling_params, lora_request, priority, on_error)
        run(handle.process())
        with (
            Progress[RequestOutput](len(listed), use_tqdm) as progress,
            closing(handle.outputs()) as outputs,
        ):
            for index, output in outputs:
                progress.add(index, output, output)
        return progress.outputs()

    async def agenerate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: bool | Callable[..., Any] = False,
        on_error: str = "raise",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        listed = with_processor_kwargs(read_prompts(prompts), mm_processor_kwargs)
        handle = self._handle(listed, sampling_params, lora_request, priority, on_error)
        with Progress[RequestOutput](len(listed), use_tqdm) as progress:
            async with aclosing(handle.aoutputs()) as outputs:
                async for index, output in outputs:
                    progress.add(index, output, output)
        return progress.outputs()

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: bool | Callable[..., Any] = True,
        on_error: str = "raise",
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        options = {
            "tools": None if tools is None else checks.items("tools", tools),
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        listed = checks.items("messages", messages)
        conversations = [listed]
        if listed and checks.is_collection(listed[0]):
            conversations = [
                as_list(f"messages[{index}]", each) for index, each in enumerate(listed)
            ]
        return self.generate(
            [
                Chat(each, options, mm_processor_kwargs=mm_processor_kwargs)
                for each in conversations
            ],
            sampling_params,
            lora_request=lora_request,
            priority=priority,
            use_tqdm=use_tqdm,
            on_error=on_error,
        )

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
        priority: int = 0,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs that hold only what is new. Closing the iterator aborts the request."""
        requests = new_requests(
            self.engine, [as_list("prompt", prompt)], [sampling_params], [lora_request], priority
        )
        handle = self.engine.generate(requests, streaming=True)
        run(handle.process())
        return (output for _, output in handle.outputs())

    async def astream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        requests = new_requests(
            self.engine, [as_list("prompt", prompt)], [sampling_params], [lora_request], priority
        )
        async with aclosing(self.engine.generate(requests, streaming=True).aoutputs()) as outputs:
            async for _, output in outputs:
                yield output

    def load_adapter(self, name: str, source: object, *, tokenizer: object = None) -> None:
        """Give a name to a folder, a hub id, a live `PeftModel` or `(config, state_dict)`.

        The last two may come with a transformers `tokenizer` of their own.
        """
        run(self.engine.load_adapter(name, source, tokenizer))

    def unload_adapter(self, name: str) -> None:
        """Forget a name. Its memory is freed once the requests that use it have ended."""
        self.engine.unload_adapter(name)

    def list_adapters(self) -> list[str]:
        return self.engine.loaded_adapters()

    def stats(self) -> Stats:
        return self.engine.stats()

    def get_tokenizer(self, lora_request: AdapterChoice = None) -> Any:
        return run(self.engine.adapter_tokenizer(lora_request)).hf

    def get_default_sampling_params(self) -> SamplingParams:
        return self.engine.default_params()

    def close(self) -> None:
        """End all requests with `EngineClosedError`, and free the threads and the memory."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle(
        self,
        prompts: list[Prompt],
        params: Params,
        adapters: Adapters,
        priority: Priorities,
        on_error: str,
    ) -> RequestHandle:
        each_params = one_each("sampling_params", params, len(prompts))
        each_adapter = one_each("lora_request", adapters, len(prompts))
        requests = new_requests(self.engine, prompts, each_params, each_adapter, priority)
        return self.engine.generate(requests, streaming=False, raises=raises(on_error))
