"""What a request holds, by tracemalloc, is compact and no more than the server has counted."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import asynccontextmanager

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.engine.engine import Engine
from multigraft.server.app import build_app
from multigraft.server.capacity import footprint
from multigraft.server.service import GenerationService
from multigraft.server.settings import ServerSettings

BUDGET = 16 << 20


class Call:
    """A request to the app, whose client reads nothing until `reads` is set."""

    def __init__(self, app, path="/v1/completions", **fields):
        self.status, self.sizes, self.data = None, [], b""
        self.has_begun, self.reads = asyncio.Event(), asyncio.Event()
        self._unsent = [json.dumps({"ignore_eos": True, "seed": 0} | fields).encode()]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        scope["headers"] = [(b"content-type", b"application/json")]
        self.task = asyncio.ensure_future(app(scope, self._receive, self._send))

    async def _receive(self):
        if not self._unsent:
            await asyncio.Future()
        return {"type": "http.request", "body": self._unsent.pop()}

    async def _send(self, message):
        self.status = message.get("status", self.status)
        self.has_begun.set()
        await self.reads.wait()
        self.sizes.append(len(message.get("body", b"")))
        self.data += message.get("body", b"")

    async def read(self):
        self.reads.set()
        await self.task
        return self.data


class Server:
    def __init__(self, model):
        options = {"device": "cpu", "num_threads": 1, "request_memory_bytes": BUDGET}
        self.engine = Engine(EngineConfig.from_options({"model": str(model), **options}))
        self.service = GenerationService(self.engine, ServerSettings())
        self.app = build_app(self.service)

    @asynccontextmanager
    async def measuring(self, **fields):
        """Yield a function that gives the bytes held. A first request fills the caches."""
        await Call(self.app, **fields).read()
        tracemalloc.start()

        def held():
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        try:
            yield held
        finally:
            tracemalloc.stop()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def server(tiny_model):
    server = Server(tiny_model)
    yield server
    server.engine.close()


@pytest.fixture
def run(server):
    yield asyncio.run
    assert server.service.memory.total == 0
    stats = server.engine.stats()  # This waits for aborts, whose steps the next test would measure.
    assert (stats.num_running, stats.num_waiting) == (0, 0)


def test_waiting_prompts_take_about_four_bytes_a_token(server, run):
    prompts = [[*range(300, 700)]] * 200

    async def scenario():
        async with server.measuring(prompt=prompts[:1], max_tokens=1) as held:
            commands, paused = server.engine.loop().commands, asyncio.Event()
            loop = asyncio.get_running_loop()
            resumed = asyncio.run_coroutine_threadsafe(paused.wait(), loop)
            commands.put(lambda _: resumed.result(60))
            call = Call(server.app, prompt=prompts, max_tokens=1)
            try:
                await server.until(lambda: server.service._handles)
                assert held() < min(200 * (400 * 4 + 2000), server.service.memory.total)
            finally:
                paused.set()
        assert json.loads(await call.read())["usage"]["prompt_tokens"] == 200 * 400

    run(scenario())


@pytest.mark.parametrize(
    ("fields", "num_values"),
    [
        ({"n": 32, "max_tokens": 7, "logprobs": 256}, 32 * 7 * 256),
        ({"n": 8, "max_tokens": 28, "logprobs": 256, "stream": True}, 8 * 28 * 256),
        ({"prompt": [5] * 225, "max_tokens": 1, "prompt_logprobs": 256}, 224 * 256),
    ],
)
def test_unread_logprobs_are_packed_and_are_written_in_pieces(server, run, fields, num_values):
    fields = {"prompt": "a", "return_tokens_as_token_ids": True} | fields

    async def scenario():
        async with server.measuring(prompt="a", max_tokens=1, logprobs=256) as held:
            call = Call(server.app, **fields)
            await call.has_begun.wait()
            await server.until(lambda: not server.engine.stats(waits=False).num_running)
            assert held() < min(20 * num_values, server.service.memory.total)
        data = await call.read()
        assert len(data) > 1 << 20 and max(call.sizes) < 1 << 17
        events = data.split(b"data: ")[1:-1] if "stream" in fields else [data]
        choices = [choice for each in events for choice in json.loads(each)["choices"]]
        if "logprobs" in fields:
            tops = [top for choice in choices for top in choice["logprobs"]["top_logprobs"]]
        else:
            tops = choices[0]["prompt_logprobs"][1:]
        assert len(tops) * 256 == num_values and {*map(len, tops)} <= {256, 257}

    run(scenario())


def test_the_unread_tokens_of_a_stream_are_merged(server, run):
    server.engine.set_min_stream_interval(0)

    async def scenario():
        call = Call(server.app, prompt="a", n=16, max_tokens=50, stream=True, return_token_ids=True)
        await call.has_begun.wait()
        await server.until(lambda: not server.engine.stats(waits=False).num_running)
        chunks = [*map(json.loads, (await call.read()).split(b"data: ")[1:-1])]
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 16 * 50
        assert len(chunks) < 16 * 10

    run(scenario())


def test_what_does_not_fit_is_refused(server, run):
    async def scenario():
        for cause, fields in (
            ("outputs", {"prompt": "a", "n": 4096, "max_tokens": 7, "logprobs": 256}),
            ("text", {"prompt": "a " * 30_000, "truncate_prompt_tokens": 9}),
            ("text", {"prompt": "a " * 30_000, "path": "/tokenize"}),
        ):
            call = Call(server.app, **fields)
            assert f"for its {cause}".encode() in await call.read() and call.status == 400
        large = {"prompt": "a", "n": 16, "max_tokens": 250, "logprobs": 256, "stream": True}
        first = Call(server.app, **large)
        await first.has_begun.wait()
        second, usual = Call(server.app, **large), Call(server.app, prompt="a", max_tokens=1)
        await asyncio.gather(second.read(), usual.read())
        assert (first.status, second.status, usual.status) == (200, 503, 200)
        first.task.cancel()
        await asyncio.wait([first.task])

    run(scenario())


def test_an_answer_with_no_max_tokens_is_counted_as_it_grows(server, run, monkeypatch):
    monkeypatch.setattr(footprint, "_TOKENS_AHEAD", 2)
    monkeypatch.setattr(server.service.memory, "limit", 800_000)
    fields = {"prompt": "a", "logprobs": 256, "max_tokens": None, "n": 2}

    async def scenario():
        short = Call(server.app, **fields, allowed_token_ids=[300], stop_token_ids=[300])
        assert json.loads(await short.read())["usage"]["completion_tokens"] == 2
        endless = Call(server.app, **fields)
        assert b"for its outputs" in await endless.read() and endless.status == 400

    run(scenario())


def test_texts_that_fit_only_one_at_a_time_wait_for_each_other(server, run):
    async def scenario():
        fields = {"prompt": "a " * 10_000, "truncate_prompt_tokens": 9, "max_tokens": 1}
        calls = [Call(server.app, **fields) for _ in range(4)]
        await asyncio.gather(*(call.read() for call in calls))
        assert [call.status for call in calls] == [200] * 4

    run(scenario())


LONG = 400_000
TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "[]," * LONG}}


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (200, {"prompt": "Hi", "cache_salt": "x" * LONG, "user": "x" * LONG}),
        (400, {"prompt": "Hi", "user": "x" * LONG, "n": "many"}),
        (400, {"prompt": "Hi", "stop": "x" * LONG}),
        (400, {"prompt": [5] * (LONG // 8)}),
        (400, {"prompt": "x" * LONG}),
        (404, {"prompt": [5] * (LONG // 8), "model": "missing"}),
        (400, {"messages": [{"role": "assistant", "tool_calls": [TOOL_CALL]}]}),
    ],
)
def test_an_ended_request_does_not_wait_for_the_garbage_collector(server, status, fields):
    """The collector counts objects and not bytes, so it may come hundreds of megabytes later."""
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"

    async def main():
        async with server.measuring(path=path, max_tokens=1, **fields):
            gc.disable()
            try:
                for _ in range(4):
                    await (call := Call(server.app, path, max_tokens=1, **fields)).read()
                    assert call.status == status, call.data
                await Call(server.app, prompt="Hi", max_tokens=1).read()
                return tracemalloc.get_traced_memory()[0]
            finally:
                gc.enable()

    assert asyncio.run(main()) < LONG
