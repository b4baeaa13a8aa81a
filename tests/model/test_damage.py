"""A file that was badly copied is called what it is."""

import json
import os

import pytest
import torch
from safetensors.torch import save

from multigraft.errors import ModelError
from multigraft.model.files.damage import describe_absence, describe_damage
from multigraft.model.files.stored import list_safetensors

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)
WEIGHTS = save({"a": torch.full((8,), 10, dtype=torch.uint8)})
SUBSTITUTES = [
    (b"", "is empty"),
    (POINTER, "git lfs pull"),
    (POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
    (b"../../blobs/" + b"a" * 40, "link that was copied as text"),
    (b"..\\..\\blobs\\" + b"a" * 64, "link that was copied as text"),
    (b"/cache/models--a--b/blobs/" + b"a" * 40 + b"\n", "link that was copied as text"),
    (b"XSym\n0052\n", "link that was copied as text"),
    (b"\n<!DOCTYPE html>\n<html>", "HTML page"),
    (b"Found. Redirecting to https://example.com/a", "curl -L"),
    (b"Entry not found", "error message from the hub"),
    (b"\0\5\x16\7\0\2\0\0Mac OS X", "macOS"),
    (bytes(4096), "zeros"),
    (b"GGUF\3\0\0\0", "GGUF"),
]


def damage_of(path):
    if path.suffix != ".safetensors":
        return describe_damage(path)
    try:
        list(list_safetensors(path))
    except ModelError as error:
        return str(error).removeprefix(str(path))
    return None


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "chat_template.jinja"])
def test_what_stands_in_for_a_file(tmp_path, name):
    for content, cause in SUBSTITUTES:
        (tmp_path / name).write_bytes(content)
        assert cause in damage_of(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.safetensors", WEIGHTS[:-1], f"cut short, with {len(WEIGHTS) - 1} of"),
        ("a.safetensors", WEIGHTS[:20], "cut short"),
        ("a.safetensors", WEIGHTS[:3], "cut short"),
        ("a.safetensors", WEIGHTS.replace(b"\n", b"\r\n"), "line endings"),
        ("a.safetensors", b"PK\3\4" + bytes(range(99)), "zip archive"),
        ("a.bin", b"PK\3\4" + bytes(range(99)), "cut short"),
        ("a.json", b'{"a": [1, ', "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_bytes(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in damage_of(tmp_path / name)


def test_sound_and_absent_files_have_no_damage(tmp_path):
    files = {
        "a.safetensors": WEIGHTS,
        "a.json": b'{"a": {}}\r\n',
        "b.json": json.dumps({"a": 1}).encode("utf-16-le"),
        "a.jinja": b"<html>{{ messages[0].content }}",
        "b.jinja": b"../{{messages}}",
        "merges.txt": b"#version: 0.2\n. .\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert [damage_of(tmp_path / name) for name in [*files, "absent"]] == [None] * 7


def test_links_and_pipes(tmp_path):
    (tmp_path / "link").symlink_to("../../blobs/gone")
    os.mkfifo(tmp_path / "pipe")
    assert "broken symbolic link" in describe_damage(tmp_path / "link")
    assert "not a regular file" in describe_damage(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        ("model/config.json", "such as FOLDER/model"),
        ("snapshots/abc/config.json", "such as FOLDER/snapshots/abc"),
        ("Config.JSON", "rename 'Config.JSON'"),
        ("config (1).json", "rename"),
        ("config.json.txt", "rename"),
        ("config.json?download=true", "rename"),
    ],
)
def test_file_in_another_place(tmp_path, found, advice):
    (tmp_path / "generation_config.json").touch()
    assert describe_absence(tmp_path, "config.json") is None
    (tmp_path / found).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / found).touch()
    assert advice.replace("FOLDER", str(tmp_path)) in describe_absence(tmp_path, "config.json")
