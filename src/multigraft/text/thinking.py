"""Ends a sample's reasoning once it has used `thinking_token_budget`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from multigraft.text.bad_words import control_token_ids
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tool_calls.formats import REASONING_FORMATS
from multigraft.utils import checks

# The first token of a closing marker ends the reasoning, and a model that wrote it writes the rest.
_FORMATS = {
    token.encode(): each
    for each in REASONING_FORMATS.values()
    for token in each.tokens or [each.closing]
    if each.closing.startswith(token)
}
_CLOSINGS = {each.opening.encode(): closing for closing, each in _FORMATS.items()}
_OPENING_TOKENS = frozenset(
    token.encode()
    for each in REASONING_FORMATS.values()
    for token in each.tokens
    if token in each.opening
)


def closing_phrase(config: Mapping[str, object]) -> str:
    """What vLLM's `reasoning_config` puts before the closing marker, once a budget is spent."""
    start_key, end_key = "reasoning_start_str", "reasoning_end_str"
    for key in sorted(config.keys() - {start_key, end_key}):
        raise checks.refuse("a key of reasoning_config", key, f"{start_key} or {end_key}")
    start, end = config.get(start_key), config.get(end_key)
    for each in REASONING_FORMATS.values():
        text = end or each.closing
        if (start or each.opening) == each.opening and str(text).endswith(each.closing):
            return str(text).removesuffix(each.closing)
    markers = ", ".join({f"{x.opening} and {x.closing}": None for x in REASONING_FORMATS.values()})
    expected = f"a known pair of markers, perhaps with words before the second: {markers}"
    raise checks.refuse("reasoning_config", (start, end), expected)


class State(NamedTuple):
    closing: bytes = b""  # the marker that ends the reasoning; empty until the reasoning starts
    tail: bytes = b""  # the end of the output, in which a marker may have begun
    num_tokens: int = 0  # since the reasoning started


class ThinkingBudget:
    """Reasoning starts if the output begins with an opening marker, or the prompt leaves one open.

    The state None means that the reasoning is over, or that the output has none.
    """

    def __init__(
        self, budget: int, tokenizer: Tokenizer, vocab_size: int, phrase: str = ""
    ) -> None:
        self._budget, self._token_bytes = budget, tokenizer.token_bytes
        self._control_ids = control_token_ids(tokenizer.token_bytes)
        self._closing_tokens = {
            closing: checks.token_ids(
                "thinking_token_budget's marker",
                tokenizer.encode((phrase if budget else "") + each.end, add_special_tokens=False),
                vocab_size,
            )
            for closing, each in _FORMATS.items()
        }

    def start(self, prompt: Sequence[int]) -> State:
        """Only the prompt's last turn counts, because earlier turns may quote a marker."""
        pieces = []
        for token in reversed(prompt):
            piece = self._token_bytes.within_text(token)
            if token in self._control_ids and piece not in _OPENING_TOKENS:
                break
            pieces.append(piece)
        turn = b"".join(reversed(pieces))
        for opening, closing in _CLOSINGS.items():
            if turn.rfind(opening) > turn.rfind(closing):
                return State(closing)
        return State()

    def forced_token(self, state: State | None) -> int | None:
        if state is None or not state.closing or state.num_tokens < self._budget:
            return None
        return self._closing_tokens[state.closing][state.num_tokens - self._budget]

    def advance(self, state: State | None, token: int) -> State | None:
        if state is None:
            return None
        piece = self._token_bytes.within_text(token)
        text, closing, num_tokens = state.tail + piece, state.closing, state.num_tokens + 1
        if closing:
            # A forced closing goes on to the start of the answer.
            has_closed = closing in text and num_tokens <= self._budget
            if has_closed or num_tokens == self._budget + len(self._closing_tokens[closing]):
                return None
            return State(closing, text[-len(closing) :], num_tokens)
        if token in self._token_bytes.skippable_ids and piece not in _OPENING_TOKENS:
            return state  # A special token is hidden from the reasoning parser.
        text = text.lstrip()
        for opening, closing in _CLOSINGS.items():
            if text.startswith(opening):
                return State(closing, text.removeprefix(opening))
        return State(tail=text) if any(each.startswith(text) for each in _CLOSINGS) else None
