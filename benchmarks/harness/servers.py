"""Start a server for the length of a benchmark."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from harness.make_adapters import FOLDER

SPECULATION_OFF = "--spec-method=none"
SERVE_SPECULATING = (sys.executable, "-P", "-m", "multigraft", "serve")
SERVE = (*SERVE_SPECULATING, SPECULATION_OFF)


@functools.cache
def serve_of(python: str) -> tuple[str, ...]:
    """`SERVE` for another build. One that has no speculation refuses the flag that turns it off."""
    command = (python, *SERVE_SPECULATING[1:])
    usage = subprocess.check_output([*command, "--help"], env=os.environ | {"COLUMNS": "200"})
    return (*command, SPECULATION_OFF) if b"--spec-method" in usage else command


def serve_flags(adapters: Path, options: dict) -> list:
    """`options` are those of `LLM`."""
    flags = [
        f"--{option.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
        for option, value in options.items()
        if option != "model"
    ]
    return [options["model"], "--adapter-dir", adapters, *flags]


@contextlib.contextmanager
def server(
    command: list, env: dict[str, str] | None = None, log_name: str = "server.log"
) -> Iterator[tuple[int, int]]:
    """Yield the server's port and process id, once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--served-model-name", "base"]
    # The server has a session of its own, so it would outlive a benchmark that is terminated.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = FOLDER / log_name
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while True:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the server did not start: see {log}")
            time.sleep(0.05)
        yield port, process.pid
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def counters(port: int) -> dict[str, float]:
    """Each counter of /metrics, summed over its labels."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        family.name: sum(each.value for each in family.samples if each.name.endswith("_total"))
        for family in families
    }


def resident_mb(pid: int | str, kind: str = "VmRSS") -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.partition(f"{kind}:")[2].split()[0]) * 1024 / 1e6)
