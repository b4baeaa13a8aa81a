"""Bodies that arrive slowly, or many at once, take bounded memory and shut no one out."""

import asyncio

import httpx
from starlette.responses import Response

from multigraft.server.capacity.queue import MemoryBound
from multigraft.server.http import body_limits as uploads
from multigraft.server.http.middleware import AdmissionMiddleware
from multigraft.server.settings import ServerSettings

LONG = b" " * (1 << 20)
LIMIT = 7 << 20  # Checking a body takes six times its size.


def run(scenario):
    async def main():
        memory = MemoryBound(LIMIT)
        app = AdmissionMiddleware(Response(), ServerSettings(), lambda _: None, memory)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            await scenario(lambda content: client.post("/tokenize", content=content))
        assert memory.total == 0

    asyncio.run(main())


async def unfinished(has_begun, may_end):
    yield LONG
    has_begun.set()
    await may_end.wait()


def test_long_bodies_share_a_limit_that_short_ones_pass():
    async def scenario(post):
        has_begun, may_end = asyncio.Event(), asyncio.Event()
        first = asyncio.create_task(post(unfinished(has_begun, may_end)))
        await has_begun.wait()
        refused = await post(LONG)
        assert refused.status_code == 503 and "--request-memory-bytes" in refused.text
        assert (await post(LONG[: 1 << 16])).status_code == 200
        may_end.set()
        assert (await first).status_code == (await post(LONG)).status_code == 200

    run(scenario)


def test_a_body_that_could_never_be_parsed_in_the_limit_is_413():
    async def scenario(post):
        refused = await post(b"[" + b"[]," * 30_000 + b"0]")
        assert refused.status_code == 413 and "for its body" in refused.text

    run(scenario)


def test_a_body_that_never_ends_gives_its_room_back(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_SECONDS", 0.05)

    async def scenario(post):
        assert (await post(unfinished(asyncio.Event(), asyncio.Event()))).status_code == 408
        monkeypatch.undo()
        assert (await post(LONG)).status_code == 200

    run(scenario)
