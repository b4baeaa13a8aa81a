"""Tokens as a string, a character each, so that a search is `str.rfind` and needs no index.

It reads at most 4 bytes a token, where attention reads thousands.
"""

import sys
from collections import abc

import numpy as np

END = chr(sys.maxunicode)  # No token has this id, so no match crosses it.


def as_text(tokens: abc.Sequence[int]) -> str:
    if not (count := len(tokens)):
        return ""
    text: str = np.array(tokens, np.uint32).view(f"U{count}").item()
    return text.ljust(count, "\0")  # NumPy drops the zeros at the end.


def longest_match(source: str, suffix: str, least: int) -> tuple[int, int]:
    """The end and length of the latest longest match that has a token after it, or zeros."""
    end = length = 0
    stop = len(source) - 1
    while least <= len(suffix) and (start := source.rfind(suffix[-least:], 0, stop)) >= 0:
        end, length = start + least, least
        while length < min(len(suffix), end) and source[end - length - 1] == suffix[-length - 1]:
            length += 1
        least, stop = length + 1, end - 1
    return end, length
