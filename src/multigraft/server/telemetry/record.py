"""What is known of a finished HTTP request. The log, the metrics and the traces all read this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from multigraft.server.billing import Bill

CLIENT_LEFT = 499  # as nginx logs it
POLLED_ROUTES = ("/health", "/ping", "/load", "/metrics")


@dataclass(frozen=True)
class Failure:
    status: int
    type: str  # as in OpenAI's envelope, such as BadRequestError
    reason: str  # with none of the request's text
    message: str = field(repr=False)  # as the client got it, which may quote a prompt


@dataclass(eq=False)
class Asked:
    """What a body names, whether or not it is valid."""

    model: str
    names: Sequence[str] = ()  # of adapters, as they were sent, so with any pin
    adapters: Sequence[str] = ()  # those that exist and that the client may use, with no pin
    prompt: str | None = field(default=None, repr=False)  # only with --enable-log-requests


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    time: float  # of arrival, in seconds since the epoch
    seconds: float
    method: str
    path: str  # the client's text
    route: str  # the pattern that the path matched, or else an empty string
    status: int  # A stream that fails midway has the status of its failure.
    tenant: str = ""
    request_id: str = ""  # the client's text, or the id that its response's header has
    asked: Asked | None = None  # None if the body was not read, or the route takes no model
    bill: Bill | None = None  # None if it did not get as far as generation
    failure: Failure | None = None
    trace_headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def adapters(self) -> Sequence[str]:
        return self.asked.adapters if self.asked else ()


# A sink runs on the event loop, so it must not block. If it has `close`, shutdown calls that.
Sink = Callable[[RequestRecord], None]
