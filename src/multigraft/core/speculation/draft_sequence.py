"""A sequence as a draft model holds it."""

from array import array
from collections import abc
from dataclasses import replace

from multigraft.backends.interface import NO_SLOT, SampleSpec, SequenceInput
from multigraft.core.lookahead import Lookahead
from multigraft.core.sequence import Sequence


class DraftSequence(Sequence):
    """Only verified tokens count as computed. The latest draft's KV lies after them."""

    ahead: Lookahead  # holds the latest draft, and gives the specs that the base will sample with

    def __init__(
        self, served: Sequence, block_size: int, shares_cache: bool, vocab_size: int | None
    ) -> None:
        """`vocab_size` is that of a model that runs without the request's adapters."""
        self._carries_adapters = vocab_size is None
        super().__init__(served.group, served.sample, block_size, shares_cache)
        self.served, self.tokens = served, array("i")
        self.bins: list[int] = []  # for each token of the draft, by its probability
        self.num_fed = 0  # tokens of the draft that steps have computed
        self.max_tokens, self.chance = 0, 1.0  # the chance that all of the draft is accepted
        self.slots: list[int] = []  # for the states within the draft
        own_size = served.group.request.rules.vocab_size
        self._size = min(own_size, vocab_size or own_size)

    def follow(self) -> None:
        self.tokens.extend(self._known(self.served.tokens[len(self.tokens) :]))

    def verified_input(self, count: int) -> SequenceInput:
        start = self.num_computed
        specs = (self._spec(),) if count == self.num_pending else ()
        adapters = self._weights_at(start)
        parts = self.tokens[start : start + count], start, self.blocks, adapters, specs
        return SequenceInput(*parts, state=self.state, state_writes=self.state_writes)

    def drafted_input(self) -> SequenceInput:
        """Two slots take turns, so the state after the last verified token stays as it is."""
        start, state, writes = self.num_computed + self.num_fed, NO_SLOT, []
        if self.slots:
            state = self.slots[1 - self.num_fed % 2] if self.num_fed else self.state
            writes = [(start + 1, self.slots[self.num_fed % 2])]
        parts = self.ahead.tokens[-1:], start, self.blocks, self._adapters, (self._spec(),)
        return SequenceInput(*parts, state=state, state_writes=writes)

    def _weights_at(self, position: int) -> tuple[tuple[object, float], ...]:
        adapters = self.group.adapters_at(position) if self._carries_adapters else ()
        return tuple((each.draft_weights, strength) for each, strength in adapters)

    def _known(self, tokens: abc.Sequence[int]) -> abc.Sequence[int]:
        """The model's last token stands in for those that it lacks, such as an adapter's."""
        last = self._size - 1
        return tokens if max(tokens, default=0) <= last else [min(each, last) for each in tokens]

    def _spec(self) -> SampleSpec:
        spec, size = self.ahead.specs[-1], self._size
        if spec.vocab_size <= size:
            return spec._replace(num_logprobs=0)
        sampling = spec.sampling
        if bias := sampling.logit_bias:
            sampling = replace(sampling, logit_bias=tuple(each for each in bias if each[0] < size))
        return spec._replace(
            sampling=sampling,
            vocab_size=size,
            num_logprobs=0,
            history=self.tokens + array("i", self.ahead.tokens) if spec.history else (),
            banned=[token for token in spec.banned if token < size],
            allowed=spec.allowed[: (size + 7) // 8],
        )
