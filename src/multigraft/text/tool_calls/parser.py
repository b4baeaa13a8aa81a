"""Splits a model's answer into reasoning, content and tool calls, streamed or whole."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from multigraft.text.tool_calls.formats import CallFormat, OutputFormats, ReasoningFormat

NAME_CHARACTER = r"[\w./:-]"

_NAME = re.compile(f"{NAME_CHARACTER}*")
_NEWLINES = re.compile(r"\n*")
_PUNCTUATION = re.compile(r"[\s,:]*")
_JSON = json.JSONDecoder(parse_int=len)  # `int` refuses thousands of digits.


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, as the model wrote it


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class OutputParser:
    """A call is held back until it is complete, since one that turns out bad is content."""

    def __init__(self, formats: OutputFormats, tools: Collection[str], is_reasoning: bool = False):
        """`is_reasoning` says that the prompt has opened the reasoning."""
        self._tools, self._cursor = tools, Cursor()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._steps = self._read(formats, is_reasoning)

    def push(self, text: str, is_last: bool) -> Parts:
        """Feed the parser, and return the parts that have become certain."""
        self._cursor.feed(text, is_last)
        next(self._steps, None)
        parts = Parts("".join(self._reasoning), "".join(self._content), [*self._calls])
        for each in (self._reasoning, self._content, self._calls):
            each.clear()
        return parts

    def events(self, text: str, is_last: bool) -> list[Event]:
        reasoning, content, calls = self.push(text, is_last)
        events: list[Event] = [Reasoning(reasoning)] if reasoning else []
        events += [Text(content)] if content else []
        for name, arguments in calls:
            events += CallStart(name), Arguments(arguments), CallEnd()
        return events

    def _read(self, formats: OutputFormats, is_reasoning: bool) -> Read[None]:
        if formats.reasoning:
            yield from self._read_reasoning(formats.reasoning, is_reasoning)
            header = formats.reasoning.before_answer
            if header and (yield from self._cursor.literal(header)):
                self._cursor.taken()
        if formats.calls:
            yield from self._read_calls(formats.calls)
        yield from self._cursor.copy_until("", self._content.append)

    def _read_reasoning(self, reasoning: ReasoningFormat, is_open: bool) -> Read[None]:
        cursor = self._cursor
        space = yield from cursor.run()
        if (yield from cursor.literal(reasoning.opening)):
            space = yield from cursor.run()
        elif not is_open:
            return
        cursor.taken()
        self._reasoning.append(space.lstrip("\n"))
        yield from cursor.copy_until(reasoning.closing, self._reasoning.append)
        yield from cursor.literal(reasoning.closing)
        yield from cursor.run(_NEWLINES)
        cursor.taken()

    def _read_calls(self, call_format: CallFormat) -> Read[None]:
        cursor = self._cursor
        while (yield from cursor.peek()):
            yield from cursor.run()
            is_marked = yield from cursor.literal(call_format.opening)
            may_be_call = is_marked or call_format.may_be_bare
            calls = (yield from self._read_call(call_format, is_marked)) if may_be_call else []
            if calls:
                self._calls += calls
                yield from cursor.run()
                yield from cursor.literal(call_format.separator)
                yield from cursor.run()
                cursor.taken()
            elif call_format.is_beside_json:
                return
            else:
                yield from cursor.copy_until(call_format.opening, self._content.append)

    def _read_call(self, call_format: CallFormat, is_marked: bool) -> Read[list[ToolCall]]:
        """The calls after an opening marker, or none unless all of them are valid."""
        cursor = self._cursor
        yield from cursor.run()
        name = (yield from cursor.run(_NAME)) if call_format.before_arguments else ""
        if name:
            if (yield from cursor.literal(call_format.before_id)):
                yield from cursor.run(_NAME)
            yield from cursor.literal(call_format.before_arguments)
            yield from cursor.run()
        text = yield from cursor.brackets()
        try:
            value = _JSON.decode(text)
            calls = [ToolCall(name, text)] if name else _calls(text)
        except (ValueError, RecursionError):
            return []
        if call_format.is_beside_json and not is_marked and "parameters" not in value:
            return []
        if not all(call.name in self._tools and call.arguments[:1] == "{" for call in calls):
            return []
        if call_format.closing:
            yield from cursor.run()
            if not (yield from cursor.literal(call_format.closing)) and (yield from cursor.peek()):
                return []
        return calls


def _calls(text: str) -> list[ToolCall]:
    return [_call(each) for each in (_items(text) if text[0] == "[" else [text])]


def _call(text: str) -> ToolCall:
    items = _items(text) if text[0] == "{" else iter(())
    pairs = [(_JSON.decode(key), next(items)) for key in items]
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a call has a member twice")
    name = _JSON.decode(members.pop("name", "null"))
    arguments = members.get("arguments", members.get("parameters", "" if members else "{}"))
    return ToolCall(name if isinstance(name, str) else "", arguments)


def _items(text: str) -> Iterator[str]:
    """The text of each item of a valid array, or of each key and value of a valid object."""
    end = 1
    while (gap := _PUNCTUATION.match(text, end)) and gap.end() < len(text) - 1:
        end = _JSON.raw_decode(text, gap.end())[1]
        yield text[gap.end() : end]
