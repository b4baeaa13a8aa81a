"""Splits a model's answer into reasoning, content and tool calls, streamed or whole."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.events import Event, Reasoning, Text, merged
from multigraft.text.tool_calls.formats import CallFormat, OutputFormats, ReasoningFormat
from multigraft.text.tool_calls.open_call import OpenCall
from multigraft.text.tool_calls.syntaxes import harmony, json_calls, literals, xml

_NEWLINES = re.compile(r"\n*")
# Each reads what follows an opening marker, leaves its last call open and says if that is sound.
_READERS = {
    "json": json_calls.read,
    "python": literals.read_python,
    "gemma": literals.read_gemma,
    "xml": xml.read,
}


class OutputParser:
    """The cursor keeps a call's text until the call is confirmed, since a bad one is content."""

    def __init__(
        self,
        formats: OutputFormats,
        schemas: Mapping[str, Mapping[str, Any]],
        is_reasoning: bool = False,
        strict: Collection[str] = (),
    ) -> None:
        """`is_reasoning` says that the prompt has opened the reasoning."""
        self._cursor, self._events = Cursor(), list[Event]()
        self._call = OpenCall(schemas, strict, self._events.append)
        self._steps = self._read(formats, is_reasoning)

    def push(self, text: str, is_last: bool) -> list[Event]:
        """Feed the parser, and return the events that have become certain."""
        self._cursor.feed(text, is_last)
        next(self._steps, None)
        events = merged(self._events)
        self._events.clear()
        return events

    def _write(self, text: str) -> None:
        self._events.append(Text(text))

    def _think(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _read(self, formats: OutputFormats, is_reasoning: bool) -> Read[None]:
        cursor, calls, reasoning = self._cursor, formats.calls, formats.reasoning
        if reasoning:
            yield from self._read_reasoning(reasoning, is_reasoning)
        if calls and calls.syntax == "harmony":
            yield from harmony.read_messages(cursor, self._call, self._write, self._think)
        else:
            if reasoning and reasoning.before_answer:
                yield from self._read_header(reasoning, is_plain=calls != CallFormat())
            if calls:
                yield from self._read_calls(calls)
        yield from cursor.copy_until((), self._write)

    def _read_reasoning(self, reasoning: ReasoningFormat, is_open: bool) -> Read[None]:
        cursor = self._cursor
        space = yield from cursor.run()
        if (yield from cursor.literal(reasoning.opening)):
            space = yield from cursor.run()
        elif not is_open:
            return
        cursor.taken()
        self._think(space.lstrip("\n"))
        yield from cursor.copy_until((reasoning.closing,), self._think)
        yield from cursor.literal(reasoning.closing)
        yield from cursor.run(_NEWLINES)
        cursor.taken()

    def _read_header(self, reasoning: ReasoningFormat, is_plain: bool) -> Read[None]:
        """Drop the markers around an answer, which `is_plain` unless it is a forced call."""
        cursor = self._cursor
        if (yield from cursor.literal(reasoning.before_answer)):
            cursor.taken()
            if reasoning.after_answer and is_plain:
                yield from cursor.copy_until((reasoning.after_answer,), self._write)
                yield from cursor.literal(reasoning.after_answer)
                cursor.taken()

    def _read_calls(self, call_format: CallFormat) -> Read[None]:
        cursor, openings = self._cursor, call_format.openings
        while (yield from cursor.peek()):
            yield from cursor.run()
            is_marked = not openings or bool((yield from cursor.one_of(openings)))
            may_be_call = is_marked or call_format.may_be_bare
            if may_be_call and (yield from self._read_call(call_format, is_marked)):
                yield from cursor.run()
                yield from cursor.literal(call_format.separator)
                yield from cursor.run()
                cursor.taken()
            elif call_format.is_beside_json:
                return
            else:
                yield from cursor.copy_until(openings, self._write)

    def _read_call(self, call_format: CallFormat, is_marked: bool) -> Read[bool]:
        cursor, read = self._cursor, _READERS[call_format.syntax]
        yield from cursor.run()
        is_sound = yield from read(cursor, self._call, call_format, is_marked)
        if is_sound and call_format.closing:
            yield from cursor.run()
            is_closed = yield from cursor.literal(call_format.closing)
            is_sound = is_closed or not is_marked or not (yield from cursor.peek())
        return self._call.end(is_sound)
