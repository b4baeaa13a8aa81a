"""A validated request, as the scheduler takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from multigraft.backends.interface import Sampling
from multigraft.core.adapter import AdapterRef
from multigraft.core.images.spans import ImageSpan

# Masks and lists take the engine thread's time, so a sample pays for them from the step's budget.
# The whole budget buys this much time, and each token has a little for nothing.
_SECONDS_A_STEP, _FREE_SECONDS = 0.05, 0.0005
_SECONDS_A_BEGUN_WORD = 2e-6
_MAX_LISTED_BANS = 64  # More cost less as a mask.


class Matcher(Protocol):
    """Follows one sample through a constraint. Any method may raise, which fails the request."""

    def prepare(self) -> float:
        """Work out the next mask, and return the seconds that the next token has cost so far."""

    def token_filter(self, banned: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        """Return the next `SampleSpec`'s `banned` and `allowed`, unchanged until `advance`."""

    def advance(self, token: int) -> bool:
        """Take the sampled token, and return whether it ends the sample."""

    def fork(self) -> "Matcher":
        """A copy for a draft. Nothing that it meets changes a mask or fails a request."""

    def forced_token(self) -> int | None:
        """After `token_filter`, the likeliest token for text that must come next, if any must."""


class TextMatcher(Protocol):
    """Follows one sample's text, to know whether a stop string leaves it complete."""

    def push(self, piece: str) -> None: ...

    def is_complete(self) -> bool: ...


class Constraint(Protocol):
    """A structured output: the grammar that each output of a request must match."""

    def matcher(self) -> Matcher: ...

    def text_matcher(self) -> TextMatcher: ...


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


class Bans(NamedTuple):
    """Tokens that are not sampled. A rule that overrides `listed` overrides `unbanned` too."""

    listed: tuple[int, ...]  # all of them, or the first of a long list
    unbanned: bytes  # the mask of a long list, as `SampleSpec.allowed`; or else empty


@dataclass(frozen=True, kw_only=True, slots=True)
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
    list_seconds: float = 0.0  # about what a back end takes for each token to read the lists
    num_bytes: int = 0  # about the most that these rules and their `SamplingParams` hold
    # Whether a token needs no mask, list or prompt score, as in most requests.
    is_plain: bool = field(init=False, repr=False)
    _bans: tuple[Bans, Bans] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        late = early = _bans(self.banned, self.vocab_size)
        if self.min_tokens:
            early = _bans(self.banned + self.early_banned, self.vocab_size)
        object.__setattr__(self, "_bans", (late, early))
        masks = self.constraint, self.bad_words, self.thinking_budget, early.listed
        is_plain = not (any(masks) or self.list_seconds) and self.num_prompt_logprobs < 0
        object.__setattr__(self, "is_plain", is_plain)

    def bans(self, num_outputs: int) -> Bans:
        return self._bans[num_outputs < self.min_tokens]

    def step_share(self, mask_seconds: float, num_begun_words: int) -> float:
        """The part of a step's budget that sampling one token takes, which is usually 0."""
        seconds = mask_seconds + self.list_seconds + num_begun_words * _SECONDS_A_BEGUN_WORD
        return max(seconds - _FREE_SECONDS, 0) / _SECONDS_A_STEP


def _bans(tokens: tuple[int, ...], vocab_size: int) -> Bans:
    if len(tokens) <= _MAX_LISTED_BANS:
        return Bans(tokens, b"")
    mask = bytearray(b"\xff" * ((vocab_size + 7) // 8))
    for token in tokens:
        mask[token // 8] &= ~(1 << token % 8)
    return Bans(tokens[:1], bytes(mask))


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
    images: tuple[ImageSpan, ...] = ()  # in order; their tokens are `Vision.image_token`
    # The position from which each adapter applies, if any of them is an activated LoRA.
    activations: tuple[int, ...] = ()
    # In place of tokens, it wants the hidden states of its prompt from this position on.
    first_hidden: int | None = None
    hidden_seconds: float = 0.0  # that the listener takes for each of them, as for a large head
    # In place of tokens, it wants the logprob of each of these after one of its last positions.
    targets: Sequence[int] = ()
    is_transient: bool = False  # whether only the next few requests can use what it caches
    cache_salt: str | None = None
    tenant: Tenant = NO_TENANT
    priority: int = 0  # lower goes first, within the tenant

    @property
    def hidden_share(self) -> float:
        """The part of a step's budget that the listener takes for one hidden state."""
        return self.hidden_seconds / _SECONDS_A_STEP
