"""Turns a sequence's tokens into text as they are sampled."""

import codecs
import re
from collections.abc import Collection, Sequence

from multigraft.text.stops import StopAutomaton, StopFinder, StopMatch
from multigraft.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3
_CONTINUATION_BYTES = range(0x80, 0xC0)
_PLACEHOLDERS = re.compile("[\ud800-\udfff]")


class TextRules:
    """Which tokens a request's text leaves out, and what stops it. The samples share one."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        markers: Collection[str] = (),
    ) -> None:
        """A special token among `markers` is never skipped, because a parser has to find it."""
        self.token_bytes, self.include_stop = tokenizer.token_bytes, include_stop
        stops = {string: string for string in stop if string}
        special = self.token_bytes.skippable if skip_special_tokens else {}
        self.skipped_ids = self.token_bytes.skippable_ids if special else frozenset()
        if kept := {special[marker] for marker in markers if marker in special}:
            self.skipped_ids -= kept

        # A stop string that holds a skipped token matches that token's id.
        joined = "\0".join(stops)
        named = [name for name in special if name in joined] if joined else []
        by_name = {name: _placeholder(special[name]) for name in named if name not in markers}
        self.placeholders = {special[name]: text for name, text in by_name.items()}
        by_id: dict[str, str] = {}
        if by_name:
            names = re.compile("|".join(map(re.escape, sorted(by_name, key=len, reverse=True))))
            patterns = {names.sub(lambda name: by_name[name[0]], each): each for each in stops}
            by_id = {key: each for key, each in patterns.items() if key != each}
        self.stops = StopAutomaton(stops) if stops else None
        self.stops_by_id = StopAutomaton(by_id) if by_id else None
        self.num_bytes = sum(each.num_bytes for each in (self.stops, self.stops_by_id) if each)


class Detokenizer:
    """Streams one sequence's text, holding back broken characters and possible stop strings.

    Each token's bytes go through an incremental UTF-8 decoder. The `DecodeStream` of tokenizers
    is not used, because it decodes a run of invalid bytes again for each token that extends it.
    """

    def __init__(self, rules: TextRules, prompt_token_ids: Sequence[int]) -> None:
        self.stopped: str | None = None
        self._rules, self._token_bytes = rules, rules.token_bytes
        self._skipped_ids = rules.skipped_ids
        self._in_text = StopFinder(rules.stops) if rules.stops else None
        self._by_id = StopFinder(rules.stops_by_id) if rules.stops_by_id else None
        self._held = ""
        self._length = 0  # of all the text so far, shown or not

        tail = self._last_bytes(prompt_token_ids)
        self._at_start = not tail
        self._undecoded = tail[codecs.utf_8_decode(tail, "replace")[1] :]
        # What the prompt's unfinished character becomes if the output does not complete it.
        self._prompt_remnant = self._unfinished()

    def offset(self, token_id: int) -> int:
        """The index in the text of the character in which the next token begins."""
        is_skipped = token_id in self._skipped_ids
        data = b"" if is_skipped else self._token_bytes.within_text(token_id)
        if not data or data[0] in _CONTINUATION_BYTES or self._prompt_remnant:
            return self._length
        return self._length + len(self._unfinished())

    def push(self, token_id: int, check_stop: bool = True) -> str:
        """Adds a token, and returns the text that is now safe to show.

        Without `check_stop`, a stop string that ends in this token is ordinary text. One that
        only begins here can still match later.
        """
        if token_id in self._skipped_ids:
            data = None
        elif self._at_start:
            data = self._token_bytes.opening_text(token_id)
            self._at_start = data is None
        else:
            data = self._token_bytes.within_text(token_id)
        piece = self._decode(data or b"")
        if not self._in_text:
            return piece

        text = self._held + piece
        match = self._in_text.push(piece, check_stop)
        num_held = len(self._in_text.held)
        if self._by_id:
            found = self._by_id.push(self._rules.placeholders.get(token_id, piece), check_stop)
            num_held = max(num_held, len(_visible(self._by_id.held)))
            if found and not (match and len(match.rest) > len(_visible(found.rest))):
                match = StopMatch(_visible(found.rest), _visible(found.pattern), found.stop)
        if match:
            self.stopped = match.stop
            before = text[: len(text) - len(match.rest)]
            return before + match.pattern if self._rules.include_stop else before
        num_safe = len(text) - num_held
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

    def _unfinished(self) -> str:
        """What the bytes that wait for the rest of their character become if it never comes."""
        return self._undecoded.decode(errors="replace")

    def _decode(self, data: bytes, final: bool = False) -> str:
        data = self._undecoded + data
        text, num_decoded = codecs.utf_8_decode(data, "replace", final)
        self._undecoded = data[num_decoded:]
        if text and self._prompt_remnant:
            text, self._prompt_remnant = text.removeprefix(self._prompt_remnant), ""
        self._length += len(text)
        return text


def decoded_offsets(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[int]:
    """Where each token begins in the text that `Tokenizer.decode` gives."""
    detokenizer = Detokenizer(TextRules(tokenizer, skip_special_tokens=False), ())
    offsets = []
    for token_id in token_ids:
        offsets.append(detokenizer.offset(token_id))
        detokenizer.push(token_id)
    return offsets


def _placeholder(token_id: int) -> str:
    """A token's id as two surrogates, which no decoded text can hold."""
    return chr(0xD800 + (token_id >> 10) % 1024) + chr(0xDC00 + token_id % 1024)


def _visible(text: str) -> str:
    return _PLACEHOLDERS.sub("", text)
