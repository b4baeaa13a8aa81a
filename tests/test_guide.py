"""The commands of docs/guide.md run in order, and do what the page says."""

import json
import re
from contextlib import ExitStack

from tests.server.running import serving
from tests.test_examples import ROOT, blocks, run


def test_the_guide(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    [tenants] = blocks("docs/guide.md", "yaml")
    printed, address = {}, "localhost:8000"
    with ExitStack() as servers:
        for line in "".join(blocks("docs/guide.md", "sh")).replace("\\\n", "").splitlines():
            first, second, *rest = line.split()
            if first == "cd":
                monkeypatch.chdir(second)
                (tmp_path / second / "tenants.yaml").write_text(tenants)
            elif second == "serve":
                servers.close()
                address = servers.enter_context(serving(*rest)).url.removeprefix("http://")
            elif first != "pip":
                command = f"export no_proxy='*'; {line.replace('localhost:8000', address)}"
                printed[second] = run("sh", "-c", command, cwd=".")

    assert re.search(r"^1 +sql ", printed["eval"], re.M)
    assert "SELECT" in (tmp_path / "build/guide/report.html").read_text()
    assert "SELECT COUNT" in printed["localhost:8000/v1/chat/completions"]
    assert printed["rollback"].strip().removeprefix("support@")[:8] in printed["versions"]
    _, *adapters = json.loads(printed["localhost:8000/v1/models"])["data"]
    assert [adapter["id"] for adapter in adapters] == ["acme/chat"]
