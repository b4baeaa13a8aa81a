"""Try an untrusted grammar in another process, within limits of time, memory and stack.

llguidance's own limits are not enough: a long chain of rules or references overflows its stack,
which ends the process, and a short regular expression can keep it busy for minutes.
"""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from multigraft.errors import InvalidRequestError, OverloadedError

MAX_SECONDS = 1.0  # of CPU time
MAX_BYTES = 256 << 20
_MAX_ERROR_CHARS = 300
# The place where `translation` puts a schema or a regular expression, a listing, and its marks.
_NOISE = re.compile(r"\Aat 1\(8\): |^ *\d+ \| .*|^ *\^+$|<non-verbose/>", re.MULTILINE)
_PROGRAM = Path(__file__).with_name("trial_worker.py")


class Trial:
    """For one thread at a time. Its process starts on first use, and again after it has died."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None

    def translate(self, form: str, vocabulary: tuple[Any, ...]) -> str:
        """The grammar of a form, once it has proved safe to compile."""
        # A worker is kept only after a whole exchange, so no caller can get another's reply.
        worker, self._worker = self._worker, None
        try:
            if not worker or worker.process.poll() is not None:
                worker = _Worker()
            if worker.vocabulary is not vocabulary:
                worker.ask(vocabulary)
                worker.vocabulary = vocabulary
        except (OSError, EOFError) as error:
            raise OverloadedError(
                f"No process could be started to check structured_outputs ({error!r}). Try again."
            ) from error
        try:
            reply = worker.ask(form)
        except (OSError, EOFError):
            raise InvalidRequestError(_cause_of_death(worker.process.wait())) from None
        self._worker = worker
        if "error" in reply:
            raise InvalidRequestError(explained(reply["error"]))
        return reply["grammar"]


def explained(error: str) -> str:
    """llguidance's message, in one short line and without its listing of the grammar."""
    if error.startswith("NoExtension"):
        return "it leads to a point from which no text can satisfy it"
    return " ".join(_NOISE.sub("", error[: 10 * _MAX_ERROR_CHARS]).split())[:_MAX_ERROR_CHARS]


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it takes more than {MAX_SECONDS:g} s to compile"
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        return "its rules or references are nested too deeply"
    return f"it takes more than {MAX_BYTES >> 20} MiB of memory to compile"


class _Worker:
    def __init__(self) -> None:
        self.vocabulary: object = None
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, (_PROGRAM, MAX_SECONDS, MAX_BYTES))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A crash may quote the grammar.
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, [_PROGRAM.parent, *sys.path]))},
                start_new_session=True,  # out of reach of Ctrl-C
            )
        weakref.finalize(self, _stop, self._connection, self.process, os.getpid())

    def ask(self, request: object) -> dict[str, str]:
        self._connection.send(request)
        return dict(json.loads(self._connection.recv_bytes()))


def _stop(connection: Connection, process: "subprocess.Popen[bytes]", owner: int) -> None:
    connection.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()
