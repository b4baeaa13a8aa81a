"""How each protocol writes a stream's events. The ingress needs this too, for its own errors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from multigraft.server.generation.builder import Object
from multigraft.server.generation.pieces import json_pieces

_EVENT_STREAM = b"text/event-stream; charset=utf-8"


class Framing(NamedTuple):
    content_type: bytes = _EVENT_STREAM
    before: str = "data: "
    after: str = "\n\n"
    end: bytes = b""
    names_events: bool = False  # by their `type`

    def pieces(self, chunks: Iterable[Object]) -> Iterator[str]:
        for chunk in chunks:
            yield f"event: {chunk['type']}\n{self.before}" if self.names_events else self.before
            yield from json_pieces(chunk)
            yield self.after

    def error_event(self, envelope: Object, num_sent: int = 0) -> Object:
        if not self.names_events or "type" in envelope:
            return envelope
        # The Responses API has an error's fields at the top. OpenAI's client raises on `error`.
        error = envelope["error"]
        return {
            **error,
            "type": "error",
            "code": error["type"],
            "sequence_number": num_sent,
        } | envelope

    def last(self, chunks: Iterable[Object]) -> bytes:
        return "".join(self.pieces(chunks)).encode() + self.end


_CHUNKS, _NAMED_EVENTS = Framing(end=b"data: [DONE]\n\n"), Framing(names_events=True)
FRAMINGS = {
    "/v1/completions": _CHUNKS,
    "/v1/chat/completions": _CHUNKS,
    "/invocations": _CHUNKS,
    "/v1/responses": _NAMED_EVENTS,
    "/v1/messages": _NAMED_EVENTS,
    "/generate": Framing(b"application/x-ndjson", "", "\n"),
}
