"""What `LLMEngine` and `AsyncLLMEngine` have in common."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from multigraft.api.lora_request import LoRARequest
from multigraft.compat.arguments import check_keywords, with_tokens
from multigraft.compat.missing.patches import refuse_patches
from multigraft.compat.refusals import Refusing
from multigraft.core.adapter import UnknownAdapterError
from multigraft.engine.engine import Engine
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

logger = logging.getLogger("multigraft")

_LORA_NAME = re.compile(r"LoRA (-?\d+)")


@dataclass(frozen=True)
class ModelConfig(Refusing):
    model: str
    tokenizer: str
    revision: str | None
    max_model_len: int
    vocab_size: int

    @classmethod
    def of(cls, engine: Engine) -> "ModelConfig":
        config = engine.config
        names = config.model, config.tokenizer or config.model, config.revision
        return cls(*names, engine.max_model_len, engine.model.spec.vocab_size)

    def get_vocab_size(self) -> int:
        return self.vocab_size


class Loras:
    """Adapters that a program loads ahead. Each one's integer is part of its name in the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, request: LoRARequest) -> Deferred[bool]:
        if not isinstance(request, LoRARequest):
            raise checks.refuse("lora_request", request, "a LoRARequest")
        lora_id = checks.integer("lora_int_id", request.lora_int_id, -(2**63))
        yield from self._engine.load_adapter(f"LoRA {lora_id}", request.lora_path)
        return True

    def remove(self, lora_id: int) -> bool:
        with suppress(UnknownAdapterError):
            self._engine.unload_adapter(f"LoRA {lora_id}")
            return True
        return False

    def ids(self) -> set[int]:
        matches = map(_LORA_NAME.fullmatch, self._engine.loaded_adapters())
        return {int(match[1]) for match in matches if match}


def keep_prefix_cache() -> bool:
    """False is how vLLM says that it did not reset the cache."""
    logger.warning(
        "The prefix cache is not reset, as new adapter weights never meet old blocks. "
        "To start without it, give prompts a new cache_salt."
    )
    return False


def read_request(
    prompt: Any, fourth: Any, keywords: Mapping[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The prompt, the adapter, and `priority` with `arrival_time`.

    The fourth argument has been token ids, a time and an adapter.
    """
    refuse_patches()
    rest = dict(keywords)
    tokens = rest.pop("prompt_token_ids", fourth if isinstance(fourth, list) else None)
    adapter = rest.pop("lora_request", None if isinstance(fourth, list | int | float) else fourth)
    prompt = rest.pop("inputs", prompt)
    order = {
        "priority": rest.pop("priority", 0),
        "arrival_time": rest.pop(
            "arrival_time", fourth if isinstance(fourth, int | float) else None
        ),
    }
    check_keywords(rest, ("prompt", "sampling_params", "request_id", "lora_request", *order))
    return with_tokens(prompt, tokens), adapter, order
