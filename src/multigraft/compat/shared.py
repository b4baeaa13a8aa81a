"""What `LLMEngine` and `AsyncLLMEngine` have in common."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from multigraft import checks
from multigraft.adapter import LoRARequest
from multigraft.compat.arguments import check_keywords, with_tokens
from multigraft.compat.refusals import Refusing
from multigraft.engine.engine import Engine

logger = logging.getLogger("multigraft")


@dataclass(frozen=True)
class ModelConfig(Refusing):
    model: str
    tokenizer: str
    revision: str | None
    max_model_len: int
    vocab_size: int

    @classmethod
    def of(cls, engine: Engine) -> "ModelConfig":
        config, door = engine.config, engine.door
        names = config.model, config.tokenizer or config.model, config.revision
        return cls(*names, door.max_model_len, door.model.spec.vocab_size)

    def get_vocab_size(self) -> int:
        return self.vocab_size


class Loras:
    """Adapters that a program loads ahead, by their integers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.names: dict[int, str] = {}

    def add(self, request: LoRARequest) -> bool:
        if not isinstance(request, LoRARequest):
            raise checks.refuse("lora_request", request, "a LoRARequest")
        name = f"LoRA {request.lora_int_id}"
        self._engine.load_adapter(name, request.lora_path)
        self.names[request.lora_int_id] = name
        return True

    def remove(self, lora_id: int) -> bool:
        if name := self.names.pop(lora_id, None):
            self._engine.unload_adapter(name)
        return name is not None


def keep_prefix_cache() -> bool:
    """False is how vLLM says that it did not reset the cache."""
    logger.warning(
        "The prefix cache is not reset, as new adapter weights never meet old blocks. "
        "To start without it, give prompts a new cache_salt."
    )
    return False


def read_request(prompt: Any, fourth: Any, keywords: Mapping[str, Any]) -> tuple[Any, Any]:
    """The prompt and the adapter. The fourth argument has been token ids, a time and an adapter."""
    rest = dict(keywords)
    tokens = rest.pop("prompt_token_ids", fourth if isinstance(fourth, list) else None)
    adapter = rest.pop("lora_request", None if isinstance(fourth, list | int | float) else fourth)
    prompt = rest.pop("inputs", prompt)
    check_keywords(rest, ("prompt", "sampling_params", "request_id", "lora_request"))
    return with_tokens(prompt, tokens), adapter
