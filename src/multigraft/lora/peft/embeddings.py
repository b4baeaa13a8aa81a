"""Tie an adapter's embedding to its LM head, and find the size of its vocabulary."""

from multigraft.backends.interface import MAX_ADDED_TOKENS
from multigraft.errors import AdapterError
from multigraft.lora.peft.modules import ModuleTensors


def tie(embedding: ModuleTensors, head: ModuleTensors) -> None:
    """The two modules share one weight, unless `modules_to_save` gave either its own copy."""
    shared = None
    for side in (embedding, head):  # PEFT loads them in this order
        frozen = side.tensors.pop("frozen", None)
        shared = (frozen if side.is_saved else side.tensors.get("weight")) or shared
    for side in (embedding, head):
        if shared and not side.is_saved:
            side.tensors["weight"] = shared
    if head.is_saved and "weight" not in head.tensors:
        if not embedding.is_saved:
            raise _missing(head, "its weight")
        head.tensors["weight"] = embedding.tensors["weight"]
    if embedding.tokens and head.tokens in ((), embedding.tokens):
        head.tokens, head.tensors["tokens"] = embedding.tokens, embedding.tensors["tokens"]
    elif head.tokens and "tokens" not in head.tensors:
        raise _missing(head, "its trainable_tokens_delta")


def resize(embedding: ModuleTensors, head: ModuleTensors | None, *others: ModuleTensors) -> int:
    """Give each module the adapter's vocabulary size, and return that size.

    `others` are further tables with a row for each token.
    """
    base, sides = embedding.target.weight.shape[0], [x for x in (embedding, head, *others) if x]
    size, source = base, "trainable_token_indices"
    axes = {"weight": 0, "table_a": 1, "b": 0}
    stated = [
        (info.shape[axis], info.name)
        for role, axis in axes.items()
        for side in sides
        if (info := side.tensors.get(role)) and len(info.shape) == 2
    ]
    if stated:
        size, source = stated[0]
    elif tokens := [token for side in sides for token in side.tokens]:
        size = max(base, max(tokens) + 1)
    if not 0 < size <= base + MAX_ADDED_TOKENS:
        raise AdapterError(
            f"{source} is for {size} tokens and the base has {base}; an adapter may add at most "
            f"{MAX_ADDED_TOKENS}, so merge it with PEFT and serve that as the model"
        )
    for side in sides:
        side.shape = size, side.shape[1]
        if "weight" not in side.tensors and not set(side.tokens).issuperset(range(base, size)):
            is_end = side is embedding or side is head
            option = ", or save with save_embedding_layers=True" if is_end else ""
            raise AdapterError(
                f"{source} is for {size} tokens and the base has {base}, but the added tokens' "
                f"rows of {side.target.name} were not saved; add that module to modules_to_save"
                + option
            )
    return size


def _missing(side: ModuleTensors, what: str) -> AdapterError:
    return AdapterError(
        f"the config trains {side.target.name}, and {what} is missing; save the adapter again"
    )
