"""A request inside the engine, the call that it came in, and who hears of its progress."""

import hashlib
import itertools
import weakref
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from multigraft.backends.interface import Scores
from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.images.spans import span_around
from multigraft.core.request import Request
from multigraft.errors import MultigraftError
from multigraft.model.pooling.pooler import Floats, Head

if TYPE_CHECKING:
    from multigraft.core.sequence import Sequence

LoadedBlend = tuple[tuple[LoadedAdapter, float], ...]


class RequestListener(Protocol):
    """Receives the events of one request."""

    def on_start(self, adapter_digest: str | None, num_cached_tokens: int) -> None: ...

    def on_prompt_scores(self, scores: list[Scores]) -> None:
        """Called for each chunk, before any `on_token`. The prompt's first token has no score."""

    def on_hidden(self, hidden: Floats, head: Head) -> None:
        """Called in place of `on_token`, once for each row and in order. `head` is an adapter's."""

    def on_token(
        self, sample: int, token: int, scores: Scores | None, finish_reason: str | None
    ) -> bool:
        """Only a last token has a `finish_reason`. Returns whether the sample is over."""

    def on_end(self, error: MultigraftError | None) -> None:
        """Called exactly once, after all other events."""


@dataclass(eq=False, slots=True)
class Call:
    """The requests of one priority that came in one HTTP request or Python call."""

    key: abc.Hashable
    tenant: str
    priority: int
    number: int  # of its first request
    waiting: dict["SequenceGroup", None] = field(default_factory=dict)  # with samples to start
    preempted: list["Sequence"] = field(default_factory=list)  # oldest first
    running: list["Sequence"] = field(default_factory=list)  # with blocks; oldest first
    work: float = 0.0  # on the policy's virtual clock
    last_step: int = 0  # in which its stream had a seat
    image_turn: int = 0  # in its tenant's queue for reading images; 0 until it has one to read


@dataclass(eq=False, slots=True, weakref_slot=True)
class SequenceGroup:
    request: Request
    listener: RequestListener
    number: int  # in order of arrival
    call: Call
    adapters: LoadedBlend = ()  # held from its start to its end
    num_prompt_scores: int = 0  # positions that are scored already, or need no score
    next_hidden: int | None = None  # the first position whose hidden state is still wanted
    prompt_hashes: list[bytes] = field(default_factory=list)  # which its samples share
    # The sequence that is computing a prefix of this one's, and where that prefix ends. It may have
    # other adapters after the prefix, whose weights a strong reference would keep past its end.
    awaited: tuple[weakref.ref["Sequence"], int] | None = None
    num_samples_admitted: int = 0
    num_samples_finished: int = 0
    ended: bool = False
    is_bidirectional: bool = False  # whether its spans are
    substitutes: Mapping[int, int] | None = None  # as in `Spec`
    refs: frozenset[AdapterRef] = field(init=False)
    # The positions within the prompt at which an activated LoRA joins, in rising order.
    activations: tuple[int, ...] = ()
    _starts: tuple[int, ...] = ()  # of each adapter, if any is activated
    _thinking_start: tuple[object] | None = None  # once it is known

    def __post_init__(self) -> None:
        self.refs = frozenset(ref for ref, _ in self.request.adapters)
        self.next_hidden = self.request.first_hidden
        if targets := self.request.targets:
            self.num_prompt_scores = len(self.request.prompt) - len(targets)
        if starts := self.request.activations:
            if self.is_bidirectional:  # A span is one input, and so has one set of adapters.
                spans = self.request.images
                starts = tuple(s.start if (s := span_around(spans, at)) else at for at in starts)
            self._starts, length = starts, len(self.request.prompt)
            self.activations = tuple(sorted({at for at in starts if 0 < at < length}))

    @property
    def is_pooling(self) -> bool:
        return self.next_hidden is not None

    @property
    def is_scoring(self) -> bool:
        request = self.request
        return request.rules.num_prompt_logprobs >= 0 and (
            bool(request.targets) or self.num_prompt_scores < len(request.prompt) - 1
        )

    def targets_until(self, end: int) -> abc.Sequence[int]:
        """The tokens that follow the positions before `end` which still need a score."""
        prompt, targets = self.request.prompt, self.request.targets
        if not targets:
            return prompt[self.num_prompt_scores + 1 : end + 1]
        first = len(prompt) - len(targets)
        return targets[self.num_prompt_scores - first : max(end - first, 0)]

    @property
    def is_awaiting(self) -> bool:
        if not self.awaited:
            return False
        other, position = self.awaited[0](), self.awaited[1]
        return bool(other and other.capacity and other.num_computed < position)

    @property
    def thinking_start(self) -> object:
        """The thinking budget's first state. Samples share it, as it may scan the whole prompt."""
        budget = self.request.rules.thinking_budget
        if not self._thinking_start:
            self._thinking_start = (budget and budget.start(self.request.prompt),)
        return self._thinking_start[0]

    @property
    def adapter_digest(self) -> str | None:
        return blend_digest(self.adapters)

    def adapters_at(self, position: int) -> LoadedBlend:
        if not (starts := self._starts):
            return self.adapters
        return tuple(itertools.compress(self.adapters, (start <= position for start in starts)))


def blend_digest(adapters: LoadedBlend) -> str | None:
    """The adapter's own digest, or a digest of a blend's digests and strengths."""
    parts = [(adapter.digest, strength) for adapter, strength in adapters]
    if len(parts) == 1 and parts[0][1] == 1:
        return parts[0][0]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None
