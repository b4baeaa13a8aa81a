"""Turns an answer's events into a response's output items, and into the events of its stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from multigraft.server.generation.builder import Object
from multigraft.server.openai.responses.tokens import AnswerTokens
from multigraft.text.tool_calls.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text

_STREAMS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}


@dataclass
class OutputItem:
    type: str
    id: str
    call: CallStart | None = None
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # of the tokens that have logprobs

    def part(self, tokens: AnswerTokens | None) -> Object:
        """Without `tokens` there are no logprobs."""
        text = "".join(self.pieces)
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = tokens.logprobs(self.spans) if tokens else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def json(self, tokens: AnswerTokens | None) -> Object:
        head = {"id": self.id, "type": self.type, "status": self.status}
        if self.call:
            arguments = "".join(self.pieces)
            return head | {"call_id": self.call.id, "name": self.call.name, "arguments": arguments}
        own: Object = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return head | own | {"content": [] if self.status == "in_progress" else [self.part(tokens)]}


class ResponseOutput:
    def __init__(
        self, tokens: AnswerTokens, new_id: Callable[[str], str], shows_reasoning: bool
    ) -> None:
        self.items: list[OutputItem] = []  # as the stream has them
        self._tokens, self._new_id, self._shows_reasoning = tokens, new_id, shows_reasoning
        self._open: OutputItem | None = None
        self._reasoning: list[str] = []
        self._num_reasoning_chars = 0

    def push(self, event: Event) -> Iterator[Object]:
        match event:
            case Reasoning(text):
                self._reasoning.append(text)
                self._num_reasoning_chars += len(text)
                self._tokens.count_reasoning(self._num_reasoning_chars)
                if self._shows_reasoning:
                    yield from self._delta("reasoning", text)
            case Text(text):
                yield from self._delta("message", text)
            case CallStart():
                yield from self._start("function_call", event)
            case Arguments(text):
                yield from self._delta("function_call", text)
            case CallEnd(is_complete):
                yield from self._close("completed" if is_complete else "incomplete")

    def finish(self, status: str) -> Iterator[Object]:
        self._tokens.end_reasoning("".join(self._reasoning))
        # Clients take a completed response with neither a message nor a call for a fault.
        has_answer = any(item.type != "reasoning" for item in self.items)
        if not has_answer and (status == "completed" or not self.items):
            yield from self._start("message")
        yield from self._close(status)

    def final(self) -> list[OutputItem]:
        """The items without incomplete calls, and with the text around such a call as one."""
        kept = (item for item in self.items if not item.call or item.status == "completed")
        result: list[OutputItem] = []
        for kind, group in groupby(kept, lambda item: item.type):
            run = [*group]
            if kind == "message" and len(run) > 1:
                pieces = [piece for item in run for piece in item.pieces]
                spans = [span for item in run for span in item.spans]
                run = [OutputItem(kind, self._new_id(kind), None, run[-1].status, pieces, spans)]
            result += run
        return result

    def _start(self, kind: str, call: CallStart | None = None) -> Iterator[Object]:
        yield from self._close("completed")
        self._open = item = OutputItem(kind, self._new_id(kind), call)
        self.items.append(item)
        yield self._of_item("added", item)
        if not call:
            yield self._of_part("response.content_part.added", part=item.part(None))

    def _delta(self, kind: str, text: str) -> Iterator[Object]:
        if not self._open or self._open.type != kind:
            yield from self._start(kind)
        item, event = self.items[-1], self._of_part(f"{_STREAMS[kind]}.delta", delta=text)
        if kind == "message":
            span = self._tokens.of_text(text, is_first=not item.pieces)
            item.spans = [range(item.spans[0].start, span.stop) if item.spans else span]
            event["logprobs"] = self._tokens.logprobs([span])
        item.pieces.append(text)
        yield event

    def _close(self, status: str) -> Iterator[Object]:
        if not (item := self._open):
            return
        self._open, item.status = None, status
        done, text = f"{_STREAMS[item.type]}.done", "".join(item.pieces)
        item.pieces = [text]
        if item.call:
            yield self._of_part(done, name=item.call.name, arguments=text)
        else:
            event = self._of_part(done, text=text)
            if item.type == "message":
                event["logprobs"] = self._tokens.logprobs(item.spans)
            yield event
            yield self._of_part("response.content_part.done", part=item.part(self._tokens))
        yield self._of_item("done", item)

    def _of_item(self, stage: str, item: OutputItem) -> Object:
        event = {"type": f"response.output_item.{stage}", "output_index": len(self.items) - 1}
        return event | {"item": item.json(self._tokens)}

    def _of_part(self, kind: str, **fields: object) -> Object:
        item = self.items[-1]
        event = {"type": kind, "item_id": item.id, "output_index": len(self.items) - 1, **fields}
        return event if item.call else event | {"content_index": 0}
