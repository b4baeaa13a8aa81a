"""Errors, in the envelope of their route's protocol: Anthropic's, or else OpenAI's."""

import json
import logging
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import (
    EngineClosedError,
    InvalidRequestError,
    MultigraftError,
    OverloadedError,
)
from multigraft.server.http.routing import routed_path
from multigraft.server.telemetry.record import Failure
from multigraft.utils.redaction import redact

logger = logging.getLogger("multigraft")

_MAX_PROBLEMS = 4
_MAX_LOGGED_CHARS = 1000
_BEFORE_FIELD = re.compile(r"^(body\.?)?([A-Z]\w+\.?)?")  # The second group is a body's class.
_ANTHROPIC_PATH = re.compile("/v1/messages(/|$)")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Anthropic's tool runner asks for a thread, and at this code sends whole conversations instead.
_NO_THREADS = {"error_code": "thread_unsupported_request"}


class Json(JSONResponse):
    """A JSON response in ASCII, so that a lone surrogate in a text cannot fail its encoding."""

    def render(self, content: Any) -> bytes:
        return to_json(content)


class _ErrorResponse(Response):
    """It takes its shape when it is sent, so whoever makes it need not know the route."""

    def __init__(self, error: Exception) -> None:
        self._described = _describe(error)
        status = self._described[0].status
        self._extra = {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None)
        super().__init__(status_code=status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _recorded(scope, *self._described)
        await Json(body, self.status_code, self._extra)(scope, receive, send)


def to_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def error_response(error: Exception) -> Response:
    return _ErrorResponse(error)


def envelope(error: Exception, scope: Scope) -> dict[str, Any]:
    """Note an error in the request's record, and return it as its route's protocol writes it."""
    return _recorded(scope, *_describe(error))


def _recorded(scope: Scope, failure: Failure, message: str, param: str | None) -> dict[str, Any]:
    scope["failure"], status = failure, failure.status
    if _ANTHROPIC_PATH.match(routed_path(scope)):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        details = {"details": _NO_THREADS} if param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": message} | details}
    return {"error": {"message": message, "type": failure.type, "param": param, "code": status}}


def _describe(error: Exception) -> tuple[Failure, str, str | None]:
    """Return an error for the request's record, its whole message, and the field at fault."""
    param, message, reason = None, str(error), None
    match error:
        case RequestValidationError() | ValidationError():
            # If a route takes either of two bodies, a missing field may belong to the other.
            found = sorted(error.errors(), key=lambda each: each["type"] == "missing")
            problems = [*dict.fromkeys(map(_problem, found))][:_MAX_PROBLEMS]
            status, param = 400, problems[0][0]
            message = "; ".join(f"{field}: {text}" for field, text in problems)
            # A field's path may hold the client's own keys. The kind of problem is pydantic's word.
            reason = f"{redact(f'{param}: ').removesuffix('...')}: {found[0]['type']}"
        case HTTPException(status_code=400, __cause__=ValueError() as cause):
            status, param, message = 400, "body", f"body: not valid JSON ({cause})"
        case HTTPException():
            status, message = error.status_code, error.detail
            reason = message if message == HTTPStatus(status).phrase else None
        case UnknownAdapterError():
            status, param = 404, "model"
        case InvalidRequestError():
            status = 400
        case OverloadedError() | EngineClosedError():
            status = 503
        case MultigraftError():
            status = 500
        case _:
            logger.error("A request failed.", exc_info=error)
            status, message = 500, f"the request failed with {type(error).__name__}"
            reason = message
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    failure = Failure(status, kind, reason or redact(message), message[:_MAX_LOGGED_CHARS])
    return failure, message, param


def _problem(problem: Mapping[str, Any]) -> tuple[str, str]:
    """Return a field and its problem, without the input, which may be huge or private."""
    if problem["type"] == "json_invalid":
        return (
            "body",
            f"not valid JSON ({problem['ctx']['error']}, at character {problem['loc'][-1]})",
        )
    if isinstance(problem.get("input"), bytes):
        return "body", "expected JSON, with the header Content-Type: application/json"
    path = ".".join(str(part)[:40] for part in problem["loc"])
    return _BEFORE_FIELD.sub("", path) or "body", problem["msg"]
