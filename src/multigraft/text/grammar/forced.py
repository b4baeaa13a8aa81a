"""Guess the next token where a grammar leaves no choice about the next byte."""

import string
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_PUNCTUATION = string.punctuation.encode()
_MAX_MASK_BYTES = 128  # that are not zero; a wider mask is taken to leave a choice


def forced_token(mask: bytes, tokenizer: "LLTokenizer") -> int | None:
    """The mask allows every spelling of a forced text, and a model mostly takes the longest token.

    llguidance's own forced bytes have no limit on their length, and change the matcher.
    """
    bits = np.frombuffer(mask, np.uint8)
    if not 0 < np.count_nonzero(bits) <= _MAX_MASK_BYTES:
        return None
    by_text: dict[bytes, int] = {}
    first = b""
    for token in np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)).tolist():
        text = tokenizer.decode_bytes([token])
        if not text.startswith(first := first or text[:1]):
            return None
        by_text[text] = token  # A byte fallback comes first, and gives way to the plain token.
    shortest, last = min(by_text), max(by_text)
    if last != shortest and not last.rstrip().strip(_PUNCTUATION):
        # Punctuation merges with what may follow, as in `":`. The commonest has the lowest id.
        return min(token for text, token in by_text.items() if text != shortest)
    return by_text[last] if all(map(last.startswith, by_text)) else None
