"""The ingress's bound on its queue and its retries, in front of replicas that never answer."""

import asyncio

import httpx
import pytest
from openai.types.responses import ResponseErrorEvent
from ray.exceptions import RayError

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.ingress import Ingress
from multigraft.cluster.wire import ResponseChunk
from multigraft.server.settings import ServerSettings


class SilentReplicas:
    def __init__(self):
        self.calls = asyncio.Queue()

    def options(self, **_):
        return self

    def remote(self, request):
        self.calls.put_nowait(request)
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        await asyncio.Future()

    def cancel(self):
        pass


class DyingReplicas(SilentReplicas):
    async def __anext__(self):
        raise RayError


class ReplicasThatDieMidStream(SilentReplicas):
    async def __aiter__(self):
        start = {"type": "http.response.start", "status": 200, "headers": []}
        yield ResponseChunk(start, b"event: a\ndata: {}\n\n" * 3, False, {})
        raise RayError


def test_the_ingress_numbers_its_error_in_a_stream_of_the_responses_api():
    async def ask():
        ingress = Ingress(ReplicasThatDieMidStream(), EngineConfig(), ServerSettings())
        transport = httpx.ASGITransport(ingress.build_app())
        async with httpx.AsyncClient(transport=transport, base_url="http://host") as http:
            return await http.post("/v1/responses", json={"input": "Hi", "stream": True})

    name, data = asyncio.run(ask()).text.splitlines()[-3:-1]
    event = ResponseErrorEvent.model_validate_json(data.removeprefix("data: "))
    assert (name, event.sequence_number) == ("event: error", 3)


def test_a_rollback_is_not_sent_twice(tmp_path):
    async def roll_back():
        settings = ServerSettings(allows_updates=True, adapter_dir=tmp_path)
        transport = httpx.ASGITransport(Ingress(replicas, EngineConfig(), settings).build_app())
        async with httpx.AsyncClient(transport=transport, base_url="http://host") as http:
            return await http.post("/v1/rollback_lora_adapter", json={"lora_name": "a"})

    replicas = DyingReplicas()
    assert "whether it made the change" in asyncio.run(roll_back()).text
    assert replicas.calls.qsize() == 1


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/completions%0A", "/invocations"])
def test_each_spelling_of_a_route_takes_a_place(path):
    async def second_status():
        replicas = SilentReplicas()
        app = Ingress(replicas, EngineConfig(), ServerSettings(max_num_queued_reqs=1)).build_app()
        async with (
            asyncio.timeout(5),
            httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://host") as http,
        ):
            first = asyncio.create_task(http.post(path, json={}))
            await replicas.calls.get()
            second = await http.post(path, json={})
            assert (await http.get("/load")).json() == {"server_load": 1}
            first.cancel()
            return second.status_code

    assert asyncio.run(second_status()) == 503
