"""A validated request, as the scheduler takes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from multigraft.backends.interface import Sampling
from multigraft.core.adapter import AdapterRef


class Matcher(Protocol):
    """Follows one sample through a constraint. Any method may raise, which fails the request."""

    def token_filter(self, banned: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        """Return the next `SampleSpec`'s `banned` and `allowed`, unchanged until `advance`."""

    def advance(self, token: int) -> bool:
        """Take the sampled token, and return whether it ends the sample."""

    def fork(self) -> "Matcher":
        """A copy for a draft. Nothing that it meets changes a mask or fails a request."""

    def forced_token(self) -> int | None:
        """After `token_filter`, the likeliest token for text that must come next, if any must."""


class Constraint(Protocol):
    """A structured output: the grammar that each output of a request must match."""

    def matcher(self) -> Matcher: ...

    def accepts(self, text: str) -> bool: ...


class BadWords(Protocol):
    """A request's bad words. Each sample keeps its own state, which starts as an empty tuple."""

    def token_filter(self, state: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        """Return the next `banned` and `allowed`, with the rules' own if there is no constraint."""

    def advance(self, state: tuple[int, ...], token: int) -> tuple[int, ...]: ...


class ThinkingBudget(Protocol):
    """A request's limit on reasoning tokens. Each sample keeps its own state."""

    def start(self, prompt: Sequence[int]) -> Any: ...

    def forced_token(self, state: Any) -> int | None:
        """The next token of the marker that ends the reasoning, once the budget is spent."""

    def advance(self, state: Any, token: int) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class SamplingRules:
    """What a request's `SamplingParams` mean for one model. Every token id is in range."""

    sampling: Sampling
    vocab_size: int
    num_samples: int = 1
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # end a sample
    early_banned: tuple[int, ...] = ()  # until there are `min_tokens`
    banned: tuple[int, ...] = ()
    bad_words: BadWords | None = None
    thinking_budget: ThinkingBudget | None = None  # never with a constraint
    allowed: bytes = b""  # as in `SampleSpec`
    constraint: Constraint | None = None  # its matchers apply `allowed` and `stop_token_ids`
    num_logprobs: int = -1  # as in `SampleSpec`
    num_prompt_logprobs: int = -1


class Tenant(NamedTuple):
    """Whose share of the engine a request uses. Without tenants, all requests have the default."""

    name: str = ""
    weight: float = 1.0


NO_TENANT = Tenant()


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request that the input processor has found able to finish alone in an empty engine."""

    prompt: Sequence[int]
    rules: SamplingRules
    max_tokens: int  # already cut to the context
    seed: int = 0  # from 0 to 2**64 - 1
    adapters: tuple[tuple[AdapterRef, float], ...] = ()
    cache_salt: str | None = None
    tenant: Tenant = NO_TENANT
    priority: int = 0  # lower goes first, within the tenant
