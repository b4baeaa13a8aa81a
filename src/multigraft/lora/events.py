"""The log's lines about adapters. A logger that does not take INFO gets none at all."""

import logging
from collections import deque
from contextlib import suppress

from multigraft.lora.remote.naming import with_urls
from multigraft.utils.escaping import log_fields, quoted

_logger = logging.getLogger("multigraft.adapters")
_deferred: deque[logging.LogRecord] = deque(maxlen=1 << 16)


def log_event(event: str, adapter: str, **fields: object) -> None:
    """Fields that are None are left out."""
    defer_event(event, adapter, **fields)
    flush_events()


def defer_event(event: str, adapter: str, **fields: object) -> None:
    """For the engine thread, since a handler may block. A loader thread writes the line."""
    if not _logger.isEnabledFor(logging.INFO):
        return
    adapter = with_urls(adapter)
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= {name: with_urls(text) for name, text in fields.items() if isinstance(text, str)}
    details = log_fields(fields, bare=("digest", "previous", "cause"))
    level = logging.WARNING if event.endswith("failure") else logging.INFO
    line = f"adapter {event} {quoted(adapter)}{details}"
    extra = {"fields": {"event": event, "adapter": adapter} | fields}
    _deferred.append(_logger.makeRecord(_logger.name, level, "", 0, line, (), None, extra=extra))


def flush_events() -> None:
    with suppress(IndexError):  # Another thread took the last one.
        while _deferred:
            _logger.handle(_deferred.popleft())
