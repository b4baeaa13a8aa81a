"""Check `SamplingParams` against one vocabulary, and turn them into `SamplingRules`."""

import numpy as np
from numpy.typing import NDArray

from multigraft.api.sampling_params import SamplingParams
from multigraft.backends.interface import Sampling
from multigraft.core.request import SamplingRules
from multigraft.text.bad_words import BadWords
from multigraft.text.thinking import ThinkingBudget
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils import checks

_GREEDY_BELOW = 1e-5
_MAX_FACTOR = 1e30  # so that a temperature or a penalty is finite in float32
_SECONDS_A_BIAS, _SECONDS_A_BAN = 7e-8, 1e-8  # for each token, in the CPU back end
_BYTES_A_BIAS, _BYTES_AN_ID, _BYTES_A_TEXT = 400, 150, 80


def compile_rules(
    params: SamplingParams, vocabulary: Vocabulary, max_logprobs: int, closing_phrase: str = ""
) -> SamplingRules:
    tokenizer, vocab_size, ends = vocabulary.tokenizer, vocabulary.size, vocabulary.end_tokens
    stops = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size))
    if params.constraint and not stops | ends:
        expected = "a token to end structured_outputs with, since the model has no end token"
        raise checks.refuse("stop_token_ids", [], expected)
    ending_tokens, budget = tuple(stops | ends), params.thinking_token_budget
    if budget is not None and params.constraint:
        expected = "None, as the grammar of a structured output or a tool call covers the reasoning"
        raise checks.refuse("thinking_token_budget", budget, expected)
    allowed, bad_words = params.allowed_token_ids, None
    if params.bad_words:
        # A constraint applies `allowed` itself.
        flags = _flags(None if params.constraint else allowed, vocab_size)
        bad_words = BadWords(params.bad_words, tokenizer, flags, ending_tokens)
    most_logprobs = vocab_size if max_logprobs < 0 else min(max_logprobs, vocab_size)

    def count(name: str, wanted: int | None) -> int:
        if wanted is None:
            return -1
        return checks.integer(name, vocab_size if wanted < 0 else wanted, 0, most_logprobs)

    biases, texts = params.logit_bias or {}, [*(params.bad_words or ()), *(params.stop or ())]
    num_ids = sum(len(each or ()) for each in (allowed, params.suppress_tokens, stops))
    num_bytes = _BYTES_A_BIAS * len(biases) + _BYTES_AN_ID * num_ids
    num_bytes += sum(_BYTES_A_TEXT + 4 * len(each) for each in texts)
    num_bytes += (bad_words.num_bytes if bad_words else 0) + 3 * vocab_size // 8 * bool(num_ids)
    thinking = None
    if budget is not None:
        thinking = ThinkingBudget(budget, tokenizer, vocab_size, closing_phrase)
    # Each end token that would complete a bad word is listed.
    num_bans = len(ending_tokens) if bad_words else 0
    return SamplingRules(
        sampling=_sampling(params, vocab_size),
        vocab_size=vocab_size,
        num_samples=params.n,
        min_tokens=params.min_tokens,
        stop_token_ids=stops if params.ignore_eos else stops | ends,
        early_banned=ending_tokens,
        banned=tuple(token for token in {*(params.suppress_tokens or ())} if token < vocab_size),
        bad_words=bad_words,
        thinking_budget=thinking,
        allowed=b"" if allowed is None else _mask(_flags(allowed, vocab_size)),
        num_logprobs=count("logprobs", params.logprobs),
        num_prompt_logprobs=count("prompt_logprobs", params.prompt_logprobs),
        list_seconds=_SECONDS_A_BIAS * len(biases) + _SECONDS_A_BAN * num_bans,
        num_bytes=num_bytes,
    )


def _sampling(params: SamplingParams, vocab_size: int) -> Sampling:
    biases = params.logit_bias or {}
    checks.integer("a token id in logit_bias", max(biases, default=0), 0, vocab_size - 1)
    greedy = params.temperature < _GREEDY_BELOW
    return Sampling(
        logit_bias=tuple(biases.items()),
        repetition_penalty=min(max(params.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        temperature=0.0 if greedy else min(params.temperature, _MAX_FACTOR),
        min_p=params.min_p,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        top_p=params.top_p,
    )


def _flags(allowed: list[int] | None, vocab_size: int) -> NDArray[np.bool_]:
    flags = np.full(vocab_size, allowed is None)
    flags[checks.token_ids("allowed_token_ids", allowed or (), vocab_size)] = True
    return flags


def _mask(flags: NDArray[np.bool_]) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes()
