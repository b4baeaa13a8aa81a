"""Adapters that are saved, swapped, deleted and unloaded while the server runs."""

import json
import shutil

from tests.server.adapters.helpers import (
    ADAPTER_BYTES,
    CONFIG,
    ROOM,
    WEIGHTS,
    load,
    poison,
    save,
    streaming,
    unload,
)
from tests.server.rig import refusal, tokens, until


def test_a_folder_is_added_and_deleted(rig, folder, version, wanted):
    refusal(rig.ask("new"), 404)
    save(version(3), folder / "new")
    assert "new" in rig.cards()
    with streaming(rig, wanted, new=3):
        shutil.rmtree(folder / "new")
        assert "'new'" in refusal(rig.ask("new"), 404)
        assert "new" not in rig.cards()
    until(lambda: rig.adapter_bytes() == 0)


def test_a_folder_deleted_after_eviction_is_404(rig, folder, version):
    save(version(3), folder / "gone")
    for name in ("gone", *(f"a{seed}" for seed in range(ROOM))):
        assert rig.ask(name).status_code == 200
    shutil.rmtree(folder / "gone")
    refusal(rig.ask("gone"), 404)


def test_a_request_after_each_save_gets_that_save(rig, folder, version, wanted):
    path = save(version(1), folder / "live")
    with streaming(rig, wanted, live=1):
        for seed in (2, 3, 4):
            save(version(seed), path)
            assert tokens(rig.ask("live", 2)) == wanted(seed, 2) != wanted(seed - 1, 2)
        save(version(2), path)
        with rig.pulled("read-live"):  # Those that come while it is read must get it too.
            burst = [rig.start("live") for _ in range(3)]
            rig.reach("read-live")
            rig.until_load(1, len(burst))
        assert [tokens(each.result()) for each in burst] == [wanted(2)] * 3
    until(lambda: rig.adapter_bytes() == ADAPTER_BYTES)


def test_a_request_waits_for_the_rest_of_a_save(rig, folder, version, wanted):
    path = save(version(1), folder / "live")
    assert tokens(rig.ask("live")) == wanted(1)
    shutil.copyfile(version(2) / WEIGHTS, path / WEIGHTS)
    config = json.loads((path / CONFIG).read_text())
    with rig.pulled("settle"):
        request = rig.start("live")
        rig.reach("settle")
        (path / CONFIG).write_text(json.dumps(config | {"lora_alpha": 16}))
    assert tokens(request.result()) == wanted(2, strength=2.0) != wanted(2)


def test_a_first_request_waits_for_a_file_that_a_save_has_emptied(rig, folder, version, wanted):
    path = save(version(1), folder / "live")
    (path / CONFIG).write_text("")
    with rig.pulled("settle"):
        request = rig.start("live")
        rig.reach("settle")
        shutil.copyfile(version(1) / CONFIG, path / CONFIG)
    assert tokens(request.result()) == wanted(1)


def test_a_bad_rewrite_is_an_error_and_never_the_old_version(rig, folder, version, wanted):
    path = save(version(1), folder / "live")
    assert tokens(rig.ask("live")) == wanted(1)
    tensor = poison(path)
    assert tensor in refusal(rig.ask("live"), 400)
    assert tensor in rig.cards()["live"]["error"]
    (path / CONFIG).unlink()
    assert CONFIG in refusal(rig.ask("live"), 400)
    assert CONFIG in rig.cards()["live"]["error"]
    save(version(3), path)
    assert tokens(rig.ask("live")) == wanted(3)
    assert rig.cards()["live"]["error"] is None


def test_deleted_adapters_leave_memory_with_no_request(rig, folder, version):
    save(version(1), folder / "x")
    (folder / "link").symlink_to(version(2))
    assert [rig.ask(name).status_code for name in ("x", "link", "a3")] == [200] * 3
    shutil.rmtree(folder / "x")
    (folder / "link").unlink()
    until(lambda: rig.adapter_bytes() == ADAPTER_BYTES)


def test_an_evicted_adapter_that_is_rewritten_gives_the_new_version(rig, folder, version, wanted):
    path = save(version(1), folder / "live")
    for name in ("live", *(f"a{seed}" for seed in range(ROOM))):
        assert rig.ask(name).status_code == 200
    save(version(2), path)
    assert tokens(rig.ask("live")) == wanted(2)


def test_a_swapped_link_is_followed(rig, folder, version, wanted):
    (folder / "link").symlink_to(version(1))
    with streaming(rig, wanted, link=1):
        (folder / ".next").symlink_to(version(2))
        (folder / ".next").replace(folder / "link")
        assert tokens(rig.ask("link")) == wanted(2)
    until(lambda: rig.adapter_bytes() == ADAPTER_BYTES)


def test_unloading_frees_the_memory_once_requests_end(rig, version, wanted):
    assert load(rig, "mine", version(1)).status_code == 200
    with streaming(rig, wanted, mine=1):
        assert unload(rig, "mine").status_code == 200
        refusal(rig.ask("mine"), 404)
        refusal(unload(rig, "mine"), 404)
        assert rig.adapter_bytes() == ADAPTER_BYTES
    until(lambda: rig.adapter_bytes() == 0)


def test_one_name_moves_between_adapters(rig, version, wanted, tmp_path):
    assert load(rig, "mine", version(1)).status_code == 200
    with streaming(rig, wanted, mine=1):
        assert "load_inplace" in refusal(load(rig, "mine", version(2)), 400)
        tensor = poison(save(version(2), tmp_path))
        assert tensor in refusal(load(rig, "mine", tmp_path, load_inplace=True), 400)
        assert tokens(rig.ask("mine")) == wanted(1)
        assert load(rig, "mine", version(2), load_inplace=True).status_code == 200
        assert tokens(rig.ask("mine")) == wanted(2)
    until(lambda: rig.adapter_bytes() == ADAPTER_BYTES)
    assert "base model" in refusal(load(rig, "base", version(1)), 400)
    for path in (tmp_path / "missing", "~a\0"):
        assert "not a folder" in refusal(load(rig, "other", path), 400)


def test_a_named_adapter_whose_folder_is_deleted_is_404(rig, version, wanted, tmp_path):
    load(rig, "mine", save(version(1), tmp_path / "mine"))
    assert tokens(rig.ask("mine")) == wanted(1)
    shutil.rmtree(tmp_path / "mine")
    assert "is gone" in refusal(rig.ask("mine"), 404)
    assert "mine" not in rig.cards()
    until(lambda: rig.adapter_bytes() == 0)
    assert unload(rig, "mine").status_code == 200
