"""Keeps users' text out of the log, though any error's message may quote it.

Nothing is searched for and removed. What is kept of a message is the phrases that stand as string
literals in multigraft's own code, so the result is made of those and of no other text.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

_GAP = "..."
_MAX_CHARS = 500
_KEY_CHARS = 7  # A shorter literal, like a single word, could be from any prompt.
_FIELD = re.compile(r"[\w-]+(?=[ :.\[])", re.ASCII)
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_FUNCTIONS = (FunctionType, property, classmethod, staticmethod)
_WRAPPED = ("__wrapped__", "fget", "func")  # in decorated functions and in properties


def redact(message: str) -> str:
    """Turn "top_p is 'x'; expected a finite number" into "top_p...; expected a finite number"."""
    return _redact(message[:_MAX_CHARS], len(sys.modules))


@lru_cache(256)
def _redact(message: str, num_modules: int) -> str:
    literals, phrases = _known(num_modules)
    if message in literals:
        return message
    kept, at = list[str](), 0
    while at < len(message):
        starting = phrases.get(message[at : at + _KEY_CHARS], ())
        found = next((phrase for phrase in starting if message.startswith(phrase, at)), "")
        if not found and not at and (field := _FIELD.match(message)) and field[0] in literals:
            found = field[0]
        if found or kept[-1:] != [_GAP]:
            kept.append(found or _GAP)
        quoted = None if found else _QUOTED.match(message, at)
        at = quoted.end() if quoted else at + (len(found) or 1)
    return "".join(kept)


@lru_cache(1)
def _known(_num_modules: int) -> tuple[set[str], dict[str, list[str]]]:
    """All literals, and the phrases by their start. An import may bring more."""
    literals = {
        literal
        for name, module in sys.modules.copy().items()
        if name.startswith("multigraft.")
        for value in [*vars(module).values()]
        for literal in _literals(value, name)
    }
    phrases = defaultdict(list)
    for literal in sorted(literals, key=len, reverse=True):
        if len(literal) >= _KEY_CHARS and " " in literal:
            phrases[literal[:_KEY_CHARS]].append(literal)
    return literals, phrases


def _literals(value: object, module: str) -> Iterator[str]:
    """Of all that a module holds, only code and its strings are read, never a container."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        for constant in value.co_consts:
            yield from _literals(constant, module)
    elif isinstance(value, type):
        if value.__module__ == module:
            yield from vars(value).get("__annotations__", ())  # the fields of a body
            for member in [*vars(value).values()]:
                yield from () if isinstance(member, type) else _literals(member, module)
    elif isinstance(value, _FUNCTIONS) or type(value).__module__ == "functools":
        if isinstance(value, FunctionType) and value.__module__ == module:
            yield from _literals(value.__code__, module)
        for name in _WRAPPED:
            if inner := getattr(value, name, None):
                yield from _literals(inner, module)
