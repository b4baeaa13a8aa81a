"""Check `SamplingParams` against one model, and put them in the core's terms."""

import numpy as np

from multigraft import checks
from multigraft.batch import Sampling
from multigraft.request import Rules
from multigraft.sampling_params import SamplingParams
from multigraft.text.vocabulary import Vocabulary

_GREEDY_BELOW = 1e-5
_MAX_FACTOR = 1e30  # so that a temperature or a penalty is finite in float32
MAX_BAD_WORD_CHARS = 65536


def compile_rules(params: SamplingParams, vocabulary: Vocabulary, max_logprobs: int) -> Rules:
    tokenizer, vocab_size, ends = vocabulary.tokenizer, vocabulary.size, vocabulary.end_tokens
    stops = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size))
    if params.form and not stops | ends:
        expected = "a token to end structured_outputs with, since the model has no end token"
        raise checks.refuse("stop_token_ids", [], expected)
    words = params.bad_words or []
    if sum(map(len, words)) > MAX_BAD_WORD_CHARS:
        raise checks.refuse("bad_words", words, f"at most {MAX_BAD_WORD_CHARS} characters in all")
    phrases = {tuple(ids) for word in words for ids in tokenizer.bad_word_sequences(word)}
    checks.token_ids("bad_words", [token for phrase in phrases for token in phrase], vocab_size)
    most_logprobs = vocab_size if max_logprobs < 0 else min(max_logprobs, vocab_size)

    def count(name: str, wanted: int | None) -> int:
        if wanted is None:
            return -1
        return checks.integer(name, vocab_size if wanted < 0 else wanted, 0, most_logprobs)

    return Rules(
        sampling=_sampling(params, vocab_size),
        vocab_size=vocab_size,
        num_samples=params.n,
        min_tokens=params.min_tokens,
        stop_token_ids=stops if params.ignore_eos else stops | ends,
        early_banned=tuple(stops | ends),
        banned=tuple(phrase[0] for phrase in phrases if len(phrase) == 1),
        banned_phrases=tuple(phrase for phrase in phrases if len(phrase) > 1),
        allowed=_mask(params.allowed_token_ids, vocab_size),
        num_logprobs=count("logprobs", params.logprobs),
        num_prompt_logprobs=count("prompt_logprobs", params.prompt_logprobs),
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


def _mask(allowed: list[int] | None, vocab_size: int) -> bytes:
    if allowed is None:
        return b""
    mask = np.zeros(vocab_size, bool)
    mask[checks.token_ids("allowed_token_ids", allowed, vocab_size)] = True
    return np.packbits(mask, bitorder="little").tobytes()
