"""How a caller asks for tokens, with vLLM's names, defaults and meanings."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Any, Self

from multigraft.api.request_fields import FIELDS, NearMisses, Refused
from multigraft.api.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
from multigraft.api.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
from multigraft.api.structured_outputs import structured_outputs
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

MAX_SAMPLES = 16384
MAX_STOPS, MAX_STOP_CHARS = 1024, 65536
SMALLEST_TOP_P = 1e-9  # for a top_p of 0, which OpenAI and transformers take and vLLM does not
_MEANINGFUL_NONE = ("max_tokens",)


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class SamplingParams:
    """None, for any field but `max_tokens`, means its default."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: Any = None  # or what becomes a StructuredOutputsParams: a dict, a class
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    guided_decoding: Any = None  # the older name of `structured_outputs`
    thinking_token_budget: int | None = None  # the most tokens of reasoning; -1 for no limit
    suppress_tokens: list[int] | None = None  # never sampled; the name is from transformers

    def __post_init__(self) -> None:
        for each in fields(self):
            if getattr(self, each.name) is None and each.name not in _MEANINGFUL_NONE:
                setattr(self, each.name, each.default)
        self._check_counts()
        self._check_distribution()
        self._check_output()

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        return cls(**values)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def checked_copy(self) -> Self:
        """Copy and check again, refusing an attribute that the caller set as if it were a field."""
        for name in vars(self).keys() - self.__dataclass_fields__.keys():
            kind, value = FIELDS.get(name), getattr(self, name)
            if isinstance(kind, Refused) and kind.asks(value):
                raise InvalidRequestError(f"{name} is not supported; {kind.instead}")
            if not kind and (meant := _NEAR_MISSES.of(name)):
                raise InvalidRequestError(f"{name!r} is not a field; did you mean {meant!r}?")
        return replace(self)

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        """The structured output that was asked for, under either of its two names."""
        constraint: StructuredOutputsParams | None = self.structured_outputs or self.guided_decoding
        return constraint

    def _check_counts(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        if self.best_of not in (None, self.n):
            raise checks.refuse("best_of", self.best_of, f"None or n, which is {self.n}")
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        most = self.max_tokens or 2**63 - 1
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, most)
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        for name in ("logprobs", "prompt_logprobs"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, 1 if value is True else value, -1))

    def _check_distribution(self) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(self, name, checks.number(name, getattr(self, name), -2, 2))
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.positive("top_p", self.top_p, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_set("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refuse("allowed_token_ids", [], "None or at least one token id")
        if self.suppress_tokens is not None:
            self.suppress_tokens = _token_set("suppress_tokens", self.suppress_tokens)
        self.bad_words = [] if self.bad_words is None else checks.texts("bad_words", self.bad_words)
        for name in ("structured_outputs", "guided_decoding"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, structured_outputs(name, value))
        if self.structured_outputs and self.guided_decoding:
            expected = "None, since structured_outputs is given"
            raise checks.refuse("guided_decoding", self.guided_decoding, expected)

    def _check_output(self) -> None:
        for name in (
            "ignore_eos",
            "detokenize",
            "skip_special_tokens",
            "include_stop_str_in_output",
        ):
            setattr(self, name, checks.flag(name, getattr(self, name)))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.refuse("output_kind", self.output_kind, "a RequestOutputKind")
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else _token_set("stop_token_ids", ids)
        self.stop = [] if self.stop is None else checks.texts("stop", self.stop)
        if len(self.stop) > MAX_STOPS or sum(map(len, self.stop)) > MAX_STOP_CHARS:
            limits = f"at most {MAX_STOPS} strings, with {MAX_STOP_CHARS} characters in all"
            raise checks.refuse("stop", self.stop, limits)
        if self.stop and not self.detokenize:
            raise checks.refuse("detokenize", False, "True, because stop strings need the text")


_NEAR_MISSES = NearMisses(each.name for each in fields(SamplingParams))


def _token_set(name: str, values: object) -> list[int]:
    """Without repeats, so that no list is longer than the vocabulary."""
    return [*dict.fromkeys(checks.token_ids(name, values))]


def _logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise checks.refuse("logit_bias", biases, "a mapping from token ids to numbers")
    result = {}
    for key, value in biases.items():
        with suppress(ValueError):
            key = int(key) if isinstance(key, str) else key  # JSON's keys are strings
        token = checks.integer("a token id in logit_bias", key, 0, 2**31 - 1)
        if isinstance(value, float | int) and not isinstance(value, bool) and abs(value) > 100:
            value = 100 if value > 0 else -100
        result[token] = checks.number(f"logit_bias[{token}]", value, -100, 100)
    return result
