"""Clients that never finish sending a request."""

import socket
from contextlib import ExitStack

import pytest

from tests.server.rig import LONG, rigged, tokens

MOST, SECONDS = 16, 3
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
UNFINISHED = [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"]


@pytest.fixture(scope="module")
def shared(tiny_model):
    with rigged(tiny_model, MAX_ARRIVING=str(MOST), ARRIVAL_SECONDS=str(SECONDS)) as rig:
        yield rig


def sent(rig, data):
    address = rig.http.base_url
    connection = socket.create_connection((address.host, address.port), timeout=20)
    connection.sendall(data)
    return connection


def greet(rig):
    """The server has read what earlier connections sent by the time it answers a new one."""
    connection = sent(rig, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    return connection


def is_open(connection):
    connection.setblocking(False)
    try:
        return bool(connection.recv(1))
    except BlockingIOError:
        return True
    except ConnectionResetError:
        return False


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        HEAD + b"X-Long: ",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nX-Trailer: ",
    ],
    ids=["address", "header", "trailer"],
)
def test_an_endless_head_is_refused(rig, start):
    with sent(rig, start) as connection:
        greet(rig).close()
        connection.sendall(b"a" * (65537 - (0 if b"Trailer" in start else len(start))))
        assert b"over the limit of 65,536 bytes" in connection.makefile("rb").read()


def test_long_heads_and_bodies_below_the_limits_are_served(rig):
    for _ in range(3):  # on one connection
        assert rig.http.get("/health", headers={"X-Long": "a" * 60_000}).status_code == 200
    assert tokens(rig.ask(user="a" * 1_000_000))


def test_unfinished_requests_run_out_of_time_and_a_long_answer_does_not(rig):
    with rig.pulled("slow"), rig.pulled("hurry"), ExitStack() as stack:
        bystander = rig.start(max_tokens=LONG // 2)
        rig.until_load(1)
        connections = [stack.enter_context(sent(rig, data)) for data in UNFINISHED]
        second = stack.enter_context(greet(rig))
        second.sendall(HEAD)
        for connection in [*connections, second]:
            connection.makefile("rb").read()  # which times out unless the server closes it
        assert rig.load() == (1, 0)
    assert len(tokens(bystander.result())) == LONG // 2


@pytest.mark.parametrize("data", UNFINISHED, ids=["nothing", "head", "body"])
def test_the_oldest_unfinished_requests_make_way(rig, data):
    with rig.pulled("slow"), ExitStack() as stack:
        bystander = rig.start(max_tokens=LONG // 2, stream=True)
        rig.until_load(1)
        connections = [stack.enter_context(sent(rig, data)) for _ in range(3 * MOST)]
        greet(rig).close()
        assert not any(map(is_open, connections[: 2 * MOST]))
        assert is_open(connections[-1])
    assert len(tokens(bystander.result())) == LONG // 2
