"""Cut tokens to a length as transformers does, so that those around the text survive."""

from collections.abc import Sequence
from itertools import chain, groupby, takewhile
from operator import eq
from typing import TYPE_CHECKING, NamedTuple, Self

from multigraft.errors import InvalidRequestError

if TYPE_CHECKING:
    import tokenizers


class Frame(NamedTuple):
    """The tokens that a tokenizer or a template writes around a text."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()
    between: Sequence[int] = ()  # the texts of a pair

    @classmethod
    def of(cls, backend: "tokenizers.Tokenizer", first: str, second: str | None = None) -> Self:
        """The special tokens that the tokenizer adds to a text, or to a pair."""
        encoding = backend.encode(first, second)
        runs: list[list[int]] = [[]]
        owned = zip(encoding.sequence_ids, encoding.ids, strict=True)
        for owner, run in groupby(owned, lambda each: each[0]):
            if owner is None:
                runs[-1] += [token for _, token in run]
            else:
                runs.append([])
        before, *rest = runs
        return cls(before, rest.pop() if rest else [], [*chain(*rest)])

    @classmethod
    def common(cls, first: Sequence[int], second: Sequence[int]) -> Self:
        """What a template writes, from its tokens for two different texts."""
        num_before = len([*takewhile(bool, map(eq, first, second))])
        first, second, before = first[num_before:], second[num_before:], first[:num_before]
        num_after = len([*takewhile(bool, map(eq, reversed(first), reversed(second)))])
        return cls(before, first[len(first) - num_after :])

    def present_in(self, tokens: Sequence[int]) -> "Frame":
        has_before = [*tokens[: len(self.before)]] == [*self.before]
        has_after = [*tokens[len(tokens) - len(self.after) :]] == [*self.after]
        return Frame(self.before if has_before else (), self.after if has_after else ())


class Truncation(NamedTuple):
    length: int | None  # None cuts nothing
    keeps_start: bool

    def cuts(self, num_tokens: int) -> bool:
        return self.length is not None and num_tokens > self.length

    def of_text(self, tokens: Sequence[int], frame: Frame) -> Sequence[int]:
        """`tokens` include the frame's."""
        if not self.cuts(len(tokens)):
            return tokens
        room, start = self._room(frame), len(frame.before)
        if self.keeps_start:
            return [*tokens[: start + room], *frame.after]
        return [*frame.before, *tokens[-room - len(frame.after) :]]

    def of_pair(self, first: Sequence[int], second: Sequence[int], frame: Frame) -> list[int]:
        """The longer text gives way first. The two do not include the frame's tokens."""
        if self.cuts(len(first) + len(second) + sum(map(len, frame))):
            room = self._room(frame)
            shorter = min(len(first), len(second), room // 2)
            count = shorter if len(first) <= len(second) else room - shorter
            first, second = self._kept(first, count), self._kept(second, room - count)
        return [*frame.before, *first, *frame.between, *second, *frame.after]

    def _kept(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        return tokens[:count] if self.keeps_start else tokens[max(len(tokens) - count, 0) :]

    def _room(self, frame: Frame) -> int:
        length, fixed = self.length or 0, sum(map(len, frame))
        if length <= fixed:
            raise InvalidRequestError(
                f"a prompt that is cut to {length:,} tokens has no room for its text, since "
                f"special tokens, a template and any query in it take {fixed:,}; "
                "raise truncate_prompt_tokens, or shorten the query"
            )
        return length - fixed
