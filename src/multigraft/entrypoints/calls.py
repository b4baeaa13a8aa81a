"""How the arguments of `LLM`'s methods become requests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from multigraft.api.lora_request import AdapterChoice
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Chat, Prompt, RawRequest
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

Adapters = AdapterChoice | Sequence[AdapterChoice]
Priorities = int | Sequence[int] | None  # Lower goes first, under scheduling_policy="priority".


def new_requests(
    engine: Engine,
    prompts: Sequence[Prompt],
    params: Sequence[Any],
    adapters: Sequence[AdapterChoice],
    priority: Priorities,
) -> list[RawRequest]:
    requests = engine.new_requests(zip(prompts, params, adapters, strict=True))
    if priority is None or engine.config.scheduling_policy != "priority":
        return requests
    pairs = zip(requests, one_each("priority", priority, len(requests)), strict=True)
    return [replace(request, priority=each) for request, each in pairs]


def raises(on_error: str) -> bool:
    return checks.choice("on_error", on_error, ("raise", "return")) == "raise"


def read_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, str | Mapping | Chat):
        return [prompts]
    listed = checks.items("prompts", prompts)
    if listed and isinstance(listed[0], Integral):
        return [listed]
    return [as_list("prompt", prompt) for prompt in listed]


def with_processor_kwargs(prompts: Sequence[Prompt], given: object) -> list[Prompt]:
    """A call's `mm_processor_kwargs` go to the prompts that have none of their own."""
    if not isinstance(given, Mapping | None):
        raise checks.refuse("mm_processor_kwargs", given, "a dict")

    def with_given(prompt: Prompt) -> Prompt:
        if isinstance(prompt, Chat) and prompt.mm_processor_kwargs is None:
            return replace(prompt, mm_processor_kwargs=given)
        if isinstance(prompt, Mapping) and prompt.get("mm_processor_kwargs") is None:
            return {**prompt, "mm_processor_kwargs": given}
        return prompt

    return [*map(with_given, prompts)] if given else [*prompts]


def as_list(name: str, value: Any) -> Any:
    """An array or a column as a list. The engine checks any other value, with its request."""
    return (
        checks.items(name, value)
        if hasattr(value, "__array__") and checks.is_collection(value)
        else value
    )


def one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not checks.is_collection(value):
        return [value] * count
    values = checks.items(name, value)
    if len(values) != count:
        raise InvalidRequestError(
            f"{name} has {len(values)} entries for {count} prompts; give one value, or one a prompt"
        )
    return values
