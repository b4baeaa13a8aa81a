"""What the syntaxes share: a tool's name, and a list of calls."""

import re
from collections.abc import Callable

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.open_call import OpenCall

NAME_CHARACTER = r"[\w./:-]"
NAME = re.compile(f"{NAME_CHARACTER}*")


def read_list(cursor: Cursor, call: OpenCall, read_one: Callable[[], Read[bool]]) -> Read[bool]:
    """After the opening bracket. A comma confirms a call, since only then can the next stream."""
    yield from cursor.run()
    while (yield from read_one()):
        yield from cursor.run()
        has_comma = yield from cursor.literal(",")
        yield from cursor.run()
        if (yield from cursor.literal("]")):
            return True
        if not call.end(has_comma):
            break
        cursor.taken()
    return False
