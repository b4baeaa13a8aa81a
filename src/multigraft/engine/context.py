"""Check a prompt's tokens against the context."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multigraft.errors import InvalidRequestError
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils import checks


class Context(NamedTuple):
    """The room that a prompt has."""

    length: int  # max_model_len
    has_output: bool

    @property
    def most_tokens(self) -> int:
        return self.length - self.has_output

    def check_text(self, text: str, tokenizer: Tokenizer) -> None:
        """Refuse a text that cannot fit, without the work of tokenizing it."""
        if len(text) > self.length and len(text) > self.length * tokenizer.max_token_chars:
            raise self._too_long(f"{len(text):,} characters")

    def check_least(self, num_tokens: int) -> None:
        if num_tokens > self.most_tokens:
            raise self._too_long(f"at least {num_tokens:,} tokens with its images")

    def checked_tokens(self, name: str, tokens: Sequence[int], vocab_size: int) -> Sequence[int]:
        if len(tokens) > self.most_tokens:
            raise self._too_long(f"{len(tokens):,} tokens")
        if not tokens:
            raise InvalidRequestError("the prompt is empty; it needs at least one token")
        if isinstance(tokens, array) and _are_below(tokens, vocab_size):
            return tokens
        return array("i", checks.token_ids(name, tokens, vocab_size))

    def _too_long(self, size: str) -> InvalidRequestError:
        """Clients such as LiteLLM know this error by its first words, which are OpenAI's."""
        output, remedy = ", with at least one for the output", ""
        if not self.has_output:
            output, remedy = "", ", or set truncate_prompt_tokens to -1"
        return InvalidRequestError(
            f"This model's maximum context length is {self.length:,} tokens "
            f"(max_model_len){output}, and the prompt has {size}; shorten it{remedy}"
        )


def _are_below(tokens: "array[int]", size: int) -> bool:
    """Read as unsigned, a negative id is too large."""
    return bool(np.frombuffer(tokens, np.uint32).max(initial=0) < size)
