"""Wherever an adapter may be named, a LoRA in GGUF form may be."""

import os
import threading
import time

import pytest
from huggingface_hub import constants

from multigraft.api.lora_request import ServedName
from multigraft.core.adapter import StaleAdapterError
from multigraft.errors import AdapterError
from multigraft.lora.source.adapter_dir import LocalDir, adapter_names
from multigraft.lora.source.hub import find_base, find_folder, pin
from multigraft.model.files.hub import Hub
from multigraft.utils.deferred import run
from tests.lora.conftest import Saved
from tests.lora.fake_clock import wait_for_whole_saves
from tests.lora.gguf_lora import save_gguf
from tests.model.gguf.writing import write
from tests.model.mock_hub import mock_hub


@pytest.fixture
def convert(llama, tmp_path):
    def convert(name, seed=0, keys=()):
        live = llama.graft(seed)
        path = save_gguf(live, llama.folder, tmp_path / name, edit=lambda k, _: k.update(keys))
        return Saved(live, path)

    return convert


def write_model(path):
    return write(path, metadata={"general.type": "model"})


def test_a_file_a_link_without_the_suffix_and_a_folder(convert, check, tmp_path):
    saved = convert("sql/SQL-F32.GGUF")
    write_model(tmp_path / "sql/base.gguf")
    (tmp_path / "sql/._SQL-F32.GGUF").write_bytes(b"\0\5\x16\7")
    os.link(saved.path, tmp_path / "sha256-1")
    (tmp_path / "link.gguf").symlink_to("sha256-1")
    for source in saved.path, tmp_path / "sha256-1", tmp_path / "link.gguf", tmp_path / "sql":
        saved.assert_equals(check(source).read())
    (tmp_path / "sql/chat_template.jinja").write_text("text")
    assert check(tmp_path / "sql").text and not check(saved.path).text


def test_peft_s_weights_win_and_its_config_alone_does_not(llama, convert, save, check, tmp_path):
    converted, saved = convert("sql/a.gguf", 1), save(llama.graft(), tmp_path / "sql")
    saved.assert_equals(check(saved.path).read())
    converted.assert_equals(check(converted.path).read())
    saved.weights.unlink()
    converted.assert_equals(check(saved.path).read())


def test_a_folder_without_one_clear_lora(convert, check, tmp_path):
    convert("two/a.gguf"), convert("two/b.gguf"), write_model(tmp_path / "base/m.gguf")
    with pytest.raises(AdapterError, match=r"several adapters, \['a.gguf', 'b.gguf'\]"):
        check(tmp_path / "two")
    with pytest.raises(AdapterError, match=r"m\.gguf: it is a GGUF model"):
        check(tmp_path / "base")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[:-100], "is cut short"),
        (lambda data: data[:100], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(convert, check, monkeypatch, damage, said):
    monkeypatch.setattr("multigraft.lora.source.version._SETTLE_NS", 0)
    path = convert("sql/a.gguf").path
    path.write_bytes(damage(path.read_bytes()))
    for source in path, path.parent:
        with pytest.raises(AdapterError, match=rf"a\.gguf: it {said}"):
            check(source)


def test_a_save_in_progress_is_waited_for_and_replaces_the_version(
    convert, registry, check, monkeypatch
):
    wait_for_whole_saves(monkeypatch)
    old, new = convert("a.gguf"), convert("new.gguf", 1)
    registry.load("sql", old.path)
    before, data = check("sql"), new.path.read_bytes()
    registry.table.memory.adapter_refs = [before]
    registry.table.sweep()
    assert check("sql") == before and registry.retired == []
    with old.path.open("wb", buffering=0) as file:
        file.write(data[: len(data) // 2])
        rest = threading.Thread(
            target=lambda: (time.sleep(0.2), file.write(data[len(data) // 2 :]))
        )
        rest.start()
        new.assert_equals(check("sql").read())
        rest.join()
    assert registry.retired == [before]
    with pytest.raises(StaleAdapterError):
        before.read()
    old.path.unlink()
    with pytest.raises(AdapterError, match="is gone"):
        check("sql")


def test_names_under_an_adapter_dir(llama, convert, save, registry, check, tmp_path):
    names = ["loose.gguf", "one/a.gguf", "peft/a.gguf", "two/a.gguf", "two/b.gguf"]
    saved = {name: convert(f"root/{name}", seed) for seed, name in enumerate(names)}
    saved |= {"one": saved["one/a.gguf"], "peft": save(llama.graft(9), tmp_path / "root/peft")}
    write_model(tmp_path / "root/base.gguf"), write_model(tmp_path / "root/bases/m.gguf")
    convert("root/.hidden.gguf")
    registry.table.adapter_dir = LocalDir(tmp_path / "root")
    assert adapter_names(tmp_path / "root") == ["loose.gguf", "one", "peft", *names[3:]]
    for name, each in saved.items():
        each.assert_equals(check(ServedName(name)).read())
    assert run(registry.is_subfolder("loose.gguf")) and not run(registry.is_subfolder("base.gguf"))


def test_the_recorded_base(convert, check):
    url = "https://huggingface.co/owner/base"
    path = convert("a.gguf", keys={"general.base_model.0.repo_url": url}).path
    assert find_base(str(path), Hub()).name == "owner/base"
    assert find_base(str(convert("b.gguf").path), Hub()) is None


def test_on_the_hub(llama, convert, save, check, tmp_path, monkeypatch):
    names = "a.gguf", "two/a.gguf", "two/b.gguf", "peft/a.gguf"
    alone, _, second, _ = (convert(f"main/{name}", seed) for seed, name in enumerate(names))
    peft = save(llama.graft(9), tmp_path / "main/peft")
    with mock_hub(tmp_path / "cache") as remote:
        commit = remote.push("o/n", tmp_path / "main")
        with pytest.raises(AdapterError, match=r"several GGUF files, \['a.gguf', 'b.gguf'\]"):
            check("o/n/two")
        with pytest.raises(AdapterError, match=r"has no two/c\.gguf"):
            check("o/n/two/c.gguf")
        for source, saved in ("o/n", alone), ("o/n/two/b.gguf", second), ("o/n/peft", peft):
            saved.assert_equals(check(source).read())
            path = find_folder(source, Hub())
            assert pin(source, path) == source.replace("o/n", f"o/n@{commit}")
            assert find_folder(pin(source, path), Hub()) == path
        assert {name for name in remote.downloads if ".gguf" in name} == {"a.gguf", "two/b.gguf"}
        assert find_base("o/n", Hub()) is None
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        for source, saved in ("o/n", alone), ("o/n/two/b.gguf", second):
            saved.assert_equals(llama.registry().resolve(source)[0][0].read())
