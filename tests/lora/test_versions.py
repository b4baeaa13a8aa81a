"""A ref stands for one version of a folder, however the folder is rewritten."""

import errno
import os
import shutil
from unittest.mock import Mock, patch

import pytest

from multigraft.core.adapter import StaleAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.source import weights
from tests.lora.fake_clock import FakeClock
from tests.pooling.files import MEAN, add_files, add_mean_and_dense


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    return FakeClock(tmp_path, monkeypatch)


def test_an_unchanged_folder_is_not_opened_again(saved, check, monkeypatch, tmp_path):
    ref = check(saved.path)
    (tmp_path / "link").symlink_to(saved.path)
    monkeypatch.setattr(type(saved.path), "open", None)
    assert check(str(saved.path)) is check(tmp_path / "link") is ref
    assert ref.source == os.path.realpath(saved.path)


def test_a_rewritten_folder_gives_a_new_ref(llama, saved, save, check):
    old = check(saved.path)
    adapter = old.read()
    again = save(llama.graft(seed=1), saved.path)
    assert check(saved.path) != old
    again.assert_equals(check(saved.path).read())
    saved.assert_equals(adapter)
    with pytest.raises(StaleAdapterError):
        old.read()


def test_a_rewrite_that_keeps_the_inode_size_and_time(llama, saved, save, check):
    other = save(llama.graft(seed=1)).weights.read_bytes()
    old, status = check(saved.path), saved.weights.stat()
    saved.weights.write_bytes(other)
    os.utime(saved.weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(StaleAdapterError):
        old.read()


def test_a_deleted_folder(saved, check):
    ref = check(saved.path)
    shutil.rmtree(saved.path)
    with pytest.raises(StaleAdapterError):
        ref.read()
    with pytest.raises(AdapterError, match="is not a folder"):
        check(saved.path)


@pytest.mark.parametrize(
    "write", [lambda s: os.truncate(s.weights, 100), lambda s: s.edit_config(lora_alpha=1)]
)
def test_a_write_in_the_middle_of_a_read(saved, check, monkeypatch, write):
    ref, read_header = check(saved.path), weights.read_header
    monkeypatch.setattr(weights, "read_header", lambda *args: (read_header(*args), write(saved))[0])
    with pytest.raises(StaleAdapterError):
        ref.read()


def test_a_name_follows_a_swapped_link(llama, saved, save, registry, check, tmp_path):
    other, link = save(llama.graft(seed=1)), tmp_path / "latest"
    link.symlink_to(saved.path)
    registry.load("x", link)
    old = check("x")
    link.unlink()
    link.symlink_to(other.path)
    new = check("x")
    other.assert_equals(new.read())
    saved.assert_equals(old.read())
    registry.unload("x")
    assert registry.retired == [old, new]


@pytest.mark.parametrize("order", [1, -1], ids=["weights first", "config first"])
def test_a_trainer_between_its_two_files(llama, saved, save, check, clock, order):
    new = save(llama.graft(seed=1, lora_alpha=20))
    check(saved.path)
    first, second = (new.weights, new.config)[::order]
    shutil.copy(first, saved.path)
    clock.after(0.2, shutil.copy, second, saved.path)
    ref = check(saved.path)
    new.assert_equals(ref.read())


def test_new_weights_alone_are_taken_after_a_second(llama, saved, save, check, clock):
    new = save(llama.graft(seed=1))
    check(saved.path)
    start = clock.time_ns()
    shutil.copy(new.weights, saved.path)
    new.assert_equals(check(saved.path).read())
    assert clock.time_ns() - start == 10**9


def test_a_trainer_between_its_two_files_after_a_save_that_nobody_saw(
    llama, saved, save, check, clock
):
    new = save(llama.graft(seed=1, lora_alpha=20))
    check(saved.path)
    save(llama.graft(seed=2, lora_alpha=10), saved.path)
    clock.sleep(0.05)
    shutil.copy(new.weights, saved.path)
    clock.after(0.2, shutil.copy, new.config, saved.path)
    ref = check(saved.path)
    new.assert_equals(ref.read())


def test_a_trainer_between_its_config_and_its_template(llama, saved, save, check, clock):
    template = saved.path / "chat_template.jinja"
    template.write_text("old")
    check(saved.path)
    save(llama.graft(seed=1), saved.path)
    clock.after(0.2, template.write_text, "new")
    ref = check(saved.path)
    assert ref.text.read() == {template.name: b"new"}


def test_a_trainer_between_its_config_and_its_pooling(llama, saved, save, check, clock):
    add_files(saved.path, MEAN)
    check(saved.path)
    save(llama.graft(seed=1), saved.path)
    clock.after(0.2, add_files, saved.path, {"1_Pooling/config.json": {"pooling_mode": "max"}})
    assert check(saved.path).pooler.method == "MAX"


def test_a_passing_failure_does_not_take_an_adapters_head(saved, check):
    def failing(number):
        read = Mock(side_effect=OSError(number, os.strerror(number)))
        return patch("multigraft.lora.source.pooling_files.read_within", read)

    add_mean_and_dense(saved.path, 16)
    with failing(errno.EMFILE), pytest.raises(OverloadedError):
        check(saved.path)
    ref = check(saved.path)
    with failing(errno.EIO), pytest.raises(AdapterError, match=r"modules\.json cannot be read"):
        ref.read()
    assert ref.read().head


def test_a_folder_that_keeps_changing_is_taken_after_a_bounded_wait(
    llama, saved, save, check, clock
):
    versions = [save(llama.graft(seed=seed)) for seed in (1, 2)]
    check(saved.path)
    start = clock.time_ns()
    for count in range(20):
        clock.after(0.3 * count, shutil.copy, versions[count % 2].weights, saved.path)
    clock.sleep(0)
    versions[0].assert_equals(check(saved.path).read())
    assert 2e9 < clock.time_ns() - start < 2.1e9
