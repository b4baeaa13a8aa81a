"""Adapters by hub id, against a mock hub on the loopback interface."""

import pytest
from huggingface_hub import constants

from multigraft.errors import AdapterError
from multigraft.lora.source.hub import HubLocation, find_folder, on_hub, pin
from multigraft.model.files.hub import Hub
from tests.model.mock_hub import mock_hub

NAME = "owner/name"


@pytest.fixture
def remote(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.mark.parametrize(
    ("source", "location"),
    [
        ("o/n", HubLocation("o/n")),
        ("o/n@v1.2", HubLocation("o/n", "v1.2")),
        ("o/n/run/checkpoint-5", HubLocation("o/n", None, "run/checkpoint-5/")),
        ("o/n@refs/pr/3/sql", HubLocation("o/n", "refs/pr/3", "sql/")),
        ("o/n@me%2Fwork/sql", HubLocation("o/n", "me/work", "sql/")),
        *((path, None) for path in ("o/n/../x", "o/n/*", "o/n@", "/o/n", "./o/n", "here/n/x")),
    ],
)
def test_hub_ids(source, location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert on_hub(source) == location


def test_a_revision_and_a_subfolder(llama, save, check, remote, tmp_path):
    new = save(llama.graft(seed=1), tmp_path / "main/sql")
    for name in ("adapter_model.bin", "optimizer.pt", "chat_template.jinja"):
        (new.path / name).write_text("text")
    old = save(llama.graft(seed=2), tmp_path / "v1/sql", safe_serialization=False)
    remote.push(NAME, tmp_path / "main")
    remote.push(NAME, tmp_path / "v1", "v1")
    new.assert_equals(check(f"{NAME}/sql").read())
    needed = new.config.name, new.weights.name, "chat_template.jinja"
    assert remote.downloads == {f"sql/{name}" for name in needed}
    old.assert_equals(check(f"{NAME}@v1/sql").read())
    for _ in range(2):
        with pytest.raises(AdapterError, match=r"on the hub has no adapter_config\.json"):
            check(NAME)


@pytest.mark.parametrize("fault", ["stall", 429, 500])
def test_only_a_reload_refuses_the_cached_copy(llama, saved, save, remote, fault):
    remote.push(NAME, saved.path)
    first = find_folder(NAME, hub := Hub())
    remote.push(NAME, (newer := save(llama.graft(seed=1))).path)
    remote.fail(fault)
    assert find_folder(NAME, hub) == first
    assert find_folder(pin(NAME, first), hub, fresh=True) == first  # A commit is never stale.
    with pytest.raises(AdapterError, match=f"'{NAME}'.*could not be fetched"):
        find_folder(NAME, hub, fresh=True)
    remote.fail(None)
    weights = find_folder(NAME, hub, fresh=True) / newer.weights.name
    assert weights.read_bytes() == newer.weights.read_bytes()


def test_a_reload_whose_download_fails_is_an_error(llama, saved, save, remote):
    remote.push(NAME, saved.path)
    find_folder(NAME, Hub())
    remote.push(NAME, save(llama.graft(seed=1)).path)
    remote.fail(503, only="/resolve/")
    with pytest.raises(AdapterError, match="HTTP 503"):
        find_folder(NAME, Hub(), fresh=True)


def test_offline_mode_takes_the_cached_copy_even_for_a_reload(saved, remote, monkeypatch):
    remote.push(NAME, saved.path)
    folder = find_folder(NAME, Hub())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_folder(NAME, Hub(), fresh=True) == folder


@pytest.mark.parametrize("fresh", [False, True])
def test_one_429_does_not_fail_a_first_load(saved, remote, fresh):
    remote.push(NAME, saved.path)
    remote.fail(429, times=1)
    assert (find_folder(NAME, Hub(), fresh) / saved.weights.name).exists()


def test_a_pinned_source_keeps_its_commit(llama, save, remote, tmp_path):
    save(llama.graft(), tmp_path / "first/run/sql")
    commit = remote.push(NAME, tmp_path / "first")
    folder = find_folder(source := f"{NAME}/run/sql", Hub())
    save(llama.graft(seed=1), tmp_path / "second/run/sql")
    remote.push(NAME, tmp_path / "second")
    assert pin(source, folder) == f"{NAME}@{commit}/run/sql"
    assert find_folder(pin(source, folder), Hub()) == folder != find_folder(source, Hub())
    assert pin(str(folder), folder) == str(folder)
