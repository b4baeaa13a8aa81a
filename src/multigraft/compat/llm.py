"""`vllm.LLM`, as any release is called."""

import os
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

from multigraft.api.outputs import RequestOutput
from multigraft.api.pooling_outputs import PoolingOutput, PoolingRequestOutput
from multigraft.compat.arguments import check_keywords, with_tokens
from multigraft.compat.guided import with_guide
from multigraft.compat.llm_engine import LLMEngine
from multigraft.compat.missing.patches import refuse_patches
from multigraft.compat.pooling import with_tensor
from multigraft.compat.refusals import Refusing
from multigraft.entrypoints import llm
from multigraft.entrypoints.async_llm import AsyncEngineArgs
from multigraft.entrypoints.calls import Adapters, Priorities
from multigraft.text.chat.template_file import read_template
from multigraft.utils import checks

_CHAT_KEYWORDS = (
    *("add_generation_prompt", "chat_template", "chat_template_kwargs"),
    *("continue_final_message", "mm_processor_kwargs", "on_error", "tools"),
)


class LLM(llm.LLM, Refusing):
    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if chat_template:
            self._chat_template = read_template("chat_template", os.fspath(chat_template))
        super().__init__(model, tokenizer, **options)
        self.llm_engine = LLMEngine(self.engine)
        self.model_config = self.llm_engine.model_config

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Any = None,
        sampling_params: llm.Params = None,
        prompt_token_ids: Any = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        *,
        priority: Priorities = None,
        guided_options_request: Any = None,
        on_error: str = "raise",
        mm_processor_kwargs: Any = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        refuse_patches()
        check_keywords(
            keywords, ("prompts", "sampling_params", "use_tqdm", "lora_request", "priority")
        )
        if prompt_token_ids is not None:
            prompts = _paired(prompts, prompt_token_ids)
        if guided_options_request is not None:
            if sampling_params is None:
                sampling_params = self.get_default_sampling_params()
            sampling_params = with_guide(sampling_params, guided_options_request)
        return super().generate(
            prompts,
            sampling_params,
            lora_request=lora_request,
            priority=priority,
            use_tqdm=use_tqdm,
            on_error=on_error,
            mm_processor_kwargs=mm_processor_kwargs,
        )

    def chat(
        self,
        messages: Any,
        sampling_params: llm.Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        refuse_patches()
        own = {name: keywords.pop(name) for name in _CHAT_KEYWORDS if name in keywords}
        check_keywords(keywords, _CHAT_KEYWORDS)
        own["chat_template"] = own.get("chat_template") or self._chat_template
        return super().chat(
            messages,
            sampling_params,
            lora_request=lora_request,
            priority=priority,
            use_tqdm=use_tqdm,
            **own,
        )

    def encode(
        self,
        prompts: Any = None,
        pooling_params: Any = None,
        *,
        prompt_token_ids: Any = None,
        **keywords: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        if prompt_token_ids is not None:
            prompts = _paired(prompts, prompt_token_ids)
        return [*map(with_tensor, super().encode(prompts, pooling_params, **keywords))]

    def reset_prefix_cache(self, *_: object, **__: object) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def _pool(self, *arguments: Any, **options: Any) -> list[Any]:
        refuse_patches()
        return super()._pool(*arguments, **options)


def _paired(prompts: Any, token_ids: Any) -> list[Any]:
    rows = checks.items("prompt_token_ids", token_ids)
    rows = [rows] if rows and isinstance(rows[0], Integral) else rows
    prompts = [prompts] if isinstance(prompts, str) else prompts
    texts = [None] * len(rows) if prompts is None else checks.items("prompts", prompts)
    if len(texts) != len(rows):
        raise checks.refuse("prompt_token_ids", rows, f"a list for each of {len(texts)} prompts")
    return [*map(with_tokens, texts, rows)]
