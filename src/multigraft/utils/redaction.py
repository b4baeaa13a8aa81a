"""Keeps users' text out of the log, though any error's message may quote it.

Nothing is searched for and removed. What is kept of a message is the phrases that stand as string
literals in multigraft's own code, so the result is made of those and of no other text. Until the
first thing is left out, the message is known to be multigraft's, and its sizes are kept too.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FunctionType

_GAP = "..."
_MAX_CHARS = 500
_KEY_CHARS = 7  # A shorter literal, like a single word, could be from any prompt.
_FIELD = re.compile(r"[\w-]+(?=[ :.\[])", re.ASCII)
_SUBFIELD = re.compile(r"\[\d{1,3}\]|\.(?:\d{1,3}|([a-z_]+))(?=[ :.\[])", re.ASCII)
_SIZE = re.compile(r"\d{1,3}(?:,\d{3}){0,3}(?= (?:tokens|characters|bytes)\b)", re.ASCII)
_KEYWORD = re.compile(r'"([$\w]+)"', re.ASCII)  # of a schema; a client's values have single quotes
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_FUNCTIONS = (FunctionType, property, classmethod, staticmethod)
_WRAPPED = ("__wrapped__", "fget", "func")  # in decorated functions and in properties
# This code runs in a worker process, so the server never imports it.
_WORKER_CODE = Path(__file__).parents[1] / "text" / "grammar" / "translation"
_FOREIGN_PHRASES = (
    # Jinja, and the usual refusals of chat templates
    *("TemplateError: ", "TemplateSyntaxError: ", "UndefinedError: ", "TypeError: "),
    *(" roles must alternate", "System role not supported", "No user query found"),
    # llguidance
    *("failed to compile JSON schema: ", "Invalid type", "Unsatisfiable schema"),
    *("invalid regex", "regex parse error"),
)


def redact(message: str) -> str:
    """Turn "top_p is 'x'; expected a finite number" into "top_p...; expected a finite number"."""
    return _redact(message[:_MAX_CHARS], len(sys.modules))


@lru_cache(256)
def _redact(message: str, num_modules: int) -> str:
    literals, phrases = _known(num_modules)
    if message in literals:
        return message
    starts = phrases.get(message[:_KEY_CHARS], ())
    kept, is_ours = ["" if message.startswith((*starts,)) else _field(message, literals)], True
    at = len(kept[0])
    while at < len(message):
        starting = phrases.get(message[at : at + _KEY_CHARS], ())
        found = next((phrase for phrase in starting if message.startswith(phrase, at)), "")
        if not found and at and is_ours:
            if size := _SIZE.match(message, at):
                found = size[0]
            elif (keyword := _KEYWORD.match(message, at)) and keyword[1] in literals:
                found = keyword[0]
        is_ours = is_ours and bool(found) and found not in _FOREIGN_PHRASES
        if found or kept[-1:] != [_GAP]:
            kept.append(found or _GAP)
        quoted = None if found else _QUOTED.match(message, at)
        at = quoted.end() if quoted else at + (len(found) or 1)
    return "".join(kept)


def _field(message: str, literals: set[str]) -> str:
    """The path that starts a message, such as messages[1].role, up to a key of the client's."""
    if not (part := _FIELD.match(message)) or part[0] not in literals:
        return ""
    end = part.end()
    while (part := _SUBFIELD.match(message, end)) and (not part[1] or part[1] in literals):
        end = part.end()
    return message[:end]


@cache
def _unimported() -> set[str]:
    codes = (compile(path.read_bytes(), path, "exec") for path in _WORKER_CODE.glob("*.py"))
    return {*_FOREIGN_PHRASES, *(literal for code in codes for literal in _literals(code, ""))}


@lru_cache(1)
def _known(_num_modules: int) -> tuple[set[str], dict[str, list[str]]]:
    """All literals, and the phrases by their start. An import may bring more."""
    literals = _unimported() | {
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
            for each in constant if isinstance(constant, tuple) else [constant]:
                yield from _literals(each, module)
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
