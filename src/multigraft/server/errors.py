"""Errors in OpenAI's envelope."""

import json
import logging
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import (
    EngineClosedError,
    InvalidRequestError,
    MultigraftError,
    OverloadedError,
)
from multigraft.server.telemetry.record import Failure
from multigraft.utils.redaction import redact

logger = logging.getLogger("multigraft")

_MAX_PROBLEMS = 4
_MAX_LOGGED_CHARS = 1000
_BEFORE_FIELD = re.compile(r"^(body\.?)?([A-Z]\w+\.?)?")  # The second group is a body's class.


class Json(JSONResponse):
    """A JSON response in ASCII, so that a lone surrogate in a text cannot fail its encoding."""

    def render(self, content: Any) -> bytes:
        return to_json(content)


class _ErrorResponse(Json):
    failure: Failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["failure"] = self.failure
        await super().__call__(scope, receive, send)


def to_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def envelope(error: Exception) -> tuple[Failure, dict[str, Any]]:
    """Return an error for the request's record, and as a response's body."""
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
    return failure, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Json:
    failure, body = envelope(error)
    headers = {"Retry-After": "1"} if failure.status == 503 else getattr(error, "headers", None)
    response = _ErrorResponse(body, failure.status, headers)
    response.failure = failure
    return response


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
