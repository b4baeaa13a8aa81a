"""A client that costs little, since it shares its cores with the server."""

import http.client
import json
import socket
from contextlib import closing
from typing import NamedTuple

PATIENCE_SECONDS = 300


class Response(NamedTuple):
    status: int
    text: str
    retry_after: str | None

    def chunks(self):
        if not self.text.startswith("data: "):
            return [json.loads(self.text)]
        *events, last = self.text.strip().split("\n\n")
        assert last == "data: [DONE]", "a stream was cut short"
        return [json.loads(event.removeprefix("data: ")) for event in events]


def message(body, key="none"):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    head += f"\r\nAuthorization: Bearer {key}"
    return f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + content


def connect(server):
    address = server.http.base_url
    return socket.create_connection((address.host, address.port), PATIENCE_SECONDS)


def post(server, body, key):
    with connect(server) as connection, closing(http.client.HTTPResponse(connection)) as response:
        connection.sendall(message(body, key))
        response.begin()
        return Response(
            response.status, response.read().decode(), response.getheader("Retry-After")
        )
