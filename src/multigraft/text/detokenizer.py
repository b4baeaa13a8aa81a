"""Turns a sequence's tokens into text as they are sampled."""

import codecs
from collections.abc import Sequence

from multigraft.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """Streams one sequence's text, holding back broken characters and possible stop strings.

    Each token's bytes go through an incremental UTF-8 decoder. The `DecodeStream` of tokenizers
    is not used, because it decodes a run of invalid bytes again for each token that extends it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        *,
        skip_special_tokens: bool,
        stop: Sequence[str],
        include_stop: bool,
    ) -> None:
        self.stopped: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._skipped_ids = self._token_bytes.special_ids if skip_special_tokens else frozenset()
        self._stops = [string for string in stop if string]
        self._include_stop = include_stop
        self._held = ""

        tail = self._last_bytes(prompt_token_ids)
        self._at_start = not tail
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(tail)
        # What the prompt's unfinished character becomes if the output does not complete it.
        self._prompt_remnant = self._utf8.getstate()[0].decode(errors="replace")

    def push(self, token_id: int, check_stop: bool = True) -> str:
        """Adds a token, and returns the text that is now safe to show.

        Without `check_stop`, a stop string that ends in this token is ordinary text. One that
        only begins here can still match later.
        """
        if token_id in self._skipped_ids:
            return ""
        if self._at_start:
            data = self._token_bytes.opening_text(token_id)
            self._at_start = data is None
        else:
            data = self._token_bytes.within_text(token_id)
        text = self._decode(data or b"")
        if not self._stops:
            return text

        text = self._held + text
        if check_stop and (match := self._first_match(text)):
            start, self.stopped = match
            return text[: start + len(self.stopped) if self._include_stop else start]
        num_safe = min(_partial_match_start(text, stop) for stop in self._stops)
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        """Ends the sequence, and returns the text that was held back."""
        if self.stopped is not None:
            return ""
        held, self._held = self._held, ""
        return held + self._decode(b"", final=True)

    def _last_bytes(self, token_ids: Sequence[int]) -> bytes:
        tail = b""
        for token_id in reversed(token_ids):
            if token_id not in self._skipped_ids:
                tail = self._token_bytes.within_text(token_id) + tail
            if len(tail) >= _MAX_UNFINISHED_BYTES:
                break
        return tail

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._utf8.decode(data, final)
        if text and self._prompt_remnant:
            text, self._prompt_remnant = text.removeprefix(self._prompt_remnant), ""
        return text

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """The earliest stop string that ends past the held text; on a tie, the shortest."""
        matches = [
            (start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches) if matches else None


def _partial_match_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that more text could turn into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
