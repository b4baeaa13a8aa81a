"""One server with an adapter of each kind, and tenants."""

import pytest

from tests.pooling import making
from tests.server.rig import rigged

TENANTS = """
tenants:
  staff: {keys: [staff-key], adapters: ["*"], admin: true}
  acme: {keys: [acme-key], adapters: [router], max_concurrent_requests: 1}
"""


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    return tmp_path_factory.mktemp("kinds")


@pytest.fixture(scope="session")
def made(tiny_model, kinds, make_adapter):
    make_adapter(tiny_model, path=kinds / "writer")
    return {
        "router": making.classifier(tiny_model, kinds / "router", ["billing", "bug", "other"]),
        "ranker": making.classifier(tiny_model, kinds / "ranker", 1),
        "tagger": making.token_classifier(tiny_model, kinds / "tagger", 4),
        "search": making.embedder(tiny_model, kinds / "search"),
    }


@pytest.fixture(scope="session")
def pooling(tiny_model, kinds, made, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    flags = "--device", "cpu", "--dtype", "float32", "--adapter-dir", kinds, "--tenants", tenants
    client = {"headers": {"Authorization": "Bearer staff-key"}}
    with rigged(tiny_model, *flags, "--request-memory-bytes", 16 << 20, client=client) as rig:
        rig.first_cards = rig.cards()  # before any request has had an adapter checked
        yield rig
        assert "Traceback" not in rig.server.log.read_text()
