"""The assistant's message in one choice of a chat, whole or as a stream's deltas."""

from collections.abc import Iterable

from multigraft.server.generation.builder import Object
from multigraft.server.generation.turn import AnswerReader
from multigraft.text.tool_calls.events import Arguments, CallStart, Event, Reasoning, Text


class AssistantMessage:
    def __init__(self, reader: AnswerReader, is_named_call: bool) -> None:
        self._reader, self._is_named_call = reader, is_named_call
        self._index = -1  # of the latest call

    def delta(self, text: str, is_last: bool) -> Object:
        return self._fields(self._reader.push(text, is_last))

    def whole(self, text: str) -> Object:
        fields: Object = {"role": "assistant", "content": None, "refusal": None}
        fields |= self._fields(self._reader.whole(text))
        for call in fields.get("tool_calls") or ():
            del call["index"]
        return fields

    def finish_reason(self, reason: str | None) -> str | None:
        """A named call ends with `stop`, as it does at OpenAI and in vLLM."""
        has_chosen = self._reader.num_calls and not self._is_named_call
        return "tool_calls" if reason == "stop" and has_chosen else reason

    def _fields(self, events: Iterable[Event]) -> Object:
        content, reasoning, calls = "", "", list[Object]()
        for event in events:
            match event:
                case Text(text):
                    content += text
                case Reasoning(text):
                    reasoning += text
                case CallStart(name, call_id):
                    self._index += 1
                    function = {"name": name, "arguments": ""}
                    start = {"id": call_id, "type": "function", "function": function}
                    calls.append({"index": self._index} | start)
                case Arguments(text):
                    calls = calls or [{"index": self._index, "function": {"arguments": ""}}]
                    calls[-1]["function"]["arguments"] += text
        fields: Object = {"content": content} if content or not (reasoning or calls) else {}
        if reasoning:
            fields["reasoning"] = fields["reasoning_content"] = reasoning
        return fields | {"tool_calls": calls} if calls else fields
