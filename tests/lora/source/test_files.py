"""The files as trainers leave them."""

import os
import warnings

import pytest
import torch
import transformers

from multigraft.errors import AdapterError

BIN = "adapter_model.bin"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_the_same_adapter(llama, save, check, dtype, is_zip):
    live = llama.graft().to(dtype)
    pickled = save(live, safe_serialization=False)
    if not is_zip:
        state = torch.load(pickled.path / BIN)
        torch.save(state, pickled.path / BIN, _use_new_zipfile_serialization=False)
    adapter = check(pickled.path).read()
    pickled.assert_equals(adapter)
    assert adapter.digest == check(save(live).path).read().digest


def test_safetensors_win_over_a_pickle(llama, saved, save, check):
    save(llama.graft(seed=1), saved.path, safe_serialization=False)
    saved.assert_equals(check(saved.path).read())


def test_bad_pickles(saved, save, check, tmp_path, monkeypatch):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = save(saved.live, safe_serialization=False).path
    whole = (path / BIN).read_bytes()
    for write, message in [
        (lambda: torch.save({"a": Code()}, path / BIN), "could run code"),
        (lambda: torch.save({"a": torch.ones(1).long()}, path / BIN), "a is 'I64'"),
        (lambda: (path / BIN).write_bytes(whole[:-99]), "cut short"),
    ]:
        write()
        with pytest.raises(AdapterError, match=f"{BIN}.*{message}"):
            check(path)
    assert not (tmp_path / "ran").exists()
    (path / BIN).write_bytes(whole)
    monkeypatch.setattr("multigraft.lora.source.weights.find_spec", lambda _: None)
    with pytest.raises(AdapterError, match=r"multigraft\[torch\]"):
        check(path)


def test_a_trainer_checkpoint(llama, save, check, tmp_path):
    live, tokens = llama.graft(), [1, 2, 3, 4]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=10, save_steps=5, use_cpu=True, disable_tqdm=True, report_to=[]
    )
    rows = [{"input_ids": tokens, "labels": tokens}]
    with warnings.catch_warnings(action="ignore"):
        transformers.Trainer(live, arguments, train_dataset=rows).train()
    with pytest.raises(AdapterError, match=f"such as {tmp_path}/checkpoint-10$"):
        check(tmp_path)
    save(live).assert_equals(check(tmp_path / "checkpoint-10").read())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark(saved, check, encoding):
    saved.config.write_text(saved.config.read_text(), encoding, newline="\r\n")
    saved.assert_equals(check(saved.path).read())


def test_strengths_that_have_no_meaning(llama, saved, save, registry):
    dora = save(llama.graft(use_dora=True)).path
    assert len(registry.resolve({dora: 1})) == 1
    for blend in ({dora: 0.5}, {saved.path: 1, dora: 1}, {dora: 1, str(dora): 1}):
        with pytest.raises(AdapterError, match=f"{dora} uses dora, so a blend or a strength"):
            registry.resolve(blend)
