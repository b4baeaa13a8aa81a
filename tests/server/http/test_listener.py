"""A server at a Unix socket, and the mistakes in flags that stop one before its model loads."""

import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

import multigraft
from multigraft.cli.main import main
from multigraft.errors import InvalidRequestError
from multigraft.server.http.flags import read_http
from multigraft.server.http.transport.listener import listen, listen_at
from tests.server.http.certificates import Authority
from tests.server.rig import refusal, rigged, tokens


@pytest.fixture
def path():
    with TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name
        yield Path(folder, "llm.sock")


def test_a_server_replaces_a_stale_socket_and_removes_its_own(
    path, tiny_model, make_adapter, tmp_path
):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    flags = [
        *("--uds", path, "--adapter-dir", tmp_path, "--allow-adapter-updates"),
        *("--disable-fastapi-docs", "--h11-max-header-count", 20),
        *("--h11-max-incomplete-event-size", 2000),
    ]
    client = {"base_url": "http://any-name", "transport": httpx.HTTPTransport(uds=str(path))}
    with rigged(tiny_model, *flags, client=client) as rig:
        with pytest.raises(InvalidRequestError, match="another server"), listen_at(str(path)):
            pass
        assert tokens(rig.ask(multigraft.push(make_adapter(tiny_model), "a", f"unix:{path}").model))
        refusal(rig.http.get("/openapi.json"), 404)
        many = {f"x-{index}": "a" for index in range(20)}
        assert "over 20 headers" in refusal(rig.http.get("/health", headers=many), 400)
        with socket.socket(socket.AF_UNIX) as endless:
            endless.connect(str(path))
            endless.sendall(b"GET /" + b"a" * 2000)
            assert b"limit of 2,000 bytes" in endless.makefile("rb").read()
        rig.server.process.terminate()
        assert rig.server.process.wait() == 0
    assert not path.exists()


def test_no_other_file_is_replaced(path):
    path.write_text("mine")
    with pytest.raises(InvalidRequestError, match="another kind of file"), listen_at(str(path)):
        pass
    assert path.read_text() == "mine"


def test_a_server_leaves_its_successors_socket(path):
    with socket.socket(socket.AF_UNIX) as successor:
        with listen_at(str(path)):
            path.unlink()
            successor.bind(str(path))
            successor.listen()
        assert path.is_socket()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile a.key", "without --ssl-certfile"),
        ("--ssl-certfile none", "--ssl-certfile 'none' .*no such file"),
        (
            "--ssl-certfile a.key --ssl-keyfile a.crt",
            "--ssl-certfile 'a.key' .*certificates in PEM",
        ),
        ("--ssl-certfile a.crt", "without --ssl-keyfile"),
        ("--ssl-certfile a.crt --ssl-keyfile b.key", "--ssl-keyfile 'b.key' .*mismatch"),
        ("--ssl-certfile locked.pem", "it is encrypted"),
        ("--ssl-certfile a.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile a.pem --ssl-ca-certs a.key", "--ssl-ca-certs 'a.key'"),
        ("--ssl-certfile a.pem --ssl-ciphers none", "--ssl-ciphers 'none'"),
        ("--uds none/a.sock", "No such file.*--uds"),
        (f"--uds {'a' * 300}", "too long.*--uds"),
        ("--root-path http://a/b", "a path such as /llm"),
        ("--allowed-origins a.example", "an origin such as"),
        ("--allowed-origins ['*']", "a list in JSON"),
        ('--allowed-origins ["*"] --allow-adapter-updates', "any web page could replace"),
    ],
)
def test_a_mistake_shows_before_the_model_loads(flags, message, tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    for name, passphrase in (("a", None), ("b", None), ("locked", b"secret")):
        authority.issue(name, passphrase)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["multigraft", "serve", "./none", "--port=0", *flags.split()])
    with pytest.raises(SystemExit, match=message):
        main()


def test_origins_and_prefixes_are_spelled_as_browsers_send_them():
    http = read_http(
        root_path="llm/v2/",
        allowed_origins=['["HTTPS://App.example:443/", "http://[::1]:3000"]'],
        allowed_headers=["[]"],
    )
    assert http.allowed_origins == ["https://app.example", "http://[::1]:3000"]
    assert (http.root_path, http.allowed_headers) == ("/llm/v2", [])
    assert read_http(root_path="/").root_path == ""


def test_every_ipv6_address_includes_ipv4():
    with listen("::", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()
