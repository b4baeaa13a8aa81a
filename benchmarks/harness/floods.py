"""The ways in which one client can load a server, and a sender that costs little."""

import asyncio
import contextlib
import json
import random
import re
import socket
import string
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

UNANSWERED = "unanswered"
# Every way of splitting the text is a parse, so each token's mask takes longer than the last.
AMBIGUOUS = "start: text\ntext: text text | /[a-z]/"
_PATIENCE = 3  # times its seconds, for a flood that awaits an answer
_RETRY_AFTER = re.compile(rb"\r\nretry-after: (\d+)")


@dataclass(frozen=True)
class Flood:
    fields: Callable[[], dict]  # of the request that each client repeats
    clients: int = 2  # so that one request is in the server while the other's response is read
    route: str = "completions"
    awaits_answer: bool = False  # since writing the response is a part of the load
    is_past_a_limit: bool = False  # so a refusal is the right answer


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def _words(count: int, length: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def _tool_call(num_arrays: int) -> list[dict]:
    function = {"name": "store", "arguments": f'{{"rows":[{",".join(["[]"] * num_arrays)}]}}'}
    return [
        {"role": "user", "content": "Store the rows."},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]


def _samples(n: int, max_tokens: int = 64) -> dict:
    return {"prompt": tokens(32), "n": n, "max_tokens": max_tokens}


FLOODS = {
    "long-prompts": Flood(lambda: {"prompt": tokens(8000), "max_tokens": 1}),
    "samples": Flood(lambda: _samples(256)),
    "prompt-lists": Flood(lambda: {"prompt": [tokens(32) for _ in range(768)], "max_tokens": 16}),
    "bad-words": Flood(lambda: _samples(128) | {"bad_words": _words(9000, 7)}),
    "stop-strings": Flood(lambda: _samples(128) | {"stop": _words(1024, 64)}),
    "long-salt": Flood(lambda: _samples(256, 1) | {"cache_salt": "s" * 8_000_000}),
    "tool-arguments": Flood(
        lambda: {"messages": _tool_call(4_000_000), "max_tokens": 1},
        route="chat/completions",
        is_past_a_limit=True,
    ),
    "prompt-logprobs": Flood(
        lambda: {"prompt": tokens(8000), "max_tokens": 1, "prompt_logprobs": 256},
        clients=1,
        awaits_answer=True,
    ),
    "sample-logprobs": Flood(
        lambda: _samples(4096, 7) | {"logprobs": 256}, clients=1, awaits_answer=True
    ),
    "waiting-prompts": Flood(lambda: {"prompt": tokens(7000), "max_tokens": 1}, clients=2048),
    "grammar": Flood(lambda: _samples(8, 600) | {"structured_outputs": {"grammar": AMBIGUOUS}}),
    # These are short, so that the clients keep connecting again.
    "requests": Flood(lambda: {"prompt": tokens(8), "max_tokens": 8, "stream": True}, clients=512),
    # These ask for more samples than `--max-num-queued-reqs` lets in.
    "full-queue": Flood(lambda: _samples(256), clients=40),
}


def encode(flood: Flood, key: str) -> tuple[bytes, bytes]:
    """The HTTP request, cut where its salt starts. A new salt keeps it from the prefix cache."""
    body = {"cache_salt": "", "model": "base", "ignore_eos": True} | flood.fields()
    content, cut = json.dumps(body, separators=(",", ":")).encode(), len('{"cache_salt":"')
    head = (
        f"POST /v1/{flood.route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        f"Connection: close\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content) + len(_salt())}\r\n\r\n"
    )
    return head.encode() + content[:cut], content[cut:]


def _salt() -> bytes:
    return uuid.uuid4().hex.encode()


def send(
    port: int, request: tuple[bytes, bytes], clients: int, seconds: float, awaits_answer: bool
) -> Counter[str]:
    """Repeat the request from each client, and count the responses by status.

    A client repeats it at once, unless the response has a `Retry-After`.
    """
    statuses, sink, answered = Counter[str](), bytearray(1 << 20), asyncio.Event()

    async def exchange() -> bytes:
        loop = asyncio.get_running_loop()
        with socket.socket() as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", port))
            with contextlib.suppress(ConnectionError):  # A refusal may come before the body's end.
                await loop.sock_sendall(connection, request[0] + _salt())
                await loop.sock_sendall(connection, request[1])
            head = b""
            with contextlib.suppress(ConnectionError):
                head = await loop.sock_recv(connection, 1024)
                while await loop.sock_recv_into(connection, sink):
                    pass
            return head

    async def repeat() -> None:
        while True:
            statuses[UNANSWERED] += 1
            head = await exchange()
            statuses[UNANSWERED] -= 1
            statuses[head[9:12].decode() or "reset"] += 1
            answered.set()
            await asyncio.sleep(int(found[1]) if (found := _RETRY_AFTER.search(head)) else 0)

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(repeat()) for _ in range(clients)]
            await asyncio.sleep(seconds)
            if awaits_answer:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(answered.wait(), (_PATIENCE - 1) * seconds)
            for task in tasks:
                task.cancel()

    asyncio.run(run())
    return +statuses
