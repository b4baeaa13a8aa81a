"""A passing error of the system's never looks like an adapter that is missing or bad."""

import errno
import os
import resource
from contextlib import contextmanager

import pytest

from multigraft.api.lora_request import ServedName
from multigraft.errors import OverloadedError
from multigraft.lora.source.adapter_dir import LocalDir
from multigraft.utils.deferred import run


def errors(registry):
    return {name: each.error for name, each in run(registry.listing()).items()}


@pytest.fixture(autouse=True)
def served(registry, saved, save, tmp_path):
    registry.table.adapter_dir = LocalDir(tmp_path / "adapters")
    save(saved.live, tmp_path / "adapters" / "sql")
    registry.load("loaded", saved.path)


@contextmanager
def failing_stat(folder, code):
    stat = os.stat

    def failing(path, **options):
        if str(path).startswith(str(folder)):
            raise OSError(code, os.strerror(code))
        return stat(path, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "stat", failing)
        yield


@contextmanager
def no_free_descriptor():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOMEM])
def test_a_failing_disk_is_no_missing_adapter(registry, check, tmp_path, code):
    with failing_stat(tmp_path, code):
        for name in ("sql", "loaded"):
            with pytest.raises(OverloadedError, match=os.strerror(code)):
                check(ServedName(name))
        with pytest.raises(OverloadedError):
            run(registry.listing())
        assert not run(registry.shadows_base("base"))
    assert not registry.retired
    assert check(ServedName("sql")) != check("loaded")


def test_one_failing_disk_leaves_the_listing_whole(registry, saved):
    with failing_stat(saved.path, errno.EIO):
        assert errors(registry) == {"sql": None, "loaded": None}


def test_running_out_of_descriptors_empties_no_listing_and_blames_no_adapter(registry, check):
    with no_free_descriptor():
        for call in (lambda: run(registry.listing()), lambda: check("loaded")):
            with pytest.raises(OverloadedError, match=r"^[^/]*Too many open files[^/]*$"):
                call()
    assert errors(registry) == {"sql": None, "loaded": None}
