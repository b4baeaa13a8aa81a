"""How a server's process writes its log: as text or as JSON, with a time on each line."""

import json
import logging
import threading
import traceback
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, TextIO

from multigraft.server.settings import ServerSettings
from multigraft.utils.escaping import escape, log_fields, one_line
from multigraft.utils.redaction import redact

logger = logging.getLogger("multigraft")

_JSON_START = b'{"time":"'


class ServerFormatter(logging.Formatter):
    """An exception's message may quote a prompt, unless its record has `is_public` set."""

    def __init__(self, settings: ServerSettings, replica: int | None = None) -> None:
        super().__init__()
        self._is_json, self._logs_prompts = settings.log_format == "json", settings.logs_prompts
        self._origin = {} if replica is None else {"replica": replica}

    def format(self, record: logging.LogRecord) -> str:
        time, level = _time(record.created), record.levelname.lower()
        message, fields = record.getMessage(), getattr(record, "fields", None)
        trace = ""
        if record.exc_info and (error := record.exc_info[1]):
            is_whole = self._logs_prompts or getattr(record, "is_public", False)
            if not is_whole:  # asyncio shows the exception again, on the lines after its first.
                message = message.partition("\n")[0]
            trace = "".join(
                traceback.format_exception(error) if is_whole else _redacted(error, set())
            )
        if self._is_json:
            rest = (fields or {"message": message}) | ({"traceback": trace} if trace else {})
            return _json(
                {"time": time, "level": level, "logger": record.name} | self._origin | rest
            )
        origin = log_fields(self._origin)
        if fields:
            return one_line(f"{level}: {message}{origin} time={time}")
        lines = [one_line(f"{level}: {time}{origin} {message}"), *trace.split("\n")[:-1]]
        return "\n".join(map(escape, lines))


def configure_log(
    settings: ServerSettings, stream: TextIO | None, replica: int | None = None
) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(ServerFormatter(settings, replica))
    logging.basicConfig(handlers=[handler], force=True)
    logger.setLevel(logging.WARNING if settings.is_batch_job else logging.INFO)

    def show_warning(text: object, kind: type, file: str, line: int, *_: Any) -> None:
        shown = text if settings.logs_prompts else redact(str(text))
        logger.warning("%s:%d: %s: %s", file, line, kind.__name__, shown)

    def show_exception(failed: threading.ExceptHookArgs) -> None:
        logger.error("A thread has failed.", exc_info=failed.exc_value)

    warnings.showwarning, threading.excepthook = show_warning, show_exception  # type: ignore[assignment]


def as_json_lines(data: bytes) -> bytes:
    """Wrap what libraries write to standard error by themselves."""

    def wrapped(line: bytes) -> bytes:
        head = {"time": _time(datetime.now(UTC).timestamp())}
        level = "error" if line.startswith(b"error: ") else "warning"
        text = line.removeprefix(f"{level}: ".encode()).decode(errors="replace")
        return _json(head | {"level": level, "logger": "stderr", "message": text}).encode()

    lines = filter(bytes.strip, data.splitlines())
    return b"".join((x if x.startswith(_JSON_START) else wrapped(x)) + b"\n" for x in lines)


def _redacted(error: BaseException, seen: set[int]) -> Iterator[str]:
    """A traceback's frames show only source code. An exception's notes are left out."""
    seen.add(id(error))
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for each in [earlier, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]:
        if each and id(each) not in seen:
            yield from _redacted(each, seen)
            yield "which led to:\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__}: {redact(str(error))}\n"


def _time(seconds: float) -> str:
    time = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    return time.replace("+00:00", "Z")


def _json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), default=str)
