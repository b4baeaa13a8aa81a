"""The response of `/v1/responses`, whole or as a stream."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from multigraft.api.outputs import RequestOutput
from multigraft.errors import MultigraftError
from multigraft.server.generation.answer import AnswerBuilder
from multigraft.server.generation.builder import Object
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.openai.responses.items import item_id
from multigraft.server.openai.responses.output import OutputItem, ResponseOutput
from multigraft.server.openai.responses.request import ResponsesRequest, compact_json
from multigraft.server.openai.responses.store import StoredResponse, stored_size
from multigraft.server.openai.responses.tokens import AnswerTokens
from multigraft.text.detokenizer import TextRules
from multigraft.text.tool_calls.events import Event


class ResponsesBuilder(AnswerBuilder):
    """A whole response is the last event of a stream that nobody reads, so the two are equal."""

    id_prefix = "resp_"

    def __init__(
        self,
        request: ResponsesRequest,
        turn: ChatTurn,
        model: str,
        store: Callable[[StoredResponse], None],
    ) -> None:
        super().__init__(turn, model)
        self.id = self.bill.id = request.id
        self._request, self._store = request, store
        self._event_numbers = count()
        self._item_numbers = count(0x800000)  # above those of any input
        self._tokens: AnswerTokens  # These three are set at the first output.
        self._output: ResponseOutput
        self._prompt_ids: Sequence[int]

    def reword(self, error: Exception) -> None:
        super().reword(error)
        if isinstance(error, MultigraftError):
            error.args = (self._request.conversation.in_own_names(str(error)),)

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        if self._take(delta):
            self._open(delta)
            yield from self.opening()
        for sample in delta.outputs:
            for text, is_last in self._tokens.add(sample):
                for event in self.reader.push(text, is_last):
                    yield from self.translate(event)

    def opening(self) -> Iterator[Object]:
        response: Object = self._head("in_progress") | {"output": []}
        kinds = ("response.created", "response.in_progress")
        return self._numbered({"type": kind, "response": response} for kind in kinds)

    def translate(self, event: Event) -> Iterator[Object]:
        return self._numbered(self._output.push(event))

    def last_chunks(self) -> Iterator[Object]:
        status = "incomplete" if self.last.finish_reason == "length" else "completed"
        yield from self._numbered(self._output.finish(status))
        head, final = self._head(status), self._output.final()
        if self._request.is_stored:
            self._store(self._stored(head, final))
        response = head | {"output": [item.json(self._tokens) for item in final]}
        if self.body.return_token_ids:
            response |= {"prompt_token_ids": self._prompt_ids, "token_ids": self._tokens.ids}
        yield from self._numbered([{"type": f"response.{status}", "response": response}])

    def error_chunks(self, event: Object) -> Iterator[Object]:
        """Some clients wait for the first of these events, and OpenAI's raises at the second."""
        error = {"code": "server_error", "message": event["message"]}
        response = self._head("failed") | {"output": [], "error": error}
        return self._numbered([{"type": "response.failed", "response": response}, event])

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        deque(self.chunks(prompt, delta), 0)

    def whole(self) -> Object:
        return self.answer(())

    def answer(self, events: Sequence[Event]) -> Object:
        for event in events:
            deque(self.translate(event), 0)
        response: Object = deque(self.last_chunks(), 1)[0]["response"]
        return response

    def _open(self, delta: RequestOutput) -> None:
        tokenizer, params = self.tokenizers[0], self.params
        skips, by_id = params.skip_special_tokens, bool(self.body.return_tokens_as_token_ids)
        rules = TextRules(tokenizer, skip_special_tokens=skips, markers=self.markers)
        self._tokens = AnswerTokens(tokenizer, rules, params.logprobs, by_id)
        self._output = ResponseOutput(
            self._tokens,
            lambda kind: item_id(self.id, kind, next(self._item_numbers)),
            self._request.body.include_reasoning is not False,
        )
        self._prompt_ids = delta.prompt_token_ids

    def _numbered(self, events: Iterable[Object]) -> Iterator[Object]:
        for event in events:
            event["sequence_number"] = next(self._event_numbers)
            yield event

    def _head(self, status: str) -> Object:
        is_cut, is_over = status == "incomplete", status in ("completed", "incomplete")
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "model": self.model,
            "system_fingerprint": self.digest,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "store": self._request.is_stored,
            **self._request.echoed,
            "usage": self._usage() if is_over else None,
        }

    def _usage(self) -> Object:
        cached = {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._tokens.num_reasoning},
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
        }

    def _stored(self, head: Object, final: Sequence[OutputItem]) -> StoredResponse:
        """A client may refer to any item that it has seen, in the stream or at the end."""
        seen = {item.id: item for item in (*self._output.items, *final)}
        inputs, data = self._request.inputs, compact_json(head)
        items = inputs | {key: compact_json(item.json(None)) for key, item in seen.items()}
        previous_id, outputs = head["previous_response_id"] or None, [item.id for item in final]
        size = stored_size(data, items, images := self._request.images)
        return StoredResponse(self.id, previous_id, data, items, [*inputs], outputs, size, images)
