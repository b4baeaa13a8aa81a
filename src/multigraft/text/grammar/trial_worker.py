"""The program in which a grammar is first compiled. The kernel holds it to its limits.

It is run by path, with its limits as arguments and a socket as its input. It gets either a
vocabulary, or the JSON of a form to try with the last one, and answers each with JSON.
"""

import json
import random
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# These two lie beside this file. Through the package they would bring NumPy and all the rest.
from library import make_matcher, make_tokenizer  # type: ignore[import-not-found]
from translation import MAX_DEPTH, translate  # type: ignore[import-not-found]

# Well under a thread's, so that what fits here fits in the engine.
_STACK_BYTES = 1 << 20
_WALK_SECONDS, _WALK_TOKENS = 0.05, 256


def main(max_seconds: float, max_bytes: int) -> None:
    # With no handler the timer's signal ends the process, even in the middle of native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    connection = Connection(0)
    while True:
        _limit(resource.RLIMIT_AS, resource.getrlimit(resource.RLIMIT_AS)[1])
        reply: dict[str, str] = {}
        if isinstance(request := connection.recv(), tuple):
            tokens, added = request
            tokenizer = make_tokenizer(tokens, added)
            closers = [token for token, text in enumerate(tokens) if text in (b'"', b"]", b"}")]
        else:
            if sys.platform == "linux":
                pages = int(Path("/proc/self/statm").read_text().split()[0])
                _limit(resource.RLIMIT_AS, pages * resource.getpagesize() + max_bytes)
            signal.setitimer(signal.ITIMER_PROF, max_seconds)  # CPU time: load does not stretch it
            reply = _try(request, tokenizer, added, closers)
            signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send_bytes(json.dumps(reply).encode())


def _try(form: str, tokenizer: Any, added: Any, closers: list[int]) -> dict[str, str]:
    try:
        grammar = translate(json.loads(form), added)
    except RecursionError:
        return {"error": f"it is nested too deeply; a schema may have {MAX_DEPTH} levels"}
    except Exception as error:  # The reader of GBNF raises bare ones.
        return {"error": str(error) or type(error).__name__}
    matcher = make_matcher(tokenizer, grammar)
    problem = matcher.get_error() or _walk(matcher, tokenizer.eos_token, closers)
    return {"error": problem} if problem else {"grammar": grammar}


def _walk(start: Any, end: int, closers: list[int]) -> str:
    """Write some random texts, because llguidance compiles most of a grammar only on the way."""
    picks, deadline = random.Random(0), time.process_time() + _WALK_SECONDS
    matcher = start.deep_copy()
    for _ in range(_WALK_TOKENS):
        bits = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << end)
        if matcher.is_error() or time.process_time() > deadline:
            break
        if not bits:
            matcher = start.deep_copy()
        elif (ways_out := [token for token in closers if bits >> token & 1]) and picks.randrange(2):
            matcher.consume_token(ways_out[0])  # or it would stay in the first string
        else:
            floor = picks.randrange(bits.bit_length())
            above = bits >> floor
            matcher.consume_token(floor + (above & -above).bit_length() - 1)
    return str(matcher.get_error())


def _limit(kind: int, value: int) -> None:
    with suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
