"""Reads gpt-oss's messages, of which one with a recipient in its header is a call."""

from multigraft.text.tool_calls.cursor import Cursor, Read, Write
from multigraft.text.tool_calls.formats import CHANNEL, CONSTRAIN, MESSAGE, NEXT_MESSAGE
from multigraft.text.tool_calls.open_call import OpenCall
from multigraft.text.tool_calls.syntaxes.json_calls import read_arguments
from multigraft.text.tool_calls.syntaxes.lists import NAME


def read_messages(cursor: Cursor, call: OpenCall, write: Write, think: Write) -> Read[None]:
    """Read up to the final answer, or up to what is no message or a bad call."""
    while header := (yield from _read_header(cursor)):
        channel, recipient = header
        if recipient:
            name = recipient.removeprefix("functions.")
            if not call.end((yield from read_arguments(cursor, call, name))):
                return
            yield from cursor.run()
            yield from cursor.literal("<|call|>")
        cursor.taken()
        if channel == "final" and not recipient:
            return
        yield from cursor.copy_until((NEXT_MESSAGE,), think if channel == "analysis" else write)
        yield from cursor.literal(NEXT_MESSAGE)
        cursor.taken()


def _read_header(cursor: Cursor) -> Read[tuple[str, str] | None]:
    """The channel and the recipient, which models write in either order."""
    channel = recipient = ""
    yield from cursor.run()
    while not (yield from cursor.literal(MESSAGE)):
        marker = yield from cursor.one_of(("to=", CHANNEL, CONSTRAIN))
        if not (marker or channel) or not (word := (yield from cursor.run(NAME))):
            return None
        recipient = word if marker == "to=" else recipient
        channel = word if marker == CHANNEL else channel
        yield from cursor.run()
    return channel, recipient
