"""The bytes that each token adds to a text."""

import re
import threading
from typing import TYPE_CHECKING

from multigraft.text.panics import explained_panics
from multigraft.text.tool_calls.formats import REASONING_FORMATS
from multigraft.utils.fork import after_fork

if TYPE_CHECKING:
    import tokenizers

_REPLACEMENT = "\ufffd"
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell these bytes as U+0100 onwards, and all others as in Latin-1.
_SHIFTED_BYTES = bytes([*range(0x21), *range(0x7F, 0xA1), 0xAD])


class TokenBytes:
    """A table from token ids to bytes, filled as it is used. An unknown id has no bytes."""

    def __init__(self, backend: "tokenizers.Tokenizer") -> None:
        self._backend = backend
        self._known: dict[int, bytes] = {}
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: (index, token.special) for index, token in added.items()}
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.special_ids = frozenset(self.special.values())
        formats = [each for each in REASONING_FORMATS.values() if each.tokens <= self.added.keys()]
        # Without its markers, reasoning would run into the answer, so they are never skipped.
        self.reasoning_markers = frozenset().union(*(each.tokens for each in formats))
        self.skippable = {k: v for k, v in self.special.items() if k not in self.reasoning_markers}
        self.skippable_ids = frozenset(self.skippable.values())
        # The format of a model whose chats must keep reasoning apart from content.
        self.separate_reasoning = next((each for each in formats if each.key), None)
        self._literal = self._literal_tokens()
        self._reset_lock()
        after_fork(self._reset_lock)

    def _reset_lock(self) -> None:
        self.index_lock = threading.Lock()  # held while an index of all the tokens is built

    def within_text(self, token_id: int) -> bytes:
        data = self._known.get(token_id)
        if data is None:
            data = self._known[token_id] = self._decode(token_id, after="a")
        return data

    def texts(self, size: int) -> list[bytes]:
        """`within_text` for the first `size` tokens, without keeping them all."""
        return [self._decode(token_id, after="a") for token_id in range(size)]

    def opening_text(self, token_id: int) -> bytes | None:
        """A first token's bytes, where some tokenizers drop a space. None for an unknown id."""
        if self._backend.id_to_token(token_id) is None:
            return None
        return self._decode(token_id, after="")

    def _literal_tokens(self) -> dict[int, bytes]:
        """A byte-level decoder would take the "è" of an added token for the spelling of a byte."""
        added = [name for name in self.added if not name.isascii()]
        if not added or self._read("Ġ", after="a") != " ":
            return {}
        literal = {}
        for name in added:
            # An entry of the vocabulary that was added again, such as "Ġthe", keeps its meaning.
            text = "".join(self._read(name, after="a").split())
            is_entry = self._backend.model.token_to_id(name) is not None
            if not is_entry or _REPLACEMENT in text or not text.isprintable():
                literal[self.added[name][0]] = name.encode()
        return literal

    def _read(self, token: str, after: str) -> str:
        tokens = [after, token] if after else [token]
        decoder = self._backend.decoder
        with explained_panics():
            text: str = " ".join(tokens) if decoder is None else decoder.decode(tokens)
        return text.removeprefix(after)

    def _decode(self, token_id: int, after: str) -> bytes:
        if token_id in self._literal:
            return self._literal[token_id]
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        text = self._read(token, after)
        if _REPLACEMENT not in text or _REPLACEMENT in token:
            return text.encode()
        # The token holds part of a character, which the decoder has no way to return.
        if fallback := _FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(fallback[1])
        return bytes(code if code < 256 else _SHIFTED_BYTES[code - 256] for code in map(ord, token))
