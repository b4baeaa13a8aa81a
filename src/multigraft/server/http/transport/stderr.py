"""A standard error that never blocks its writers, as a pipe does once nothing reads it."""

import atexit
import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from logging.handlers import QueueListener
from queue import SimpleQueue
from typing import Any

MAX_QUEUED_LINES = 4096
_FLUSH_SECONDS = 2.0
_DESCRIPTOR = 2


class _Writer(QueueListener):
    """Writes to the descriptor, since Python's exit waits for the lock of any stream or handler."""

    queue: "SimpleQueue[bytes | threading.Event]"  # which is safe in a finalizer too

    def __init__(self) -> None:
        super().__init__(SimpleQueue[Any]())
        self.num_dropped = self._num_reported = 0
        self.rewrite: Callable[[bytes], bytes] | None = None  # None until it has started

    def offer(self, lines: bytes) -> None:
        if self.queue.qsize() < MAX_QUEUED_LINES:
            self.queue.put(lines)
        else:
            self.num_dropped += lines.count(b"\n")

    def handle(self, item: Any) -> None:
        if isinstance(item, threading.Event):
            item.set()
            return
        rewrite = self.rewrite or bytes
        if not _write(rewrite(item)):
            self.num_dropped += item.count(b"\n")
        count = self.num_dropped - self._num_reported
        if count and self.queue.qsize() < MAX_QUEUED_LINES / 2:
            notice = b"warning: %d lines were dropped, as standard error was not read in time.\n"
            self._num_reported += count if _write(rewrite(notice % count)) else 0


class _Stream(io.RawIOBase):
    def write(self, data: Any) -> int:
        _writer.offer(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _DESCRIPTOR


_writer = _Writer()


def unblock(rewrite: Callable[[bytes], bytes] = bytes) -> None:
    """Replace the stream itself, since warnings, Ray and libraries' own handlers write to it."""
    if _writer.rewrite or (blocking := sys.stderr) is None:  # A process may start with it closed.
        return
    _writer.rewrite = rewrite
    stream: Any = _Stream()
    sys.stderr = io.TextIOWrapper(stream, blocking.encoding, blocking.errors, line_buffering=True)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
                handler.setStream(sys.stderr)
    _writer.start()
    atexit.register(flush)


def flush() -> None:
    """Wait a bounded time for the queued lines to be written."""
    _writer.queue.put(written := threading.Event())
    written.wait(_FLUSH_SECONDS)


def num_dropped_lines() -> int:
    return _writer.num_dropped


def _write(data: bytes) -> bool:
    try:
        while data:
            data = data[os.write(_DESCRIPTOR, data) :]
    except OSError:  # The reader has gone, or the disk is full.
        return False
    return True
