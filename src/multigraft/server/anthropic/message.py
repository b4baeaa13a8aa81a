"""The answer of `/v1/messages`, whole or as a stream's events."""

import json
import math
from array import array
from collections.abc import Iterator, Sequence

from multigraft.api.outputs import RequestOutput
from multigraft.server.anthropic import signature
from multigraft.server.anthropic.request import MessagesRequest
from multigraft.server.generation.answer import AnswerBuilder
from multigraft.server.generation.builder import Object
from multigraft.server.generation.turn import ChatTurn
from multigraft.text.tool_calls.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text


class MessageBuilder(AnswerBuilder):
    id_prefix = "msg_"

    def __init__(self, request: MessagesRequest, turn: ChatTurn, model: str, context: int) -> None:
        super().__init__(turn, model)
        self.bill.has_output = not request.wants_no_tokens
        self._request, self._context = request, context
        self._index, self._open = -1, ""  # of the stream's latest block, and its type until it ends
        self._omitted: list[str] = []  # the text of the open thinking block
        self._has_broken_call = False
        self._prompt_ids: Sequence[int] = ()
        self._output_ids = array("i")

    def reword(self, error: Exception) -> None:
        super().reword(error)
        self._request.reword(error)

    def begin(self, prompt: int, output: RequestOutput) -> bool:
        if self.body.return_token_ids:
            self._prompt_ids = self._prompt_ids or output.prompt_token_ids
            for sample in output.outputs if self.bill.has_output else ():
                self._output_ids.extend(iter(sample.token_ids))
        return super().begin(prompt, output)

    def answer(self, events: Sequence[Event]) -> Object:
        content: list[Object] = []
        for event in events if self.bill.has_output else ():
            match event:
                case Text(text):
                    content.append({"type": "text", "text": text})
                case Reasoning(text):
                    is_omitted = self._request.omits_thinking
                    shown = "" if is_omitted else text
                    signed = signature.holding(text) if is_omitted else signature.SHOWN
                    content.append({"type": "thinking", "thinking": shown, "signature": signed})
                case CallStart():
                    content.append(_tool_use(event))
                case Arguments(text):
                    content[-1]["input"] = _ARGUMENTS.decode(text)
        return self._message(content) | self._ending()

    def opening(self) -> Iterator[Object]:
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}
        yield {"type": "ping"}

    def translate(self, event: Event) -> Iterator[Object]:
        match event if self.bill.has_output else None:
            case Text(text):
                if self._open != "text":
                    yield from self._start({"type": "text", "text": ""})
                yield self._delta({"type": "text_delta", "text": text})
            case Reasoning(text):
                if self._open != "thinking":
                    yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
                if self._request.omits_thinking:
                    self._omitted.append(text)
                else:
                    yield self._delta({"type": "thinking_delta", "thinking": text})
            case CallStart() as call:
                yield from self._start(_tool_use(call))
            case Arguments(text):
                yield self._delta({"type": "input_json_delta", "partial_json": text})
            case CallEnd(is_complete=True):
                yield from self._stop()
            case CallEnd():
                # Its block never ends, since an eager client runs one that ends before another.
                self._has_broken_call, self._open = True, ""

    def last_chunks(self) -> Iterator[Object]:
        yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _start(self, block: Object) -> Iterator[Object]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Object) -> Object:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[Object]:
        if self._open == "thinking":
            omitted, self._omitted = "".join(self._omitted), []
            signed = signature.holding(omitted) if omitted else signature.SHOWN
            yield self._delta({"type": "signature_delta", "signature": signed})
        if self._open:
            self._open = ""
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[Object]) -> Object:
        message = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "system_fingerprint": self.digest,
        }
        return message | ({"prompt_token_ids": self._prompt_ids} if self._prompt_ids else {})

    def _usage(self) -> Object:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.num_cached_tokens,
            "output_tokens": self.num_output_tokens if self.bill.has_output else 0,
        }

    def _ending(self) -> Object:
        reason = self._stop_reason()
        matched = self.last.stop_reason if reason == "stop_sequence" else None
        ids = {"token_ids": self._output_ids} if self.body.return_token_ids else {}
        return {"stop_reason": reason, "stop_sequence": matched} | ids

    def _stop_reason(self) -> str:
        has_stopped = self.last.finish_reason == "stop"
        if not self.bill.has_output:
            return "max_tokens"
        # Clients parse a streamed call as far as it goes, so tool_use would run a broken one too.
        if has_stopped and self.reader.num_calls and not self._has_broken_call:
            return "tool_use"
        if isinstance(self.last.stop_reason, str):
            return "stop_sequence"
        if has_stopped:
            return "end_turn"
        is_spent = self.num_output_tokens == self.params.max_tokens
        # A server's max_new_tokens may end an answer short of both limits.
        has_room = self.num_prompt_tokens + self.num_output_tokens < self._context
        return "max_tokens" if is_spent or has_room else "model_context_window_exceeded"


def _tool_use(call: CallStart) -> Object:
    return {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": {}}


# A number that no float holds stays a string, or clients could not read the response.
_ARGUMENTS = json.JSONDecoder(
    parse_float=lambda text: float(text) if math.isfinite(float(text)) else text,
    parse_int=lambda text: int(text) if math.isfinite(float(text)) else text,
    parse_constant=str,
)
