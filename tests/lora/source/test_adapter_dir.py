"""Which folders under `--adapter-dir` are models."""

import pytest

from multigraft.lora.source import adapter_dir
from multigraft.lora.source.adapter_dir import LocalDir, adapter_names


def write(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()


def test_folders_with_an_adapters_file_are_named_by_their_path(tmp_path):
    names = ["a/b/c/d", "run", "run/checkpoint-5", "unfinished/checkpoint-1"]
    write(tmp_path, *(f"{name}/adapter_config.json" for name in names))
    write(tmp_path, "mlx/adapters.safetensors", "weights-only/adapter_model.bin")
    write(tmp_path, "adapter_config.json", "run/runs/events.out", "base/config.json")
    assert adapter_names(tmp_path) == sorted([*names, "mlx", "weights-only"])
    assert [LocalDir(tmp_path).find(name) for name in names] == [tmp_path / n for n in names]


@pytest.mark.parametrize(
    "name",
    ["a/b/c/d/e", ".hidden", "run/.next", "__MACOSX/a", "a/__pycache__", "$RECYCLE.BIN/S-1/$R1"],
)
def test_hidden_system_and_deep_folders_are_not_models(tmp_path, name):
    write(tmp_path, f"{name}/adapter_config.json")
    assert adapter_names(tmp_path) == []
    assert LocalDir(tmp_path).find(name) is None


def test_a_name_cannot_climb_out(tmp_path):
    write(tmp_path, "outside/adapter_config.json", "root/run/one/adapter_config.json")
    names = ["../outside", "run/../../outside", "run/../run/one", "run//one", "run/./one", "run/"]
    for name in [*names, "", "/", str(tmp_path / "outside"), "run\\one", "run/\0", "run/\ud800"]:
        assert LocalDir(tmp_path / "root").find(name) is None


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "outside/one/adapter_config.json", "root/run/adapter_config.json")
    root = tmp_path / "root"
    links = {"linked": "../outside", "latest": "run", "run/up": "..", "run/here": "."}
    for name, target in (links | {"itself": "itself", "dangling": "absent"}).items():
        (root / name).symlink_to(target)
    assert adapter_names(root) == ["latest", "linked/one", "run"]


def test_a_search_that_is_cut_says_so_and_lists_every_subfolder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(adapter_dir, "MAX_NESTED_ENTRIES", 5)
    write(tmp_path, *(f"a/{n}/adapter_config.json" for n in range(9)))
    write(tmp_path, *(f"z{n}/adapter_config.json" for n in range(9)))
    assert adapter_names(tmp_path) == ["a/0", "a/1", "a/2", *(f"z{n}" for n in range(9))]
    assert "not listed" in caplog.text
    assert LocalDir(tmp_path).find("a/8")
