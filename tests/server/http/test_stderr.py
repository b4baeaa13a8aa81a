"""A server whose standard error is a pipe that nothing reads."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

# The real server and log, around an app that writes to standard error in every usual way.
SERVER = """
import logging, sys, time, warnings
from multigraft.server.http import run, stderr
from multigraft.server.http.log import RequestLog
from multigraft.server.metrics import exposition

logging.basicConfig()
logging.getLogger("multigraft").setLevel(logging.INFO)
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.propagate = False
warnings.simplefilter("always")
warnings.formatwarning = lambda message, *_: f"{message}\\n"
stderr.MAX_QUEUED_LINES, stderr._FLUSH_SECONDS = 100, 0.5

async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    if scope["path"] == "/noise":
        for write in (library.error, warnings.warn, lambda text: print(text, file=sys.stderr)):
            for _ in range(200):
                write("noise " * 200)
    await exposition([])(scope, receive, send)

def drain(_):
    if sys.argv[1] == "stuck":
        run.threading.Thread(target=time.sleep, args=[600]).start()

listener = run.listen("127.0.0.1", 0)
print(listener.getsockname()[1], flush=True)
exit_seconds = 1 if sys.argv[1] == "stuck" else 60
run.Server(RequestLog(app), drain, 0, exit_seconds).run_until_signal(listener)
"""
NUM_LINES = 602  # with the request's own and uvicorn's


@contextmanager
def flooded(ending="clean"):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, ending], **pipes) as process:
        try:
            port = int(process.stdout.readline())
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert http.get("/noise").status_code == 200
                with socket.create_connection(("127.0.0.1", port), 60) as connection:
                    connection.sendall(b"\0 not HTTP\r\n\r\n")
                    assert connection.recv(12) == b"HTTP/1.1 400"
                text = http.get("/metrics").text
                yield process, float(re.search(r"log_lines_dropped_total (\d\S*)", text)[1])
        finally:
            process.kill()


def test_each_line_is_written_or_counted():
    with flooded() as (process, num_dropped):
        lines = []
        while "dropped" not in (line := process.stderr.readline()):
            lines.append(line)
        assert line.startswith(f"warning: {num_dropped:.0f} lines were dropped")
        process.terminate()
        lines += process.stderr.readlines()
        assert len(lines) + num_dropped == NUM_LINES
        assert process.wait(60) == 0


@pytest.mark.parametrize(("ending", "status"), [("clean", 0), ("stuck", 1)])
def test_sigterm_ends_it_while_the_pipe_is_full(ending, status):
    with flooded(ending) as (process, num_dropped):
        assert num_dropped > 0
        process.terminate()
        assert process.wait(60) == status
