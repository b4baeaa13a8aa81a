"""Names, hub ids, blends and adapters given as tensors."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest

from multigraft.api.lora_request import LoRARequest
from multigraft.errors import AdapterError, InvalidRequestError, ModelError, OverloadedError
from multigraft.lora import loader, versions
from multigraft.lora.registry import AdapterRegistry
from multigraft.lora.source import hub
from multigraft.lora.source.hub import find_base
from multigraft.model.files.hub import Hub
from multigraft.utils.deferred import run


def stand_in(monkeypatch, download):
    def repository(self, source, revision):
        return SimpleNamespace(fetch=partial(download, source), names=lambda _: [])

    monkeypatch.setattr(Hub, "_repository", repository)


@pytest.fixture(autouse=True)
def downloads(monkeypatch, saved):
    """What was asked of a stand-in hub that holds `saved` as owner/sql."""
    asked = []

    def download(source, *_):
        asked.append(source)
        if source != "owner/sql":
            raise ModelError(f"{source!r} was not found on the hub")
        return saved.path

    stand_in(monkeypatch, download)
    return asked


def test_a_string_is_a_name_then_a_folder_then_a_hub_id(
    llama, saved, save, registry, check, downloads, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    assert check("owner/sql") == check(LoRARequest("x", 1, "owner/sql")) == check(saved.path)
    assert downloads == ["owner/sql"]
    local = save(llama.graft(seed=1), tmp_path / "owner/sql")
    assert check("owner/sql") == check(local.path)
    registry.load("owner/sql", saved.path)
    assert check("owner/sql") == check(saved.path)
    assert check(LoRARequest("owner/sql", 1, "owner/sql")) == check(local.path)


def test_paths_never_reach_the_hub(check, downloads, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("owner").mkdir()
    for source in ("owner/sql", Path("other/sql"), "./typo", "a\0b", "x" * 5000):
        with pytest.raises(AdapterError, match="is not a folder"):
            check(source)
    assert not downloads
    with pytest.raises(AdapterError, match="'other/sql' was not found"):
        check("other/sql")


def test_blends(llama, saved, save, registry, check):
    registry.load("sql", saved.path)
    other = save(llama.graft(seed=1)).path
    blend = registry.resolve({"sql": 1, other: np.float32(-0.5), str(saved.path): 0.25})
    assert blend == ((check("sql"), 1.25), (check(other), -0.5))
    assert registry.resolve(None) == registry.resolve({}) == ()


@pytest.mark.parametrize(
    "strength",
    [float("nan"), float("inf"), 1e39, 10**400, "1", None, True],
    ids=lambda v: str(v)[:8],
)
def test_bad_strengths(saved, registry, strength):
    with pytest.raises(InvalidRequestError, match="strength"):
        registry.resolve({str(saved.path): strength})


@pytest.mark.parametrize("choice", [3, "", b"x", ["x"], {None: 1}, LoRARequest("x", 1)], ids=str)
def test_wrong_types(registry, choice):
    with pytest.raises(InvalidRequestError, match=r"lora_(request|path) is"):
        registry.resolve(choice)


def test_names_are_movable_labels(llama, saved, registry, check):
    registry.load("x", LoRARequest("y", 1, saved.path))
    assert (registry.retired, registry.preloaded) == ([], [check(saved.path)])
    registry.load("x", llama.graft(seed=1))
    assert registry.retired == [check(saved.path)]
    ref = check("x")
    assert registry.table.loaded_names() == ["x"]
    registry.unload("x")
    assert registry.retired[1:] == [ref]
    assert registry.table.loaded_names() == []
    with pytest.raises(AdapterError, match="no adapter is loaded as 'x'"):
        registry.unload("x")


def test_a_failed_load_leaves_the_name_as_it_was(llama, saved, registry, check):
    registry.load("x", saved.live)
    ref = check("x")
    saved.edit_tensors(lambda tensors: next(iter(tensors.values())).fill_(float("nan")))
    config, state = saved.live.peft_config["default"], llama.module.state_dict()
    on_meta = llama.graft().to("meta")
    for source in (saved.path, 3, llama.module, (3, {}), (config, state), ({}, {"a": 1}), on_meta):
        with pytest.raises(InvalidRequestError):
            registry.load("x", source)
    with pytest.raises(InvalidRequestError, match="name is"):
        registry.load("", saved.live)
    assert check("x") == ref


def test_reloads_from_a_stalled_hub_leave_threads_for_others(saved, registry, monkeypatch):
    released, asked = threading.Event(), []
    stand_in(monkeypatch, lambda *_: asked.append(1) or released.wait(60))
    request = LoRARequest("x", 1, "owner/sql", load_inplace=True)
    reloads = [AdapterRegistry.resolve(registry, request) for _ in range(100)]
    try:
        for each in reloads:
            while (state := next(each)).timeout:  # Only the download has no timeout.
                state.future.result(60)
        assert registry.resolve(saved.path)
        assert len(asked) <= 1
    finally:
        for each in reloads:
            each.close()
        released.set()


def test_a_relative_path_on_a_stuck_disk_fails_in_time(registry, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(hub, "on_hub", lambda _: released.wait(10) and None)
    monkeypatch.setattr(loader, "READ_SECONDS", 0.05)
    with pytest.raises(OverloadedError, match="adapters/sql could not be read"):
        registry.resolve("adapters/sql")
    released.set()


def test_the_listing_forgets_an_error_once_the_link_is_swapped(saved, save, registry, tmp_path):
    (link := tmp_path / "latest").symlink_to(saved.path)
    registry.load("x", link)
    saved.weights.write_bytes(b"damaged")
    with pytest.raises(AdapterError):
        registry.resolve("x")
    assert run(registry.listing())["x"].error
    link.unlink()
    link.symlink_to(save(saved.live).path)
    assert run(registry.listing())["x"].error is None


def test_tensors_are_copied(saved, registry, check):
    config = saved.live.peft_config["default"]
    state = peft.get_peft_model_state_dict(saved.live)
    registry.load("live", saved.live)
    registry.load("pair", (config, state))
    registry.load("plain", ({"r": 4, "lora_alpha": 6}, {k: v.numpy() for k, v in state.items()}))
    for tensor in state.values():
        tensor.zero_()
    wanted = check(saved.path).read()
    for name in registry.table.loaded_names():
        adapter = check(name).read()
        assert adapter.digest == wanted.digest
        np.testing.assert_equal(adapter.modules, wanted.modules)


def test_a_live_model_gives_its_active_adapter(saved, registry, check):
    saved.live.add_adapter("b", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    saved.live.set_adapter("b")
    registry.load("x", saved.live)
    adapter = check("x").read()
    assert [name[-6:] for name in adapter.modules] == ["v_proj"] * 3
    saved.live.base_model.set_adapter(["default", "b"])
    with pytest.raises(AdapterError, match="set_adapter"):
        registry.load("x", saved.live)


def test_recorded_base(llama, saved):
    assert find_base("owner/sql", Hub()) == (llama.model.name, None)
    saved.edit_config(revision="v2")
    assert find_base(str(saved.path), Hub()) == (llama.model.name, "v2")
    saved.edit_config(revision="unsloth")
    assert find_base(str(saved.path), Hub()).revision is None
    saved.edit_config(base_model_name_or_path="")
    assert find_base(str(saved.path), Hub()) is None
    with pytest.raises(AdapterError):
        find_base("./absent", Hub())


def test_threads_and_a_bounded_cache(llama, saved, save, monkeypatch):
    monkeypatch.setattr(versions, "MAX_FOLDERS", 2)
    registry = llama.registry()
    paths = [save(saved.live).path for _ in range(5)] * 8
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: registry.load("x", path), paths))
    assert registry._versions._folder.cache_info().currsize == 2
    [(last, _)] = registry.resolve("x")
    assert {*registry.retired, last} == {registry.resolve(path)[0][0] for path in paths}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_the_lock_is_held(saved, registry):
    with registry.table._lock:
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                registry.load("x", saved.path)
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
