"""The program in which untrusted chat templates run. The kernel holds it to its limits.

It is run by path, with its limits as arguments and a socket as its input. Each request is a pickle
of a pickle, so that one that cannot be loaded is still read to its end. Each reply is a JSON line.
"""

import json
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_RENEW = 75  # the status with which a child asks for a successor
_MAX_GROWTH = 2  # of a child's peak memory, some of which its cache of templates may still hold
_MAX_ERROR_CHARS = 1000


def main(max_seconds: float, max_bytes: int, max_chars: int) -> None:
    """Imports once and serves from a child, so that a child that is killed is quickly replaced."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would take seconds to import.
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    render = PreTrainedTokenizerBase().apply_chat_template  # type: ignore[no-untyped-call]
    _set_limits(max_bytes)
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGPROF:
            _send({"limit": f"ran for more than {max_seconds:g} s"})
        elif status != _RENEW:
            os._exit(0)

    most = _MAX_GROWTH * _peak_memory()
    while _peak_memory() <= most:
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = _answer(render, request, max_seconds, max_chars)
        except MemoryError:
            reply = {"limit": f"took more than {max_bytes >> 20} MiB of memory"}
        _send(reply)
    os._exit(_RENEW)


def _answer(
    render: Callable[..., Any], request: bytes, max_seconds: float, max_chars: int
) -> dict[str, Any]:
    try:
        options = pickle.loads(request)
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # CPU time, which load does not stretch
        if len(text := render(**options)) > max_chars:
            return {"limit": f"made more than {max_chars:,} characters"}
        return {"text": text}
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        message, line = str(error)[:_MAX_ERROR_CHARS], getattr(error, "lineno", None)
        return {"error": type(error).__name__, "message": message, "line": line}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _set_limits(max_bytes: int) -> None:
    # With no handler the timer's signal ends the process, even in the middle of a C function.
    for number in (signal.SIGPROF, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource.RLIMIT_AS, (used + max_bytes,) * 2)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _send(reply: dict[str, Any]) -> None:
    with open(0, "wb", closefd=False) as file:
        file.write(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # The caller has gone.
        main(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    os._exit(0)
