"""Reads YAML as nodes, which know their line, and keep the text of a scalar such as 0123 or no.

Any word of a mistyped file may be a key, so no error quotes the file.
"""

import codecs
import re
from collections.abc import Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from multigraft.errors import InvalidRequestError

_STANDARD_TAG = "tag:yaml.org,2002:"


def compose(data: bytes) -> Node:
    """An alias gives the node of its anchor, and no copy."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    try:
        source = data.decode(encoding).replace("\xa0", " ")  # as text copied from a web page has
        root: Node | None = yaml.compose(source, yaml.SafeLoader)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidRequestError(f"line {line}: this is not UTF-8; save it as UTF-8") from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise InvalidRequestError(f"line {line}: a control character; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise InvalidRequestError(_syntax_error(error, source)) from None
    except (ValueError, OverflowError):  # PyYAML does not check an escape's range.
        raise InvalidRequestError("a \\U escape names no character") from None
    if root is None:
        raise InvalidRequestError("line 1: the file is empty; it starts with `tenants:`")
    return root


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def fault(node: Node, message: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"line {line_of(node)}, column {node.start_mark.column + 1}: {message}"
    )


def is_null(node: Node) -> bool:
    return bool(node.tag == f"{_STANDARD_TAG}null")


def text(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode) or not node.tag.startswith(_STANDARD_TAG):
        raise fault(node, f"{what} must be text; put it in quotes")
    value: str = node.value.strip()
    if not value or is_null(node):
        raise fault(node, f"{what} is empty or null")
    if not value.isprintable():
        raise fault(node, f"{what} holds a character that cannot be printed")
    if value[0] in "\u2018\u2019\u201c\u201d\u201e":
        raise fault(node, f'{what} is in curly quotes; write " for them')
    return value


def items(node: Node) -> list[Node]:
    """A single value stands for a list of one."""
    if isinstance(node, SequenceNode):
        return [*node.value]
    if isinstance(node, ScalarNode) and "," in node.value:
        raise fault(node, "a list needs brackets, as in [one, two]")
    return [node]


def pairs(node: Node, what: str) -> Iterator[tuple[str, Node, Node]]:
    """Yield each name of a mapping, with its node and its value's."""
    if not isinstance(node, MappingNode):
        raise fault(node, f"expected {what}")
    seen: dict[str, Node] = {}
    for key, value in node.value:
        if (name := text(key, "a name")) in seen:
            raise fault(key, f"this name is also at line {line_of(seen[name])}; give it once")
        seen[name] = key
        yield name, key, value


def _syntax_error(error: yaml.MarkedYAMLError, source: str) -> str:
    mark, start = error.problem_mark, error.context_mark
    assert mark is not None
    problem = (error.problem or "").partition(", but ")[0]
    if "alias" in f"{error.context} {problem}":
        problem = 'a value that starts with * needs quotes, as in "*"'
    elif source.startswith("\t", mark.index):
        problem = "found a tab; write spaces"
    elif source.startswith("```", mark.index):
        problem = "found a code fence; remove it"
    elif problem.startswith("found character"):
        problem = "a value that starts with @, % or ` needs quotes"
    elif not problem.startswith(("expected", "could not")):  # These quote only YAML's own marks.
        problem = re.split("['\"]", problem)[0].strip()
    within = (
        f", in what starts at line {start.line + 1}" if start and start.line < mark.line else ""
    )
    return f"line {mark.line + 1}, column {mark.column + 1}: not valid YAML ({problem}){within}"
