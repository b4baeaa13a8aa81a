"""Finds the tokens of an answer's parts, for the count of reasoning tokens and for logprobs."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from multigraft.api.logprobs import PackedLogprobs, packed
from multigraft.api.outputs import CompletionOutput
from multigraft.server.generation.builder import Object
from multigraft.server.generation.pieces import lazy_list
from multigraft.server.openai.choices import token_logprobs
from multigraft.text.detokenizer import Detokenizer, TextRules
from multigraft.text.tokenizer import Tokenizer


class AnswerTokens:
    """A parser sees only text, so each part is looked up in the text that it has been given."""

    def __init__(
        self, tokenizer: Tokenizer, rules: TextRules, num_logprobs: int | None, spells_ids: bool
    ) -> None:
        self.ids = array("i")
        self.num_reasoning = 0  # from the output's start to the reasoning's last token
        self._num_logprobs = num_logprobs
        self._entry = partial(token_logprobs, tokenizer, num_logprobs, spells_ids)
        self._detokenizer = Detokenizer(rules, ())  # Outputs have offsets only with logprobs.
        self._offsets, self._positions = array("i"), list[PackedLogprobs]()
        self._texts: list[str] = []
        self._num_chars = self._text_end = self._next_token = 0

    def add(self, sample: CompletionOutput) -> Iterator[tuple[str, bool]]:
        """Yield the text for the parser, and whether it is the last. Logprobs need it by token."""
        self.ids.extend(sample.token_ids)
        self._offsets.extend(sample.text_offsets)
        self._positions += packed(sample.logprobs or [])
        start, size = self._num_chars, len(sample.text)
        cuts = [at - start for at in sample.text_offsets if start < at < start + size]
        for begin, end in zip([0, *cuts], [*cuts, size], strict=True):
            self._texts.append(text := sample.text[begin:end])
            self._num_chars += len(text)
            yield text, sample.finished() and end == size

    def count_reasoning(self, num_chars: int) -> None:
        """Count the tokens that begin in the output's first characters."""
        for token in self.ids[self.num_reasoning :]:
            if self._detokenizer.offset(token) >= num_chars:
                break
            self._detokenizer.push(token)
            self.num_reasoning += 1

    def end_reasoning(self, reasoning: str) -> None:
        self.count_reasoning("".join(self._texts).find(reasoning) + len(reasoning))

    def of_text(self, piece: str, is_first: bool) -> range:
        """The tokens of a message's next piece, if logprobs were asked for."""
        if not (offsets := self._offsets):
            return range(0)
        if is_first:
            self._text_end = max("".join(self._texts).rfind(piece), self._text_end)
            begun_at = offsets[bisect_right(offsets, self._text_end) - 1]
            self._next_token = max(self._next_token, bisect_left(offsets, begun_at))
        self._text_end += len(piece)
        first = self._next_token
        self._next_token = max(first, bisect_left(offsets, self._text_end))
        return range(first, self._next_token)

    def logprobs(self, spans: Sequence[range]) -> Iterable[Object]:
        size = sum(map(len, spans)) * ((self._num_logprobs or 0) + 1)
        return lazy_list(map(self._position, chain(*spans)), size) if size else []

    def _position(self, index: int) -> Object:
        return self._entry(self.ids[index], self._positions[index])
