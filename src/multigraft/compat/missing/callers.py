"""What the code that names a missing part wants with it.

Python calls the same hooks for `hasattr` as for an attribute, and for an import that has a fallback
as for one that has none. A probe needs the truth and the others a placeholder, so the caller's own
code has to decide.
"""

import ast
import dis
import linecache
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

_IMPORTS = ("IMPORT_NAME", "IMPORT_FROM")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ENGINE = re.compile(r"multigraft\.(?!compat\.missing\.)")
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


def caller() -> FrameType:
    """The nearest frame outside the import system and the stand-in."""
    inside = ("importlib", "_frozen_importlib", "multigraft.compat.")
    return next(frame for frame in _stack() if not _module(frame).startswith(inside))


def is_importing() -> bool:
    """Whether this thread is running the body of a module that is being imported."""
    return any(frame.f_code.co_name == "_load_unlocked" for frame in _stack())


def is_engine() -> bool:
    """Whether a program's call of multigraft leads here, with no import in between."""
    outer = takewhile(lambda frame: frame.f_code.co_name != "_load_unlocked", _stack())
    return any(_ENGINE.match(_module(frame)) for frame in outer)


def is_find_spec() -> bool:
    """Whether a finder was called only to look, and not for an import."""
    askers = (frame.f_back for frame in _stack() if frame.f_code.co_name == "_find_spec")
    asker = next(askers, None)
    return asker is None or _module(asker) == "importlib.util"


def needs_module(frame: FrameType) -> bool:
    return not _has_fallback(frame, _IMPORT_ERRORS)


def needs_attribute(frame: FrameType) -> bool:
    """False for `hasattr`, for `getattr` with a default, and where the error would be handled."""
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    if instruction in _IMPORTS:
        return needs_module(frame)
    is_read = instruction in _ATTRIBUTES or any(
        isinstance(node, ast.Call) and _names(node.func) == {"getattr"} and len(node.args) == 2
        for node in _nodes(frame)
    )
    return is_read and not _has_fallback(frame, {"AttributeError"})


def is_decorating(frame: FrameType, without_source: bool) -> bool:
    if not linecache.getlines(frame.f_code.co_filename, frame.f_globals):
        return without_source
    return any(
        _holds(decorator, frame.f_lineno)
        for node in _nodes(frame)
        for decorator in getattr(node, "decorator_list", ())
    )


def _has_fallback(frame: FrameType, errors: set[str]) -> bool:
    """Whether the frame's own function would catch one of `errors` here, and carry on."""
    for node in reversed(_nodes(frame)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if frame.f_lineno >= node.body[0].lineno:
                break
        elif isinstance(node, ast.With):
            names = _names(*node.items)
            if "suppress" in names and _catches(names, errors, node.body):
                return True
        elif isinstance(node, ast.Try) and any(_holds(each, frame.f_lineno) for each in node.body):
            for handler in node.handlers:
                names = _names(handler.type) if handler.type else {"Exception"}
                if _catches(names, errors, node.body):
                    return not _has(ast.Raise, handler.body) and "exit" not in _names(handler)
    return False


def _catches(names: set[str], errors: set[str], body: list[ast.stmt]) -> bool:
    # Around code that does some work, `except Exception` is there for that work.
    return bool(names & errors) or ("Exception" in names and not _has(ast.Call, body))


def _has(kind: type[ast.AST], body: list[ast.stmt]) -> bool:
    return any(isinstance(node, kind) for statement in body for node in ast.walk(statement))


def _names(*trees: ast.AST) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {getattr(node, "id", "") or getattr(node, "attr", "") for node in nodes} - {""}


def _nodes(frame: FrameType) -> list[ast.AST]:
    """The syntax around the frame's line, outermost first. Code with no source has none."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    nodes = [_parse(source)]
    for node in nodes:
        nodes += [each for each in ast.iter_child_nodes(node) if _holds(each, frame.f_lineno)]
    return nodes


@lru_cache(8)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has changed since it was loaded.
        return ast.parse("")


def _holds(node: ast.AST, line: int) -> bool:
    first = [*getattr(node, "decorator_list", ()), node][0]
    return bool(getattr(first, "lineno", line) <= line <= getattr(node, "end_lineno", line))


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in walk_stack(sys._getframe(1)))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
