"""Clients that leave, the queue, logs, health and shutting down."""

import re
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.engine.rig import TINY_BLOCK_BYTES
from tests.server.rig import LONG, events, refusal, rigged, tokens, until

QUEUE = 20


@pytest.fixture(scope="module")
def shared(tiny_model):
    flags = ("--max-num-seqs", 2, "--max-num-queued-reqs", QUEUE)
    flags += ("--kv-cache-memory-bytes", 32 * TINY_BLOCK_BYTES)
    with rigged(tiny_model, *flags, LAG_SECONDS="1.5") as rig:
        yield rig


def ended(rig, reason):
    samples = rig.server.samples("vllm:request_success_total")
    return sum(each.value for each in samples if each.labels["finished_reason"] == reason)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_request(rig, stream):
    usual, before = tokens(rig.ask(max_tokens=200)), ended(rig, "abort")
    with rig.pulled("slow"):
        bystander = rig.start(max_tokens=200, stream=True)
        rig.until_load(1)
        with rig.abandoned(max_tokens=LONG, stream=stream):
            rig.until_load(2)
            with rig.abandoned(max_tokens=LONG, stream=stream, prompt=["a", "b"]):
                rig.until_load(2, 2)
            rig.until_load(2)
        rig.until_load(1)
        assert not bystander.done()
    assert tokens(bystander.result()) == usual
    assert ended(rig, "abort") == before + 3
    until(lambda: "'/v1/completions' 499" in rig.server.log.read_text())


def test_a_client_leaves_in_mid_prompt_and_while_preempted(rig):
    usual, before = tokens(rig.ask(max_tokens=200)), rig.metric("vllm:num_preemptions_total")
    aborted = ended(rig, "abort")
    with rig.pulled("stall"):
        with rig.abandoned(prompt=[7] * 400):  # which takes two steps
            rig.reach("stall")
        until(lambda: ended(rig, "abort") == aborted + 1)
    rig.until_idle()
    with rig.pulled("slow"):
        bystander = rig.start(max_tokens=200, stream=True)
        rig.until_load(1)
        with rig.abandoned(prompt=[8] * 400, max_tokens=LONG):
            until(lambda: rig.metric("vllm:num_preemptions_total") > before)
        rig.until_load(1)
        assert not bystander.done()
    assert tokens(bystander.result()) == usual


def is_open(rig, connection):
    """Whether the server's end is established, which the client learns only by reading."""
    ports = rig.http.base_url.port, connection.getsockname()[1]
    row = re.search(r":{:04X} \w+:{:04X} 01 ".format(*ports), Path("/proc/net/tcp").read_text())
    return bool(row)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("stream", "sip_bytes"), [(True, 0), (True, 1 << 17), (False, 0)], ids=["none", "slow", "whole"]
)
def test_a_client_that_does_not_read_is_dropped(rig, stream, sip_bytes):
    """Its answer has tens of megabytes. A slow reader never stops for as long as the limit."""
    usual = tokens(rig.ask())
    fields = {"prompt": [9] * 200, "echo": True, "logprobs": 256, "n": QUEUE - 1, "stream": stream}
    with rig.abandoned(max_tokens=1, **fields) as connection, suppress(ConnectionResetError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        text, deadline = connection.recv(12), time.monotonic() + 60
        assert text == b"HTTP/1.1 200"
        assert tokens(rig.ask()) == usual
        while is_open(rig, connection):
            assert time.monotonic() < deadline and b"[DONE]" not in text
            text = connection.recv(sip_bytes) if sip_bytes else b""
            time.sleep(0.05)
        rig.until_admitted(0)
        assert rig.ask(n=QUEUE, max_tokens=1).status_code == 200
        rest = b"".join(iter(lambda: connection.recv(1 << 20), b""))
        assert b'"index":18' not in rest


def test_huge_texts_take_turns_and_hold_up_no_shorter_one(rig):
    usual, huge = tokens(rig.ask()), "a " * (1 << 17) + "b"
    fields = {"prompt": huge, "truncate_prompt_tokens": 9}
    with rig.pulled("encode"), ExitStack() as crowd:
        crowd.enter_context(rig.abandoned(path="/tokenize", **fields))
        rig.reach("encode")
        for _ in range(8):
            crowd.enter_context(rig.abandoned(**fields))
        patient = rig.start(**fields)
        assert tokens(rig.ask()) == usual
        shorter = tokens(rig.ask(**fields | {"prompt": huge[-20_000:]}))
        assert rig.server.log.read_text().count("A huge text") == 1
    assert tokens(patient.result()) == shorter


def test_requests_larger_than_the_cache_are_refused_or_complete(rig):
    assert "max_model_len" in refusal(rig.ask(prompt=[1] * 600, stream=True), 400)
    response = rig.ask(prompt=[1] * 200, n=16, max_tokens=100, temperature=1, seed=0)
    assert [len(choice["token_ids"]) for choice in response.json()["choices"]] == [100] * 16


def test_a_full_queue_is_503_and_counts_samples(rig):
    with rig.pulled("slow"), rig.abandoned(max_tokens=LONG, n=QUEUE - 2):
        until(lambda: rig.load()[0])
        for fields in ({"n": 3}, {"prompt": ["a", "b", "c"]}, {"n": 3, "stream": True}):
            response = rig.ask(**fields)
            assert "--max-num-queued-reqs is 20" in refusal(response, 503)
            assert response.headers["Retry-After"] == "1"
        assert rig.http.get("/health").status_code == 200
        with rig.pulled("stall"):  # or the newcomer could finish, and give its places back
            rig.reach("stall")
            fitting = rig.start(n=2)
            rig.until_admitted(2)
            refusal(rig.ask(), 503)
    assert fitting.result().status_code == 200
    rig.until_idle()
    for _ in range(2):  # A refusal gives its places back.
        refusal(rig.ask("missing", n=QUEUE), 404)
    assert rig.ask(n=QUEUE + 1, max_tokens=1).status_code == 200  # alone, or it could never run


def test_the_log_has_a_line_a_request_and_no_prompt(rig):
    first = rig.ask().json()["id"]
    rig.ask(prompt="a secret", stream=True)
    rig.ask(prompt="a secret", temperature=-1)
    rig.ask("x'\ninfo: forged\x1b[2J\u2028")
    rig.http.get("/health")
    rig.http.get("/%0Ainfo: forged?prompt=secret")
    rig.http.get("/version")
    until(lambda: "'/version'" in rig.server.log.read_text())
    log = rig.server.log.read_text()
    lines = log[log.index(first) :].splitlines()[1:]
    pattern = r"info: (?:POST|GET) '.*' (\d+) [\d.]+s( id=.*| error=.*)? time=\S+"
    assert [re.fullmatch(pattern, line)[1] for line in lines] == ["200", "400", "404", "404", "200"]
    assert "model='base' prompt_tokens=2 completion_tokens=8 finish_reason=length " in lines[0]
    assert "secret" not in log
    assert all(line.isascii() and line.isprintable() for line in lines)


def test_adapters_cannot_be_loaded_without_the_flag(rig):
    for route in ("load", "unload"):
        fields = {"lora_name": "x", "lora_path": "/missing"}
        assert refusal(rig.http.post(f"/v1/{route}_lora_adapter", json=fields), 404) == "Not Found"


def test_health_is_red_while_a_step_is_stalled_and_once_the_engine_is_dead(tiny_model):
    with rigged(tiny_model, STALL_SECONDS="1") as rig:
        usual = tokens(rig.ask())
        with rig.pulled("stall"):
            assert "stalled" in refusal(rig.ask(stream=True), 503)
            assert "stalled" in refusal(rig.http.get("/health"), 503)
            assert rig.ask().headers["Retry-After"] == "1"
        rig.until_idle()
        assert rig.http.get("/health").status_code == 200
        assert tokens(rig.ask()) == usual
        with rig.pulled("slow"):
            victim = rig.start(max_tokens=LONG)
            rig.until_load(1)
            chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
            with (
                rig.http.stream("POST", "/v1/messages", json=chat | {"stream": True}) as stream,
                rig.pulled("die"),
            ):
                assert "the device fell out" in refusal(victim.result(), 503)
                *_, name, data = filter(None, stream.iter_lines())
            assert (name, '"type":"overloaded_error"' in data) == ("event: error", True)
        for response in (rig.http.get("/health"), rig.ask()):
            assert "the engine has stopped" in refusal(response, 503)
        rig.until_idle()


def is_listening(rig):
    with socket.socket() as probe:
        return probe.connect_ex((rig.http.base_url.host, rig.http.base_url.port)) == 0


def test_sigterm_drains_for_a_bounded_time(tiny_model):
    with rigged(tiny_model, "--shutdown-timeout", 3) as rig, rig.pulled("slow"):
        stream, whole = (rig.start(max_tokens=LONG, stream=each) for each in (True, False))
        rig.until_load(2)
        with rig.pulled("stall"):  # or the short one could finish before the signal
            rig.reach("stall")
            short = rig.start(max_tokens=30, stream=True)
            rig.until_admitted(3)
            rig.server.process.terminate()
            until(lambda: not is_listening(rig))
        with pytest.raises(httpx.TransportError):
            rig.ask()
        assert len(tokens(short.result())) == 30
        assert "the server closed" in refusal(whole.result(), 503)
        *chunks, last = events(stream.result())
        assert len(chunks) > 30
        assert last["error"]["code"] == 503
        assert rig.server.process.wait(20) == 0
        assert "Traceback" not in rig.server.log.read_text()


def test_the_process_exits_though_a_step_is_stalled(tiny_model):
    with rigged(tiny_model, "--shutdown-timeout", 0) as rig, rig.pulled("stall"):
        stuck = rig.start()
        rig.reach("stall")
        rig.server.process.terminate()
        assert "the server closed" in refusal(stuck.result(), 503)
        assert rig.server.process.wait(20) == 1
        assert "has not returned" in rig.server.log.read_text()
