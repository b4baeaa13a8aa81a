"""Uploads written by hand, whole or begun."""

import socket
from contextlib import contextmanager

from tests.server.adapters.helpers import CONFIG, WEIGHTS
from tests.server.rig import tokens

PUSH = "/v1/push_lora_adapter"
MAX_BYTES, ARRIVAL_SECONDS = 40 << 20, 1
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


def served(rig, model):
    answer = tokens(response := rig.ask(model))
    return response.json()["system_fingerprint"], answer


def uploads(root):
    return [*root.glob(".versions/.uploads/*")]


def files_of(folder):
    return [(name, (folder / name).read_bytes()) for name in (CONFIG, WEIGHTS)]


def form(files):
    head = '--edge\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    return (
        b"".join(head.format(name).encode() + data + b"\r\n" for name, data in files) + b"--edge--"
    )


@contextmanager
def begun(rig, name, size, start=b""):
    head = f"PUT {PUSH}?lora_name={name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    head += f"Content-Type: {FORM['Content-Type']}\r\n\r\n"
    with socket.create_connection((rig.http.base_url.host, rig.http.base_url.port), 20) as sent:
        sent.sendall(head.encode() + start)
        yield sent
