"""Activated LoRA leaves the tokens before its invocation to the base, so it can hold only LoRA."""

from collections.abc import Collection, Iterable

from multigraft.backends.interface import ModuleDelta
from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig

_FOLLOW_THE_INVOCATION = frozenset({"head", "lora_bias", "unused_tensors"})


def check_activated(config: PeftConfig, features: Collection[str], vocab_size: int) -> None:
    if config.task_type != "CAUSAL_LM":
        raise AdapterError(
            f"alora_invocation_tokens is set and task_type is {config.task_type!r}, under which "
            "PEFT never activates the adapter; train it with task_type CAUSAL_LM"
        )
    if others := sorted({*features} - _FOLLOW_THE_INVOCATION):
        raise _applies_before(f"uses {', '.join(others)}")
    if (token := max(config.alora_invocation_tokens)) >= vocab_size:
        raise AdapterError(
            f"alora_invocation_tokens holds {token}; expected ids below the base's {vocab_size} "
            "tokens, so it was made for another model"
        )


def check_frozen_copies(deltas: Iterable[tuple[str, ModuleDelta]]) -> None:
    """PEFT saves the embeddings beside LoRA on the LM head, and they must be the base's."""
    for name, delta in deltas:
        if delta.rows is not None:
            raise _applies_before(f"changes the weight of {name}")


def _applies_before(what: str) -> AdapterError:
    return AdapterError(
        f"it is an activated LoRA and {what}, which does not wait for the invocation tokens in "
        "PEFT; train it with LoRA on linear layers alone, or without alora_invocation_tokens"
    )
