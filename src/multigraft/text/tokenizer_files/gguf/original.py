"""Know the tokenizer that a GGUF file was made from, which most adapters carry a copy of.

A copy may hold details that the file has lost, such as which tokens are special. So it keeps its
own rules, with which its adapter was trained, and is the base's vocabulary all the same.
"""

import json
from typing import TYPE_CHECKING, Any

from multigraft.text.panics import explained_panics

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PLAIN_TEXT = "The Café's 12 doors (東京) are open."
_OPTIONS = "type", "dropout", "byte_fallback", "ignore_merges", "merges"
_AFFIXES = "continuing_subword_prefix", "end_of_word_suffix"  # None or empty, where there is none


def has_same_vocabulary(copy: "Tokenizer", base: "Tokenizer") -> bool:
    """Whether each id is the same token, and plain text is the same ids."""
    if copy.get_vocab() != base.get_vocab():
        return False
    with explained_panics():
        ours, theirs = (each.encode(_PLAIN_TEXT, add_special_tokens=False) for each in (copy, base))
    return bool(ours.ids == theirs.ids)


def share_model(copy: "Tokenizer", base: "Tokenizer") -> bool:
    """Give the copy the base's model, which is nearly all of its memory, if the two merge alike."""
    if is_same := _merging(copy) == _merging(base):
        copy.model = base.model
    return is_same


def _merging(tokenizer: "Tokenizer") -> list[Any]:
    state = json.loads(tokenizer.model.__getstate__())
    return [state.get(key) or None for key in (*_OPTIONS, *_AFFIXES)]
