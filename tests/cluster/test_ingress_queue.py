"""The ingress's bound on its queue, in front of a replica that never answers."""

import asyncio

import httpx
import pytest

from multigraft.cluster.ingress import Ingress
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


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/completions%0A"])
def test_each_spelling_of_a_route_takes_a_place(path):
    async def second_status():
        replicas = SilentReplicas()
        app = Ingress(replicas, "base", ServerSettings(max_num_queued_reqs=1)).build_app()
        async with (
            asyncio.timeout(5),
            httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://host") as http,
        ):
            first = asyncio.create_task(http.post(path, json={}))
            await replicas.calls.get()
            second = await http.post(path, json={})
            first.cancel()
            return second.status_code

    assert asyncio.run(second_status()) == 503
