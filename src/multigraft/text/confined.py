"""Render an untrusted chat template in another process, within limits of time and memory.

Jinja's sandbox limits neither, and counting steps in this process would not do: one call of a
filter, an operator or a string's method can take any amount of both, even while compiling.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from multigraft.errors import InvalidRequestError, OverloadedError

MAX_SECONDS = 1.0  # of CPU time
MAX_BYTES = 256 << 20
_PROGRAM = Path(__file__).with_name("confined_worker.py")


def template_failure(kind: str, message: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"The chat template failed ({kind}: {message}). Change `messages`, "
        "`tools` or `chat_template_kwargs` to suit it, or pass another `chat_template`."
    )


class Confined:
    """Renders one chat at a time, for any thread. Its process starts on first use."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._runaway: object = None  # the last template, if it passed a limit

    def render(self, options: Mapping[str, Any]) -> str:
        """What transformers' `apply_chat_template` gives for these arguments."""
        request, template = pickle.dumps(pickle.dumps(options)), options["chat_template"]
        # A queue behind a template that runs away would take up all of a server's threads.
        if not self._lock.acquire(blocking=template != self._runaway):
            raise OverloadedError(
                "The chat template passed a limit on its last chat, and is busy with another. "
                "Try again, or mend the template."
            )
        try:
            reply = self._ask(request)
            self._runaway = template if "limit" in reply else None
        finally:
            self._lock.release()
        return _text_of(reply)

    def _ask(self, request: bytes) -> dict[str, Any]:
        # A worker is kept only after a whole exchange, so no caller can get another's reply.
        worker, self._worker = self._worker, None
        if not worker or worker.process.poll() is not None:
            worker = _Worker(self._max_chars)
        with suppress(ConnectionError, json.JSONDecodeError), worker.socket.makefile("rb") as file:
            worker.socket.sendall(request)
            reply: dict[str, Any] = json.loads(file.readline())
            self._worker = worker
            return reply
        return {"limit": "ended the process that ran it"}


class _Worker:
    def __init__(self, max_chars: int) -> None:
        arguments = _PROGRAM, MAX_SECONDS, MAX_BYTES, max_chars
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        try:
            self.socket, theirs = socket.socketpair()
            with theirs:
                for end in (self.socket, theirs):
                    end.setblocking(True)  # whatever default timeout the program has set
                self.process = subprocess.Popen(
                    [sys.executable, "-P", *map(str, arguments)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | settings,
                    start_new_session=True,  # out of reach of Ctrl-C
                )
        except OSError as error:
            raise OverloadedError(
                f"No process could be started for the chat template ({error}). Try again."
            ) from error
        weakref.finalize(self, _stop, self.socket, self.process, os.getpid())


def _stop(end: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> None:
    with end:
        if os.getpid() == owner:
            with suppress(OSError):  # Closing is not enough once this process has forked.
                end.shutdown(socket.SHUT_RDWR)
            process.wait()


def _text_of(reply: Mapping[str, Any]) -> str:
    if "text" in reply:
        return str(reply["text"])
    if "limit" in reply:
        raise InvalidRequestError(
            f"The chat template {reply['limit']}, and was stopped. "
            "Send a shorter chat, or mend the template."
        )
    from jinja2 import TemplateSyntaxError

    is_syntax = reply["error"] in ("TemplateSyntaxError", "TemplateAssertionError")
    cause = TemplateSyntaxError(reply["message"], reply["line"]) if is_syntax else None
    raise template_failure(reply["error"], reply["message"]) from cause
