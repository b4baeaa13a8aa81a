"""Adapters' names, errors and memory over HTTP."""

import json
import sys
import time
from pathlib import Path

import pytest

from multigraft import LLM
from multigraft.core.waiting import MAX_OVERTAKES
from tests.engine import oddities
from tests.engine.rig import greedy, leased
from tests.server.adapters.helpers import (
    ADAPTER_BYTES,
    CONFIG,
    ROOM,
    WEIGHTS,
    change_tensor,
    load,
    poison,
    save,
    streaming,
    unload,
)
from tests.server.rig import LONG, PROMPT, refusal, tokens, until


def test_adapters_that_cannot_load_get_400_while_others_stream(rig, folder, version, wanted):
    names = ("cut", "bare", "nan", "wide", "garbled")
    cut, bare, nan, wide, garbled = (save(version(0), folder / name) for name in names)
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-100])
    (bare / CONFIG).unlink()
    (garbled / CONFIG).write_text("{")
    save(version(0, 256), folder / "huge")
    reasons = {
        "cut": WEIGHTS,
        "bare": CONFIG,
        "garbled": CONFIG,
        "nan": poison(nan),
        "wide": change_tensor(wide, lambda tensor: tensor.repeat(1, 2)),
        "huge": "max_lora_rank",
    }
    with streaming(rig, wanted, base=None, a1=1, a2=2):
        for name, reason in reasons.items():
            for stream in (True, False):
                assert reason in refusal(rig.ask(name, stream=stream), 400)
            assert reason in refusal(rig.ask(lora_weights={"a1": 1, name: 1}), 400)
        cards = rig.cards()
    assert all(reason in cards[name]["error"] for name, reason in reasons.items())
    assert cards["a1"]["error"] is None


def test_an_odd_adapter_is_served_as_in_python_or_refused(rig, folder, wanted, tiny_model):
    originals = oddities.write(tiny_model, folder)
    with LLM(tiny_model, num_threads=1) as llm:
        outputs = llm.generate([PROMPT] * 6, greedy(3), lora_request=[*originals.values()])
    with streaming(rig, wanted, a1=1):
        for name, output in zip(originals, outputs, strict=True):
            assert tokens(rig.ask(name, 3)) == output.outputs[0].token_ids != wanted(None, 3)
        for name, word in oddities.REFUSED.items():
            assert word in refusal(rig.ask(name), 400)


def test_a_request_that_overflows_gets_500_alone(rig, wanted):
    with streaming(rig, wanted, a1=1):
        for stream in (True, False):
            assert "NaN" in refusal(rig.ask(lora_weights={"a1": 1e38}, stream=stream), 500)


def test_a_known_bad_adapter_evicts_nothing_and_can_be_mended(rig, folder, version, wanted):
    poison(save(version(0), folder / "x"))
    refusal(rig.ask("x"), 400)
    for seed in range(ROOM):
        rig.ask(f"a{seed}")
    refusal(rig.ask("x"), 400)
    assert rig.adapter_bytes() == ROOM * ADAPTER_BYTES
    save(version(1), folder / "x")
    assert rig.cards()["x"]["error"] is None
    assert tokens(rig.ask("x")) == wanted(1)


def test_the_folder_is_listed_without_loading(rig, folder):
    cards = rig.cards()
    assert cards.keys() == {"base", *(f"a{seed}" for seed in range(20))}
    assert (cards["a3"]["parent"], cards["a3"]["root"]) == ("base", "a3")
    assert rig.adapter_bytes() == 0


def test_twenty_adapters_pass_through_room_for_four(rig, wanted):
    requests = [rig.start(f"a{seed}") for seed in range(20)]
    assert [tokens(each.result()) for each in requests] == [*map(wanted, range(20))]
    assert len({each.result().json()["system_fingerprint"] for each in requests}) == 20
    assert rig.adapter_bytes() == ROOM * ADAPTER_BYTES


def test_eviction_counts_bytes(rig, folder, version, wanted):
    save(version(0, 20), folder / "big")
    for seed in range(ROOM):
        rig.ask(f"a{seed}")
    assert tokens(rig.ask("big")) == wanted(0, rank=20)
    assert rig.adapter_bytes() == (2.5 + 1) * ADAPTER_BYTES


def test_a_subfolders_name_is_taken_and_stays_served(rig, version, wanted):
    assert "already been loaded; set load_inplace" in refusal(load(rig, "a1", version(2)), 400)
    assert tokens(rig.ask("a1")) == wanted(1)
    assert load(rig, "a1", version(2), load_inplace=True).status_code == 200
    assert tokens(rig.ask("a1")) == wanted(2)
    for _ in range(2):
        assert "still serves" in unload(rig, "a1").text
        assert tokens(rig.ask("a1")) == wanted(1)


def test_a_model_value_reaches_nothing_outside_the_folder(rig, folder):
    outside = folder.with_name("outside")
    names = ["../outside", "..\\outside", "a0/../../outside", str(outside), str(folder / "a0")]
    names += [".", "..", "~", ".hidden", "a0/", "./a0", "notes.txt", "a0\0", "x" * 300, "é" * 200]
    for name in [*names, "owner/adapter", "gpt2"]:
        assert "does not exist" in refusal(rig.ask(name), 404)
        assert "does not exist" in refusal(rig.ask(lora_weights={name: 1}), 404)


def test_a_nested_folder_is_a_model_named_by_its_path(rig, folder, version, wanted):
    (folder / "run").mkdir()
    save(version(5), folder / "run/checkpoint-5")
    (folder / "run/best").symlink_to(version(6))
    assert [name for name in rig.cards() if "run" in name] == ["run/best", "run/checkpoint-5"]
    assert refusal(rig.ask("run"), 400).endswith("such as run/checkpoint-5")
    assert tokens(rig.ask("run/checkpoint-5")) == wanted(5)
    assert tokens(rig.ask(lora_weights={"run/best": 1})) == wanted(6)


def test_a_new_subfolder_with_the_bases_name_is_refused(rig, folder, version, wanted):
    save(version(1), folder / "base")
    assert "names both" in refusal(rig.ask("base"), 400)
    assert "names both" in rig.cards()["base"]["error"]
    assert tokens(rig.ask(None)) == wanted(None)
    (folder / "base").rename(folder / "renamed")
    assert tokens(rig.ask("base")) == wanted(None)


def test_clients_see_names_in_place_of_paths(rig, folder, version, tiny_model, tmp_path):
    secret = tmp_path / "a secret place"
    secret.mkdir()
    cut, nan, wide = (save(version(0), secret / name) for name in ("cut 1", "nan 1", "wide 1"))
    (cut / WEIGHTS).write_bytes(b"")
    poison(nan)
    change_tensor(wide, lambda tensor: tensor.repeat(1, 2))
    for path in (cut, nan, wide):
        (folder / path.name[:-2]).symlink_to(path)
    too_many = {f"a{seed}": 1 for seed in range(ROOM + 1)}
    messages = [refusal(rig.ask(lora_weights=too_many), 400)]
    assert messages[0].startswith("a0 and a1 and ")
    for name in ("cut", "nan", "wide"):
        messages += [refusal(rig.ask(name), 400), rig.cards()[name]["error"]]
        assert all(message.startswith(f"{name}/") for message in messages[-2:])
    for path in ("/tokenize", "/detokenize"):
        response = rig.http.post(path, json={"model": "wide", "prompt": "", "tokens": []})
        assert refusal(response, 400) == messages[-1]
    shown = json.dumps([messages, rig.cards()])
    for hidden in ("secret", folder.parent.name, tiny_model.name, tiny_model.parent.name):
        assert hidden not in shown
    for sent in (nan, folder / "nan", folder / "cut"):
        assert refusal(load(rig, "mine", sent), 400).startswith(f"{sent}/{WEIGHTS}")


def test_a_blend_takes_its_strengths(rig, wanted):
    assert tokens(rig.ask(lora_weights={"a1": 0.5})) == wanted(1, strength=0.5) != wanted(1)
    assert "lora_weights" in refusal(rig.ask(lora_weights={"a1": 1e300}), 400)
    assert "must name the base" in refusal(rig.ask("a1", lora_weights={"a2": 1}), 400)
    too_many = {f"a{seed}": 1 for seed in range(ROOM + 1)}
    assert "adapter_memory_bytes" in refusal(rig.ask(lora_weights=too_many), 400)


def test_slow_loads_hold_up_neither_streams_nor_other_loads(rig, wanted):
    with streaming(rig, wanted, base=None), rig.pulled("read-a1"), rig.pulled("read-a2"):
        slow = [rig.start("a1"), rig.start("a2")]
        rig.reach("read-a1")
        rig.reach("read-a2")
        assert tokens(rig.start("a3").result(20)) == wanted(3)
        assert not any(each.done() for each in slow)
    assert [tokens(each.result()) for each in slow] == [wanted(1), wanted(2)]


def waits_for_a_lease(thread):
    try:
        return "lease" in (thread / "wchan").read_text()
    except (FileNotFoundError, ProcessLookupError):  # An idle worker has just ended.
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_an_adapter_whose_open_hangs_holds_up_only_its_own_requests(rig, folder, version, wanted):
    path = save(version(1), folder / "stuck")
    threads = Path(f"/proc/{rig.server.process.pid}/task")
    with leased(path / WEIGHTS):
        for _ in range(80):
            with rig.abandoned("stuck"):
                time.sleep(0.005)
        waiting = rig.start("stuck")
        assert [tokens(rig.ask(name)) for name in ("base", "a2")] == [wanted(None), wanted(2)]
        assert "stuck" in rig.cards()
        assert sum(map(waits_for_a_lease, threads.iterdir())) <= 1
        assert not waiting.done()
    assert tokens(waiting.result()) == wanted(1)


def test_a_client_leaves_while_its_adapter_loads(rig, folder, version):
    save(version(1), folder / "x")
    with rig.pulled("read-x"):
        with rig.abandoned("x"):
            rig.reach("read-x")
        rig.until_idle()
        assert unload(rig, "x").status_code == 200
    until(lambda: rig.adapter_bytes() == 0)


def test_endless_traffic_for_one_adapter_lets_another_in(rig, folder, version, wanted):
    for name, seed in (("first", 1), ("second", 2)):
        save(version(seed, 20), folder / name)  # There is room for one.
    with rig.pulled("slow"), rig.abandoned("first", LONG):
        rig.until_load(1)
        second = rig.start("second")
        rig.until_load(1, 1)
        assert rig.ask("first", 1, prompt=[PROMPT] * MAX_OVERTAKES).status_code == 200
        late = rig.start("first", 4)
        rig.until_load(1, 2)
        time.sleep(0.2)
        assert not late.done()  # It may not overtake, so the adapter falls idle.
    assert tokens(second.result()) == wanted(2, rank=20)
    assert tokens(late.result()) == wanted(1, 4, rank=20)
