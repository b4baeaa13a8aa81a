"""Stored responses: through the server, and the store alone."""

import asyncio
import json

import openai
import pytest

from multigraft.core.request import Tenant
from multigraft.errors import InvalidRequestError
from multigraft.server.capacity.queue import MemoryBound
from multigraft.server.client import Client
from multigraft.server.openai.responses import store as store_module
from multigraft.server.openai.responses.store import ResponseStore, StoredResponse
from multigraft.server.settings import ServerSettings
from tests.server.openai.responses.helpers import (
    STORE_BYTES,
    TOOLS,
    call,
    post,
    prompt_of,
    scripted,
)
from tests.server.rig import refusal


def test_a_previous_response_gives_the_prompt_of_its_items_without_its_instructions(rig, client):
    fields = {"model": "base", "tools": TOOLS}
    script = scripted(f"Wait{call('one')}")
    with client.responses.stream(input="Hi", instructions="Old", extra_body=script, **fields) as s:
        first = s.get_final_response()
    done = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "é\\"}
    second = client.responses.create(
        input=[done], previous_response_id=first.id, extra_body=scripted("Yes"), **fields
    )
    question = {"role": "user", "content": "Hi"}
    items = [question, *client.responses.retrieve(first.id).to_dict()["output"], done]
    items += [*second.to_dict()["output"], question]
    prompt = prompt_of(rig, previous_response_id=second.id)
    assert prompt == prompt_of(rig, input=items)
    references = [{"id": each["id"]} if "id" in each else each for each in items]
    assert prompt == prompt_of(rig, input=references)
    assert [each in prompt for each in ("Wait", "é\\", "Yes", "Old")] == [True, True, True, False]

    assert client.responses.retrieve(second.id) == second
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    assert "an earlier response" in refusal(post(rig, previous_response_id=second.id), 400)
    assert refusal(post(rig, input=references), 400).startswith("input[1].id was not found")


def test_input_items_come_in_pages(rig, client):
    items = [{"role": "user", "content": str(number)} for number in range(5)]
    stored = post(rig, input=items, metadata={"odd": "\ud800"}).json()["id"]
    for order, expected in ("asc", "01234"), ("desc", "43210"):
        found = client.responses.input_items.list(stored, limit=2, order=order)
        assert "".join(each.content[0].text for each in found) == expected
    assert rig.http.get(f"/v1/responses/{stored}").json()["metadata"] == {"odd": "\ud800"}
    for query in "?stream=true", "/input_items?after=x", "/input_items?limit=0":
        refusal(rig.http.get(f"/v1/responses/{stored}{query}"), 400)


def test_another_tenants_response_is_like_one_that_was_never_stored(rig):
    def attempts(key, response):
        path, headers = f"/v1/responses/{response['id']}", {"Authorization": f"Bearer {key}"}
        return [
            post(rig, key, previous_response_id=response["id"]),
            post(rig, key, "/v1/responses/input_tokens", previous_response_id=response["id"]),
            post(rig, key, input=[{"type": "item_reference", "id": response["output"][0]["id"]}]),
            rig.http.get(path, headers=headers),
            rig.http.get(f"{path}/input_items", headers=headers),
            rig.http.delete(path, headers=headers),
        ]

    stored, unstored = post(rig).json(), post(rig, store=False).json()
    assert (stored["store"], unstored["store"]) == (True, False)
    refused = attempts("rival", stored)
    assert [each.status_code for each in refused] == [400] * 3 + [404] * 3
    assert [each.text for each in refused] == [each.text for each in attempts("none", unstored)]
    assert [each.status_code for each in attempts("spare", stored)] == [200] * 6


def test_a_flood_evicts_only_its_own_tenants_responses(rig):
    quiet, filler = post(rig, "rival").json()["id"], {"filler": "x" * (STORE_BYTES // 3)}
    flood = [post(rig, metadata=filler).json()["id"] for _ in range(4)]
    assert "--response-store-bytes" in refusal(post(rig, previous_response_id=flood[0]), 400)
    assert post(rig, previous_response_id=flood[-1]).status_code == 200
    assert post(rig, "rival", previous_response_id=quiet).status_code == 200


def test_what_references_expand_to_has_the_limits_of_a_body(rig, client):
    parts = [{"type": "input_text", "text": ""}] * 20_000
    for content, count, limit in ("x" * 100_000, 200, "16,777,216"), (parts, 5, "262,144 arrays"):
        items = [{"role": "user", "content": content}, {"role": "user", "content": "Hi"}]
        stored = post(rig, input=items, truncation="auto").json()["id"]
        [large] = client.responses.input_items.list(stored, limit=1, order="asc").data
        assert limit in refusal(post(rig, input=[{"id": large.id}] * count), 400)


def turn(name, previous=None, size=100):
    return StoredResponse(name, previous, b"{}", {"i": json.dumps(name).encode()}, ["i"], [], size)


def test_a_chain_is_stored_once_and_outlives_its_abandoned_branches():
    async def run():
        store, client = ResponseStore(ServerSettings(response_store_bytes=1000)), Client()
        store.put(client, turn("0"))
        store.put(client, turn("branch", "0"))
        for number in range(1, 10):
            store.put(client, turn(str(number), str(number - 1)))
        assert store.recall(client, "9", None).history == [b'"%d"' % n for n in range(10)]
        assert (store.size, store.get(client, "branch")) == (1000, None)
        store.put(client, turn("huge", size=1001))
        assert store.get(client, "9")

    asyncio.run(run())


def test_keys_are_private_and_shares_follow_weights():
    async def run():
        store = ResponseStore(ServerSettings(response_store_bytes=800))
        store.put(Client(key_digest="one"), turn("x"))
        assert store.get(Client(key_digest="two"), "x") is None
        store.delete(Client(key_digest="one"), "x")
        clients = [Client(tenant=Tenant("heavy", 3.0)), Client(tenant=Tenant("light", 1.0))]
        for client in clients:
            for number in range(20):
                store.put(client, turn(str(number)))
        kept = [sum(bool(store.get(each, str(n))) for n in range(20)) for each in clients]
        assert kept == [6, 2]

    asyncio.run(run())


def test_an_idle_store_frees_what_has_expired_and_gives_its_memory_back(monkeypatch):
    async def run():
        memory = MemoryBound(10_000)
        store = ResponseStore(ServerSettings(response_store_seconds=0.05), memory)
        for number in range(20):
            store.put(Client(), turn(str(number)))
        assert memory.total == 1000
        async with asyncio.timeout(20):
            while memory.total:
                await asyncio.sleep(0.01)
        with pytest.raises(InvalidRequestError, match="--response-store-seconds"):
            store.recall(Client(), "19", None)

    monkeypatch.setattr(store_module, "_SWEEP_SECONDS", 0.01)
    asyncio.run(run())
    with pytest.raises(InvalidRequestError, match="at most 1,000, a tenth of --request-memory"):
        ResponseStore(ServerSettings(response_store_bytes=1001), MemoryBound(10_000))
