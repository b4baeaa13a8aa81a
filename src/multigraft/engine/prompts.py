"""Read a prompt in any of its plain forms."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from multigraft.engine.context import Context
from multigraft.engine.images.prompt_images import PromptImages
from multigraft.engine.inputs import Chat, Pair, RawRequest
from multigraft.engine.tokenizer_pool import TokenizerPool
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred

_KEYS = "prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs"


class Encoded(NamedTuple):
    tokens: Sequence[int]
    text: str | None = None
    cache_salt: str | None = None


def encode_for_generation(
    raw: RawRequest,
    vocabulary: Vocabulary,
    context: Context,
    pool: TokenizerPool,
    images: PromptImages | None,
) -> Deferred[Encoded]:
    if isinstance(raw.prompt, Pair):
        raise checks.refuse("pooling_params", raw.params, "a PoolingParams, for a pair of texts")
    prompt, options, tokenizer = raw.prompt, raw.tokenize, vocabulary.tokenizer
    if images and isinstance(prompt, Chat):
        prompt = images.in_chat(prompt)
    text, given, salt = read_prompt(
        prompt.render(vocabulary) if isinstance(prompt, Chat) else prompt
    )
    to_encode = text if text and given is None else ""
    if images and given is None:
        to_encode = yield from images.expand_text(to_encode, context, bool(options.truncate_to))
    elif images:
        listed = given_tokens(raw, given)
        given = yield from images.expand_tokens(listed, context, bool(options.truncate_to))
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
    for key in prompt.keys() - {*_KEYS, "multi_modal_uuids"}:
        if prompt[key] is not None:
            raise checks.refuse("a key of the prompt", key, f"one of {', '.join(_KEYS)}")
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
