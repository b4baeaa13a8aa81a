"""Versions on a disk, beside all else that people do to that folder."""

import itertools
import os
import shutil
import time
from pathlib import Path

import pytest

from multigraft.core.adapter import UnknownAdapterError
from multigraft.errors import AdapterError
from multigraft.lora.history.history import unique_digest
from multigraft.lora.source import folder as folder_source


def place(local, root, seed, name="sql"):
    return Path(shutil.copytree(local.folder(seed), root / name, dirs_exist_ok=True))


def test_format_1_opens(local, root):
    for number, previous in ((1, "null"), (2, "1")):
        stem = f".versions/sql/00000{number}-{local.digest(number)}"
        place(local, root, number, stem)
        (root / f"{stem}.json").write_text(
            f'{{"format": 1, "pushed_at": "2026-12-31T05:00:00Z", "previous": {previous}}}\n'
        )
    (root / "sql").symlink_to(stem)
    assert (local.serves(), local.versions()) == (2, [[2], 1])
    local.roll_back()
    assert (root / "sql").readlink() == Path(f".versions/sql/000001-{local.digest(1)}")
    assert sorted(os.listdir(root / "sql")) == sorted(os.listdir(local.folder(1)))  # noqa: PTH208


def test_a_folder_that_was_not_pushed_is_never_deleted(local, root):
    (place(local, root, 7) / "optimizer.pt").write_text("precious")
    assert (local.pinned(7), local.versions()) == (7, [[7]])
    for seed in range(4):
        local.push(seed, keep=2)
    assert local.versions() == [[3], 2, 7]
    local.roll_back(7)
    assert (local.serves(), (root / "sql/optimizer.pt").read_text()) == (7, "precious")


@pytest.mark.parametrize("target", ["v1", "../outside"])
def test_a_push_over_a_link_leaves_its_target(local, root, target):
    place(local, root, 7, target)
    (root / "sql").symlink_to(target)
    local.push(0)
    local.roll_back()
    assert (local.serves(), (root / "sql").resolve()) == (7, (root / target).resolve())


def test_a_push_mends_a_damaged_adapter(local, root):
    (place(local, root, 7) / "adapter_config.json").write_text("{")
    local.push(0)
    assert (local.serves(), local.versions()) == (0, [[0], None])


def test_a_save_through_the_link_never_answers_under_the_old_digest(local, root):
    for seed in (0, 1):
        local.push(seed)
    time.sleep(0.02)  # Files' times come from a coarse clock.
    for file in sorted(local.folder(7).iterdir(), reverse=True):
        shutil.copyfile(file, root / "sql" / file.name)
    assert local.listing()["sql"].digest is None
    assert (local.serves(), local.pinned(7), local.pinned(0)) == (7, 7, 0)
    with pytest.raises(UnknownAdapterError):
        local.pinned(1)
    with pytest.raises(AdapterError, match="have changed"):
        local.roll_back(1)
    local.roll_back()
    assert (local.serves(), local.versions()) == (0, [7, [0]])


def test_older_versions_outlive_damage_to_the_current_one(local, root):
    for seed in (0, 1):
        local.push(seed)
    (root / "sql/adapter_model.safetensors").write_bytes(b"cut")
    assert local.pinned(0) == 0
    local.roll_back()
    assert local.serves() == 0


@pytest.mark.parametrize("keeps_links", [True, False])
def test_a_copy_of_the_adapter_dir_goes_on(local, root, tmp_path, keeps_links):
    for seed in range(3):
        local.push(seed)
    local.open(shutil.copytree(root, tmp_path / "copy", symlinks=keeps_links))
    shutil.rmtree(root)
    assert (local.serves(), local.pinned(0)) == (2, 0)
    local.roll_back()
    assert local.serves() == 1


def test_a_deleted_name_serves_no_version_until_a_rollback(local, root):
    local.push(0)
    (root / "sql").unlink()
    with pytest.raises(UnknownAdapterError, match="does not exist"):
        local.pinned(0)
    local.roll_back()
    assert local.serves() == 0


def test_a_pin_finds_a_version_that_is_pushed_again_while_it_looks(local, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        before = local.dir.storage.known(*arguments)
        local.push(0, keep=2)  # This deletes the first copy.
        return before

    for seed in (0, 1):
        local.push(seed)
    monkeypatch.setattr(local.dir.storage, "known", overtaken)
    assert local.pinned(0) == 0


def test_the_listing_opens_no_adapter(local, root, monkeypatch):
    local.push(0, "pushed")
    for name, seed in (("used", 1), ("unused", 2), ("saved again", 3)):
        place(local, root, seed, name)
    assert (local.serves("used"), local.serves("saved again")) == (1, 3)
    place(local, root, 4, "saved again")
    monkeypatch.setattr(folder_source, "open_weights", None)
    assert local.listing() == {
        "pushed": (None, local.digest(0), False, None),
        "used": (None, local.digest(1), True, None),
        "unused": (None, None, False, None),
        "saved again": (None, None, False, None),
    }


@pytest.mark.parametrize(
    "name", ["", "../up", "/top", ".versions/a", "a@1f", "a.gguf", "a\nb", "a/b/c/d/e", "x" * 256]
)
def test_a_name_that_could_not_be_served_is_refused(local, name):
    with pytest.raises(AdapterError, match="cannot name a pushed adapter"):
        local.push(0, name)
    for call in (local.versions, local.roll_back):
        with pytest.raises(UnknownAdapterError):
            call(name=name)


def test_a_prefix_of_two_digests_names_neither():
    assert unique_digest("sql", "AB1", {"ab12", "ab34"}) == "ab12"
    with pytest.raises(UnknownAdapterError, match="2 versions"):
        unique_digest("sql", "ab", {"ab12", "ab34"})


def test_a_loaded_name_can_be_pinned_but_not_pushed(local):
    local.llm.load_adapter("loaded", local.folder(1))
    try:
        assert local._ask(f"loaded@{local.digest(1)[:6]}")[0] == local.digest(1)
        with pytest.raises(UnknownAdapterError):
            local.pinned(0, "loaded")
        with pytest.raises(AdapterError, match="unload it"):
            local.push(0, "loaded")
    finally:
        local.llm.unload_adapter("loaded")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("before", ["nothing", "pushes", "a folder", "a link"])
def test_a_push_that_is_killed_at_any_write(local, tmp_path, monkeypatch, before):
    """From the nth write on, no write happens, so that no handler can tidy up."""

    def dying(write):
        def call(*arguments, **keywords):
            if next(writes) >= limit:
                raise Killed
            return write(*arguments, **keywords)

        return call

    outcomes = []
    for limit in itertools.count():
        (root := tmp_path / str(limit)).mkdir()
        local.open(root)
        if before == "pushes":
            for seed in (6, 0):
                local.push(seed)
        elif before != "nothing":
            place(local, root, 0, "sql" if before == "a folder" else "v1")
            if before == "a link":
                (root / "sql").symlink_to("v1")
        writes = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "symlink", "unlink", "fsync"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                local.push(1, keep=2)
                break
            except Killed:
                pass
        local.open(root)
        is_there = local.dir.has("sql")
        outcomes.append(serving := local.serves() if is_there else None)
        if serving != 1:
            assert serving == (None if before == "nothing" else 0)
            with pytest.raises(UnknownAdapterError):
                local.pinned(1)
        local.push(2)
        assert local.serves() == 2
        assert (1 in local.versions()) == (serving == 1)
        if is_there:
            local.roll_back()
            assert local.serves() == serving
    assert outcomes[0] != 1 == outcomes[-1]


def test_a_push_does_not_replace_a_file(local, root):
    (root / "notes").write_text("mine")
    with pytest.raises(AdapterError, match="is a file"):
        local.push(0, "notes")
    assert (root / "notes").read_text() == "mine"


def test_checkpoints_saved_through_the_link_are_never_deleted(local, root):
    local.push(0)
    shutil.copytree(local.folder(7), root / "sql/checkpoint-5")
    saved = (root / "sql/checkpoint-5").resolve()
    for seed in (1, 2, 3):
        local.push(seed, keep=2)
    assert (saved / "adapter_model.safetensors").exists()
    assert local.versions() == [[3], 2, 0]


def test_a_push_does_not_move_a_folder_of_gguf_files(local, root):
    (root / "team").mkdir()
    for name in ("a.gguf", "b.gguf"):
        (root / "team" / name).write_bytes(b"GGUF")
    with pytest.raises(AdapterError, match="holds other adapters"):
        local.push(0, "team")
