"""Examples as the tokens that a trainer would have seen."""

import hashlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple, TypeVar

from multigraft.engine.engine import Engine
from multigraft.engine.inputs import Chat
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.evaluation.cells import from_assistant
from multigraft.evaluation.examples import Example
from multigraft.tables.table import listed
from multigraft.text.chat.image_parts import image_parts
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import run

T = TypeVar("T")

# The prompt with which Stanford Alpaca's columns are trained where there is no chat template.
_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{}\n\n{}### Response:\n"
)
_WITH_INPUT = ", paired with an input that provides further context"


class Tokens(NamedTuple):
    prompt: "array[int]"  # alone, as it is for generating
    whole: "array[int]"  # with the reference
    first: int  # the position in `whole` of the answer's first token


@dataclass(frozen=True)
class Format:
    """How an example becomes a prompt."""

    raw: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def is_chat(self, example: Example, vocabulary: Vocabulary) -> bool:
        is_plain = isinstance(example.prompt, str)
        return not is_plain or (vocabulary.tokenizer.has_chat_template and not self.raw)

    def chat(self, example: Example, has_answer: bool) -> Chat:
        messages = [*example.messages, *[example.answer] * has_answer]
        if self.system and messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self.system})
        own = example.row.get("chat_template_kwargs")
        variables = {**(self.chat_template_kwargs or {}), **(own if isinstance(own, dict) else {})}
        options = {"tools": example.tools, "chat_template_kwargs": variables}
        return Chat(messages, options | {"add_generation_prompt": not has_answer})

    def text(self, example: Example) -> str:
        text = str(example.prompt)
        instruction = example.cell("instruction")
        if isinstance(instruction, str) and f"{text}\n\n".startswith(f"{instruction}\n\n"):
            given = text.removeprefix(instruction).removeprefix("\n\n")
            text = _ALPACA.format(
                given and _WITH_INPUT, instruction, given and f"### Input:\n{given}\n\n"
            )
        return "\n\n".join(filter(None, [example.system or self.system, text]))


def tokenize(
    engine: Engine, adapter: str | None, vocabulary: Vocabulary, example: Example, form: Format
) -> Tokens:
    """As in TRL, the answer begins where the prompt alone and the whole text part."""
    tokenizer = vocabulary.tokenizer

    def encoded(chat: Chat) -> Sequence[int]:
        if image_parts(chat.messages):
            return run(engine.tokenize(chat, adapter, None))[0]
        return tokenizer.encode(chat.render(vocabulary), False)

    prompt: Sequence[int]
    whole: Sequence[int]
    if not form.is_chat(example, vocabulary):
        text, end = form.text(example), str(tokenizer.special_tokens.get("eos_token") or "")
        both = text, text + example.reference.removesuffix(end) + end
        prompt, whole = map(tokenizer.encode, both)
        first = _num_shared(prompt, whole)
    elif not tokenizer.has_chat_template:
        raise InvalidRequestError(
            "messages need a chat template, and there is none; use prompt and completion, or "
            "a model or tokenizer that has one"
        )
    else:
        prompt, whole = encoded(form.chat(example, False)), encoded(form.chat(example, True))
        if (first := _num_shared(prompt, whole)) < len(prompt) - 1:
            # A template may write the prompt differently once it is answered, as by leaving
            # out its system message. Another answer shows where the prompt ends then.
            other = replace(example, answer=from_assistant("~"))
            first = max(first, _num_shared(encoded(form.chat(other, True)), whole))
    if (length := max(len(whole), len(prompt) + 1)) > engine.max_model_len:
        raise InvalidRequestError(
            f"it has {length:,} tokens, and the context holds {engine.max_model_len:,} "
            "(max_model_len); shorten it, or leave it out"
        )
    first = max(first, 1)  # Nothing predicts the first token.
    if not prompt or first >= len(whole):
        raise InvalidRequestError("its prompt or its answer has no tokens; fill in both")
    return Tokens(array("i", prompt), array("i", whole), first)


def _num_shared(one: Sequence[int], other: Sequence[int]) -> int:
    parted = (at for at, left, right in zip(count(), one, other) if left != right)
    return next(parted, min(len(one), len(other)))


def as_prompt(example: Example, tokens: Sequence[int]) -> dict[str, Any]:
    images = [part.source for part in image_parts(example.prompt)]
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images} if images else None}


def answers_digest(examples: Sequence[Tokens]) -> bytes:
    digest = hashlib.sha256()
    for each in examples:
        digest.update(each.whole[each.first :])
    return digest.digest()


def for_each(examples: Sequence[Example], read: Callable[[Example], T]) -> list[T]:
    """One error has the first bad example's cause, and the places of the others."""
    results, places, first = [], [], None
    for example in examples:
        try:
            results.append(read(example))
        except AdapterError:
            raise
        except InvalidRequestError as error:
            first = first or error
            places.append(example.place)
    if first:
        others = f". Also refused: {listed(places[1:])}" if places[1:] else ""
        raise InvalidRequestError(f"{places[0]}: {first}{others}") from first
    return results
