"""An S3 server on loopback, behind a gate that records requests and can stall or fail them."""

import os
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret"}


class Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass


class Gate:
    """The product goes through this. `before` is called with each request's method and target."""

    def __init__(self, app):
        self._app, self.requests, self.before = app, [], None
        self._stalls = self._fails = None
        self._open = threading.Event()

    def __call__(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {unquote(environ['RAW_URI'])}"
        self.requests.append(request)
        if self.before:
            self.before(request)
        if self._stalls is not None and self._stalls in request:
            self._open.wait(120)
        if self._fails is not None and self._fails[0] in request:
            start_response(self._fails[1], [("Content-Length", "0")])
            return [b""]
        return self._app(environ, start_response)

    def stall(self, text=""):
        """Hold the requests that contain `text`, until `mend`."""
        self._open, self._stalls = threading.Event(), text

    def fail(self, text="", status="503 Service Unavailable"):
        self._fails = text, status

    def mend(self):
        self._stalls = self._fails = self.before = None
        self._open.set()

    def fetched(self):
        """The names of the files that were downloaded."""
        gets = (each for each in self.requests if each.startswith("GET") and "?" not in each)
        return sorted(each.rpartition("/")[2] for each in gets)


class Bucket:
    """The test's own way to the store, which passes no gate."""

    def __init__(self, client, gate):
        self.client, self.gate, self.name = client, gate, f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, prefix):
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def keys(self, prefix=""):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for each in listing.get("Contents", [])]

    def delete(self, prefix):
        for key in self.keys(prefix):
            self.client.delete_object(Bucket=self.name, Key=key)


@contextmanager
def serving(app):
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


@contextmanager
def s3_server():
    """Yield a client and the gate, with an environment that leads this process's clients there."""
    app = create_backend_app("s3")
    gate = Gate(app)
    with serving(app) as direct, serving(gate) as gated, pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = KEYS | {
            "AWS_ENDPOINT_URL": gated,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        try:
            yield boto3.Session().client("s3", endpoint_url=direct), gate
        finally:
            gate.mend()
