"""A real server on the tiny model, whose steps and reads a test can slow, hold and spoil."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.server.running import serving

PROMPT = "Once upon a time"
LONG = 1000  # tokens, which take half a minute while "slow" is pulled
LOAD = "vllm:num_requests_running", "vllm:num_requests_waiting"
LEVERS = (sys.executable, "-P", str(Path(__file__).with_name("levers.py")), "serve")


def until(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def body(model="base", max_tokens=8, **fields):
    usual = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return usual | {"model": model, "max_tokens": max_tokens} | fields


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
    assert lines[-1] == "[DONE]"
    return [json.loads(line) for line in lines[:-1]]


def tokens(response):
    assert response.status_code == 200, response.text
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    chunks = events(response) if is_stream else [response.json()]
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


class Rig:
    def __init__(self, server, levers, pool):
        self.server, self.http, self.metric = server, server.http, server.metric
        self.levers, self._pool = levers, pool

    def ask(self, *arguments, **fields):
        return self.http.post("/v1/completions", json=body(*arguments, **fields))

    def start(self, *arguments, **fields):
        return self._pool.submit(self.ask, *arguments, **fields)

    @contextmanager
    def abandoned(self, *arguments, path="/v1/completions", **fields):
        """A request whose client leaves at the end of the block."""
        text = json.dumps(body(*arguments, **fields))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
        address = self.http.base_url
        with socket.create_connection((address.host, address.port)) as connection:
            connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
            yield connection

    @contextmanager
    def pulled(self, lever):
        (self.levers / f"{lever}.reached").unlink(missing_ok=True)
        (self.levers / lever).touch()
        try:
            yield
        finally:
            (self.levers / lever).unlink()

    def reach(self, lever):
        until((self.levers / f"{lever}.reached").exists)

    def load(self):
        """How many run and how many wait."""
        return self.server.metrics(*LOAD)

    def until_load(self, running, waiting=0):
        until(lambda: self.load() == (running, waiting))

    def until_admitted(self, count):
        """Unlike the engine's load, this count moves while a step is held."""
        until(lambda: self.http.get("/load").json() == {"server_load": count})

    def until_idle(self):
        until(lambda: self.server.metrics(*LOAD, "vllm:kv_cache_usage_perc") == (0, 0, 0))

    def adapter_bytes(self):
        return self.metric("multigraft:adapter_memory_bytes")

    def cards(self):
        return {card["id"]: card for card in self.http.get("/v1/models").json()["data"]}


@contextmanager
def rigged(model, *flags, client=None, **env):
    flags = (model, "--num-threads", 1, "--served-model-name", "base", *flags)
    with (
        TemporaryDirectory() as levers,
        ThreadPoolExecutor(16) as pool,
        serving(
            *flags,
            command=LEVERS,
            env={"LEVERS": levers, "HF_HUB_OFFLINE": "1"} | env,
            **client or {},
        ) as server,
    ):
        yield Rig(server, Path(levers), pool)
