"""Keeps `bad_words` out of an output, whichever tokens would spell them.

A token is banned if it completes a bad word. The word must start and end at the edge of a token or
of a word. So no spelling of "cat" comes out, and the token " category" still can.
"""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from multigraft.text.token_bytes import TokenBytes
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils import checks

MAX_CHARS = 65536
_MAX_MASKS = 256  # cached for one request
# A run of letters and digits, or any other character. The ranges hold scripts such as Thai and
# Chinese, where a word can start at any character.
_PIECE = re.compile(r"[^\W_\u0e00-\u1dff\u2000-\U0010ffff]+|.", re.DOTALL)
_ROOT = 0
_FEW_TOKENS = 32  # Up to this many are copied, and more stay a view of the index.
_BYTES_A_NODE, _BYTES_AN_ARRAY = 110, 300

State = tuple[int, ...]  # the trie nodes of the words that the output has begun
Tokens = NDArray[np.int32]


class BadWords:
    """A trie of the words' bytes. Each node knows the tokens that would complete a word from it."""

    def __init__(
        self,
        words: Sequence[str],
        tokenizer: Tokenizer,
        allowed: NDArray[np.bool_],
        end_tokens: Sequence[int],
    ) -> None:
        """`allowed` has a flag for each token that the request's other rules allow."""
        spellings = _spellings(words)
        self._index = index = _index_of(tokenizer)
        self._children: dict[int, int] = {}  # by 256 * node + byte
        nodes, rests = [], []
        for word in spellings:
            node = _ROOT
            for position, byte in enumerate(word):
                if position and len(word) - position <= index.max_token_bytes:
                    nodes.append(node)
                    rests.append(hash(word[position:]))
                node = self._children.setdefault(256 * node + byte, len(self._children) + 1)
        found: dict[int, list[Tokens]] = defaultdict(list)
        for number, tokens in index.prefixes.find(rests):
            found[nodes[number]].append(tokens)
        self._completions = {node: _joined(arrays) for node, arrays in found.items()}
        # A tokenizer may have more tokens than the model.
        usable = np.ones(max(len(allowed), len(index.texts)), bool)
        for _, tokens in index.spans.find([*map(hash, spellings)]):
            usable[tokens] = False
        ends = np.array(end_tokens, np.int32)
        limits = partial(_limits, self._completions, usable, allowed, ends)
        self._limits = lru_cache(_MAX_MASKS)(limits)
        arrays = [each for arrays in self._completions.values() for each in arrays]
        self.num_bytes = (
            _BYTES_A_NODE * len(self._children)
            + sum(_BYTES_AN_ARRAY + each.nbytes * each.flags.owndata for each in arrays)
            + 2 * len(usable)
            + min(_MAX_MASKS, 2 ** len(found)) * (len(allowed) // 8 + 40 * len(ends))
        )

    def token_filter(self, state: State) -> tuple[tuple[int, ...], bytes]:
        return self._limits(tuple(node for node in state if node in self._completions))

    def advance(self, state: State, token: int) -> State:
        index = self._index
        text = index.texts[token] if token < len(index.texts) else b""
        ends = [self._walk(node, text) for node in state]
        ends += [self._walk(_ROOT, text[start:]) for start in index.edges(token, text)[:-1]]
        if token in index.special_ids:  # A hidden token joins the text on either side.
            ends += state
        return tuple(dict.fromkeys(filter(None, ends)))

    def _walk(self, node: int, text: bytes) -> int:
        for byte in text:
            if not (node := self._children.get(256 * node + byte, _ROOT)):
                break
        return node


def _joined(arrays: list[Tokens]) -> list[Tokens]:
    """The same tokens in as few arrays as memory allows, since a mask pays for each array."""
    few = [each for each in arrays if len(each) <= _FEW_TOKENS]
    if len(few) < 2:
        return arrays
    return [np.concatenate(few), *(each for each in arrays if len(each) > _FEW_TOKENS)]


def _limits(
    completions: dict[int, list[Tokens]],
    usable: NDArray[np.bool_],
    allowed: NDArray[np.bool_],
    end_tokens: Tokens,
    nodes: State,
) -> tuple[tuple[int, ...], bytes]:
    usable = usable.copy()
    for node in nodes:
        for tokens in completions[node]:
            usable[tokens] = False
    # End tokens are banned apart from the mask, because a finished grammar overrides that ban.
    banned = tuple(end_tokens[~usable[end_tokens]].tolist())
    usable[end_tokens] = True
    return banned, np.packbits(usable[: len(allowed)] & allowed, bitorder="little").tobytes()


def _spellings(words: Sequence[str]) -> list[bytes]:
    """In UTF-8, without leading space as in vLLM, and with accents encoded either way."""
    if sum(map(len, words)) > MAX_CHARS:
        raise checks.refuse("bad_words", words, f"at most {MAX_CHARS} characters in all")
    found: dict[bytes, None] = {}
    for number, given in enumerate(words):
        if not (word := given.lstrip()):
            raise checks.refuse(f"bad_words[{number}]", given, "some visible text")
        try:
            for each in (word, *(unicodedata.normalize(form, word) for form in ("NFC", "NFD"))):
                found[each.encode()] = None
        except UnicodeEncodeError:
            raise checks.refuse(f"bad_words[{number}]", given, "valid Unicode") from None
    return [*found]


class _Table:
    """Tokens by the 64-bit hash of a text. A dict of the texts would take ten times the memory."""

    def __init__(self, texts_by_token: Iterable[set[bytes]]) -> None:
        hashes, counts = array("q"), []
        for texts in texts_by_token:
            hashes.extend(map(hash, texts))
            counts.append(len(texts))
        order = np.argsort(hashes)
        self._hashes = np.asarray(hashes)[order]
        self._tokens = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order]

    def find(self, hashes: list[int]) -> Iterator[tuple[int, Tokens]]:
        """The position of each hash that has tokens, and those tokens."""
        starts = np.searchsorted(self._hashes, hashes, "left").tolist()
        ends = np.searchsorted(self._hashes, hashes, "right").tolist()
        for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if start < end:
                yield number, self._tokens[start:end]


class _Index:
    """The parts of a vocabulary's tokens that a word, or the rest of one, could be."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.texts = tokenizer.token_bytes.texts(tokenizer.size)
        self.max_token_bytes = max(map(len, self.texts))
        self.special_ids = tokenizer.token_bytes.special_ids
        self._control_ids = control_token_ids(tokenizer.token_bytes)
        tokens = [(text, self.edges(token, text)) for token, text in enumerate(self.texts)]
        self.prefixes = _Table({text[:end] for end in edges[1:]} for text, edges in tokens)
        self.spans = _Table(
            {text[start:end] for number, end in enumerate(edges) for start in edges[:number]}
            for text, edges in tokens
        )

    def edges(self, token: int, text: bytes) -> list[int]:
        """The offsets at which a word can start or end. "think" is no word of </think>."""
        if token in self._control_ids or text.isalnum():
            return [0, len(text)]
        pieces = _PIECE.findall(text.decode(errors="surrogateescape"))
        return [0, *accumulate(len(piece.encode(errors="surrogateescape")) for piece in pieces)]


def control_token_ids(token_bytes: TokenBytes) -> frozenset[int]:
    """Special tokens, and added tokens such as <tool_call> that are not flagged as special."""
    return frozenset(
        token
        for text, (token, is_special) in token_bytes.added.items()
        if is_special or text[:1] + text[-1:] in ("<>", "[]")
    )


_indexes = WeakKeyDictionary[TokenBytes, _Index]()


def _index_of(tokenizer: Tokenizer) -> _Index:
    """Requests that arrive together build a vocabulary's index once."""
    if (index := _indexes.get(key := tokenizer.token_bytes)) is None:
        with key.index_lock:
            index = _indexes[key] = _indexes.get(key) or _Index(tokenizer)
    return index
