"""Read a prompt in any of its plain forms, and check its tokens against the context."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from multigraft.engine.inputs import Chat, Pair, RawRequest
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.errors import InvalidRequestError
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred


class Encoded(NamedTuple):
    tokens: Sequence[int]
    text: str | None = None
    cache_salt: str | None = None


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


def encode_for_generation(
    raw: RawRequest, vocabulary: Vocabulary, context: Context, pool: TokenizerPool
) -> Deferred[Encoded]:
    if isinstance(raw.prompt, Pair):
        raise checks.refuse("pooling_params", raw.params, "a PoolingParams, for a pair of texts")
    prompt, options, tokenizer = raw.prompt, raw.tokenize, vocabulary.tokenizer
    text, given, salt = read_prompt(
        prompt.render(vocabulary) if isinstance(prompt, Chat) else prompt
    )
    to_encode = text if text and given is None else ""
    if not options.truncate_to:
        context.check_text(to_encode, tokenizer)

    def work() -> Sequence[int]:
        if given is None:
            adds = adds_special_tokens(prompt, options.add_special_tokens)
            tokens: Sequence[int] = tokenizer.encode(to_encode, adds)
        else:
            tokens = given_tokens(raw, given)
        if options.truncate_to:
            count = context.most_tokens if options.truncate_to < 0 else options.truncate_to
            tokens = tokens[:count] if options.keeps_start else tokens[-count:]
        name = "prompt" if given is None else "prompt_token_ids"
        return context.checked_tokens(name, tokens, vocabulary.size)

    plain = text and str(text)  # A chat's text may be of a subclass that only tokenizers need.
    return Encoded((yield from pool.run(to_encode, work)), plain, salt)


def read_prompt(prompt: object) -> tuple[str | None, object, str | None]:
    """The prompt's text, the tokens that came with it, and its cache salt."""
    if isinstance(prompt, str | list | tuple | array):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        raise checks.refuse("prompt", prompt, "a string, or a dict with prompt or prompt_token_ids")
    for key in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        if prompt[key] is not None:
            raise checks.refuse(
                "a key of the prompt", key, "prompt, prompt_token_ids or cache_salt"
            )
    text, tokens, salt = map(prompt.get, ("prompt", "prompt_token_ids", "cache_salt"))
    if not isinstance(salt, str | None):
        raise checks.refuse("cache_salt", salt, "a string")
    if not isinstance(text, str) and (text is not None or tokens is None):
        raise checks.refuse("prompt", text, "a string")
    return text, tokens, salt


def given_tokens(raw: RawRequest, given: object) -> Sequence[int]:
    if raw.is_compact and isinstance(given, array):
        return given
    return checks.items("prompt_token_ids", given)


def adds_special_tokens(prompt: object, wanted: bool | None) -> bool:
    """By default not to a chat, whose template has written them."""
    return not isinstance(prompt, Chat) if wanted is None else wanted


def _are_below(tokens: "array[int]", size: int) -> bool:
    """Read as unsigned, a negative id is too large."""
    return bool(np.frombuffer(tokens, np.uint32).max(initial=0) < size)
