"""Hub ids, against a cache on disk and a mock hub on the loopback interface."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from multigraft.errors import ModelError
from multigraft.model.hub import Hub, is_hub_id
from multigraft.model.load import open_model

REFUSALS = {
    "absent": (404, "RepoNotFound", "was not found"),
    "gated": (403, "GatedRepo", "is gated"),
    "stale": (404, "RevisionNotFound", "no revision 'v2'"),
}


def test_cached_model_opens_offline(folder, tmp_path):
    repository, commit = tmp_path / "cache" / "models--owner--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = open_model("owner/tiny", Hub(str(tmp_path / "cache")), None, None)
    assert model.program == open_model(str(folder), Hub(), None, None).program


def test_model_that_is_not_cached_is_named_offline(tmp_path):
    with pytest.raises(
        ModelError, match=r"'owner/absent' is not a folder and could not be fetched"
    ):
        open_model("owner/absent", Hub(str(tmp_path)), None, None)


def test_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert is_hub_id("owner/tiny") and is_hub_id("gpt2")
    assert not any(map(is_hub_id, ["models/tiny", "./tiny", "/tiny", "~/tiny", "a/b/c", ""]))


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        found = (refusal for name, refusal in REFUSALS.items() if name in self.path)
        status, code, _ = next(found, REFUSALS["absent"])
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_refusals_of_the_hub_say_what_to_do(tmp_path):
    # The hub's client reads its address on import, so it gets a process of its own.
    script = """
import sys
from multigraft.errors import ModelError
from multigraft.model.hub import Hub
from multigraft.model.load import open_model
for name in sys.argv[1:]:
    try:
        open_model(f"owner/{name}", Hub(token=False), "v2", None)
    except ModelError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, *REFUSALS]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    for line, (name, refusal) in zip(result.stdout.splitlines(), REFUSALS.items(), strict=True):
        assert f"'owner/{name}'" in line and refusal[2] in line
