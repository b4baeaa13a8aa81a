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

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import (
    EngineClosedError,
    InvalidRequestError,
    MultigraftError,
    OverloadedError,
)

logger = logging.getLogger("multigraft")

_MAX_PROBLEMS = 4
_BEFORE_FIELD = re.compile(r"^(body\.?)?([A-Z]\w+\.?)?")  # The second group is a body's class.


class Json(JSONResponse):
    """A JSON response in ASCII, so that a lone surrogate in a text cannot fail its encoding."""

    def render(self, content: Any) -> bytes:
        return to_json(content)


def to_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def envelope(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and the response body for an error."""
    param, message = None, str(error)
    match error:
        case RequestValidationError() | ValidationError():
            # If a route takes either of two bodies, a missing field may belong to the other.
            found = sorted(error.errors(), key=lambda each: each["type"] == "missing")
            problems = [*dict.fromkeys(map(_problem, found))][:_MAX_PROBLEMS]
            status, param = 400, problems[0][0]
            message = "; ".join(f"{field}: {text}" for field, text in problems)
        case HTTPException(status_code=400, __cause__=ValueError() as cause):
            status, param, message = 400, "body", f"body: not valid JSON ({cause})"
        case HTTPException():
            status, message = error.status_code, error.detail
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
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Json:
    status, body = envelope(error)
    headers = {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None)
    return Json(body, status, headers)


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
