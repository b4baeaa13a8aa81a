"""A server whose standard error is a pipe that nothing reads."""

import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

# The real server and log, around an app that writes to standard error in every usual way.
SERVER = """
import logging, sys, time, warnings
from multigraft.server.http.transport import run, stderr
from multigraft.server.http.transport.listener import listen
from multigraft.server.telemetry.logs.requests import RequestLog
from multigraft.server.telemetry.recorder import Recorder
from multigraft.server.telemetry.metrics.report import exposition

logging.basicConfig()
logging.getLogger("multigraft").setLevel(logging.INFO)
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.propagate = False
warnings.simplefilter("always")
warnings.formatwarning = lambda message, *_: f"{message}\\n"
stderr.MAX_QUEUED_LINES, stderr._FLUSH_SECONDS = 100, 60 if sys.argv[1] == "read" else 0.5

async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    if scope["path"] == "/noise":
        uvicorn, shown = logging.getLogger("uvicorn.error"), lambda e: print(e, file=sys.stderr)
        for write in (uvicorn.error, library.error, warnings.warn, shown):
            for _ in range(200):
                write("noise " * 200)
    await exposition([])(scope, receive, send)

def drain(_):
    if sys.argv[1] == "stuck":
        run.threading.Thread(target=time.sleep, args=[600]).start()

listener = listen("127.0.0.1", 0)
print(listener.getsockname()[1], flush=True)
exit_seconds = 1 if sys.argv[1] == "stuck" else 60
server = run.Server(Recorder(app, [RequestLog()]), drain, 0, exit_seconds, 1 << 16, None)
server.run_until_signal(listener)
"""
NUM_LINES = 801  # with the request's own


@contextmanager
def flooded(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, ending], **pipes) as process:
        try:
            port = int(process.stdout.readline())
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert http.get("/noise").status_code == 200
                text = http.get("/metrics").text
                yield process, float(re.search(r"log_lines_dropped_total (\d\S*)", text)[1])
        finally:
            process.kill()


def test_each_line_is_written_or_counted():
    with flooded("read") as (process, num_dropped):
        process.terminate()
        text = process.stderr.read()
        notices = re.findall(r"^warning: (\d+) lines were dropped", text, re.MULTILINE)
        assert sum(map(int, notices)) == num_dropped > 0
        assert text.count("\n") - len(notices) + num_dropped == NUM_LINES
        assert process.wait(60) == 0


@pytest.mark.parametrize(("ending", "status"), [("clean", 0), ("stuck", 1)])
def test_sigterm_ends_it_while_the_pipe_is_full(ending, status):
    with flooded(ending) as (process, num_dropped):
        assert num_dropped > 0
        process.terminate()
        assert process.wait(60) == status
