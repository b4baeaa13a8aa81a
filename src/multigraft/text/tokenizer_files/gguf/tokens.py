"""A GGUF file's tokens, as they were before llama.cpp's converter padded and respelled them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from multigraft.errors import ModelError

SPACE = "▁"  # as SentencePiece spells it
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
_LLAMA_ROLES = {"unk": 0, "bos": 1, "eos": 2}
# Older converters give padding any type but the normal one.
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")
_MARKUP = re.compile(r"<.+>|\[.+\]")
# The converter marks only some of these as control tokens.
_GEMMA4_SPECIAL = re.compile(r'<(pad|eos|bos|unk|mask)>|<\|[a-z_"]+\|?>|<[a-z_]+\|>')
_MAX_ADDED_CHARS = 2**20  # Each takes many bytes in the automaton that finds added tokens.

T = TypeVar("T")


@dataclass(frozen=True)
class Metadata:
    """The keys that begin with `tokenizer.`. A file may give any type of value for any key."""

    values: Mapping[str, Any]

    def get(self, key: str, kind: type[T], default: T) -> T:
        if type(value := self.values.get(f"tokenizer.{key}", default)) is not kind:
            raise ModelError(f"tokenizer.{key} is {value!r:.40}, and not a {kind.__name__}")
        return value

    def items(self, key: str, *kinds: type, count: int | None = None) -> list[Any]:
        """A missing list is empty."""
        values: list[Any] = self.get(key, list, [])
        if not {*map(type, values)} <= {*kinds}:
            raise ModelError(f"tokenizer.{key} is not a list of {kinds[0].__name__}")
        if values and count is not None and len(values) != count:
            raise ModelError(f"tokenizer.{key} has {len(values):,} values for {count:,} tokens")
        return values


@dataclass(frozen=True)
class Tokens:
    ids: dict[str, int]  # in order
    added: dict[str, bool]  # in order, and whether each is special
    roles: dict[str, str]  # the names of "bos", "eos" and so on


def read_tokens(metadata: Metadata, model: str) -> Tokens:
    names, types = _names_and_types(metadata, model)
    ids = {name: index for index, name in enumerate(names)}
    if len(ids) < len(names):
        [(name, count)] = Counter(names).most_common(1)
        raise ModelError(f"tokenizer.ggml.tokens has {name!r:.40} {count:,} times")
    if model == "gemma4":
        for name in filter(_GEMMA4_SPECIAL.fullmatch, names):
            types[ids[name]] = _CONTROL
    roles = {}
    for role, index in _role_ids(metadata, model).items():
        # A config may name an ordinary token, as for padding, which text must still merge with.
        if index < len(names) and (types[index] != _NORMAL or _MARKUP.fullmatch(names[index])):
            roles[role], types[index] = names[index], _CONTROL
    added = {
        name: kind != _USER_DEFINED
        for name, kind in zip(names, types, strict=True)
        if _UNKNOWN <= kind <= _USER_DEFINED
    }
    if sum(map(len, added)) > _MAX_ADDED_CHARS:
        raise ModelError(f"its added tokens have over {_MAX_ADDED_CHARS:,} characters")
    return Tokens(ids, added, roles)


def _names_and_types(metadata: Metadata, model: str) -> tuple[list[str], list[int]]:
    names = [*metadata.items("ggml.tokens", str)]
    types = [*metadata.items("ggml.token_type", int, count=len(names))] or [_NORMAL] * len(names)
    padding = set()
    for index in [i for i, kind in enumerate(types) if kind != _NORMAL or not names[i]]:
        if not (name := names[index]) or _PADDING.fullmatch(name):
            names[index], types[index] = f"[PAD{index}]", _UNUSED
            padding.add(index)
        elif model == "llama" and not name.strip(" "):
            names[index] = SPACE * len(name)  # Gemma's indents
    # Padding before another token stays, since tokenizers would give a gap's ids away again.
    while len(names) - 1 in padding:
        del names[-1], types[-1]
    if not names:
        raise ModelError("tokenizer.ggml.tokens is missing or empty")
    return names, types


def _role_ids(metadata: Metadata, model: str) -> dict[str, int]:
    ids = _LLAMA_ROLES.copy() if model == "llama" else {}
    size = len(metadata.get("ggml.tokens", list, []))
    for role, word in _ROLES.items():
        index = metadata.get(key := f"ggml.{word}_token_id", int, -1)
        if 0 <= index < size:
            ids[role] = index
        elif role in ("bos", "eos") and index not in (-1, 2**32 - 1):
            raise ModelError(f"tokenizer.{key} is {index:,}, and there are {size:,} tokens")
    return ids
