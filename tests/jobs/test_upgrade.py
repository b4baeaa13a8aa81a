"""An output that commit e5a7203 began can be finished, so its digests must stay as they are."""

import json
import shutil
from pathlib import Path

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.jobs.identity import Identity
from multigraft.server.settings import ServerSettings
from tests.jobs.fixed_files import (
    Q_PROJ,
    RANK,
    TEMPLATE,
    VOCAB_SIZE,
    WIDTH,
    write_adapter,
    write_base,
)
from tests.jobs.rig import batch, essence, read, request, write
from tests.lora.conftest import Saved
from tests.lora.trained import Family

STORED = Path(__file__).with_name("upgrade")
EMBEDDING, HEAD = "base_model.model.model.embed_tokens", "base_model.model.lm_head"
ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True, "more_shapes": {f"{Q_PROJ}.lora_magnitude_vector": (WIDTH,)}},
    "head": {
        "target_modules": ["q_proj", "lm_head"],
        "more_shapes": {
            f"{HEAD}.lora_A.weight": (RANK, WIDTH),
            f"{HEAD}.lora_B.weight": (VOCAB_SIZE, RANK),
        },
    },
    "saved": {
        "modules_to_save": ["embed_tokens", "lm_head"],
        "more_shapes": {f"{name}.weight": (VOCAB_SIZE, WIDTH) for name in (EMBEDDING, HEAD)},
    },
}


def write_folders(folder):
    write_base(folder / "base")
    write_adapter(folder / "adapters/plain")
    write_adapter(folder / "adapters/templated", "Q: " + TEMPLATE)


def finish(output, context):
    flags = "--model", "base", "--adapter-dir", "adapters", "--max-model-len", context
    return batch("-i", STORED / "input.jsonl", "-o", output, *flags)


@pytest.mark.parametrize(
    ("context", "redone"), [(48, set()), (64, {"cut by the context", "two cut by the context"})]
)
def test_a_half_finished_output_is_finished_whole(tmp_path, monkeypatch, context, redone):
    write_folders(tmp_path)
    monkeypatch.chdir(tmp_path)
    output = Path(shutil.copyfile(STORED / "output.jsonl", "output"))
    *stored, torn = output.read_bytes().split(b"\n")
    assert b'"custom_id":"torn"' in torn
    assert "1 of 12 lines failed" in finish(output, context)

    ids = [line["custom_id"] for line in read(STORED / "input.jsonl")]
    assert [line["custom_id"] for line in read(output)] == ids
    lines = dict(zip(ids, output.read_bytes().splitlines(), strict=True))
    new = {name for name in ids if lines[name] not in stored}
    assert new == {"torn", "left", "short url", *redone}
    finish("unbroken", context)
    for name, found, wanted in zip(ids, essence(output), essence(Path("unbroken")), strict=True):
        assert name not in new or (found, found["error"]) == (wanted, None)


def test_pooling_files_beside_an_adapter_change_only_the_lines_that_pool(tmp_path, monkeypatch):
    write_folders(tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = "-i", "input", "-o", "vectors", "--model", "base", "--adapter-dir", "adapters"
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "plain", "input": [3, 4]}}
    write(Path("input"), [line])
    assert batch(*flags) == 0

    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": at, "type": f"sentence_transformers.models.{kind}"} for at, kind in modules]
    Path("adapters/plain/modules.json").write_text(json.dumps(listed))
    Path("adapters/plain/1_Pooling").mkdir()
    Path("adapters/plain/1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    assert "the adapter 'plain' has changed" in batch(*flags)
    output = Path(shutil.copyfile(STORED / "output.jsonl", "output"))
    assert "1 of 12 lines failed" in finish(output, 48)


@pytest.mark.parametrize(
    ("stores_head", "model"), [(False, "f633891dcc4692dc"), (True, "f6a0b179b22833c3")]
)
def test_digests_are_those_of_that_commit(tmp_path, stores_head, model):
    config = EngineConfig(model=write_base(tmp_path / "base", stores_head))
    for name, options in ADAPTERS.items():
        write_adapter(tmp_path / "adapters" / name, **options)
    identity = Identity(config, ServerSettings(adapter_dir=tmp_path / "adapters"))
    assert identity.setup == {"model": model, "tokenizer": "fe5770f857cc78d9"}
    assert {name: identity.adapter(name)[:16] for name in ADAPTERS} == {
        "plain": "f4ec74c7f104a5b8",
        "dora": "65b7704b3aa3ffbc",
        "head": "d52afb477e9c93d0",
        "saved": "36ac6cba4cee3bc8",
    }


def test_an_output_for_a_model_that_stores_its_tied_head_twice(tmp_path, monkeypatch):
    """That commit read such a model as untied, which gave trained tokens another digest."""
    monkeypatch.chdir(tmp_path)
    write_base(Path("base"), stores_head=True)
    delta = {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": (1, WIDTH)}
    write_adapter(Path("adapters/tokens"), trainable_token_indices=[3], more_shapes=delta)
    output = Path(shutil.copyfile(STORED / "head_stored_twice.jsonl", "output"))
    stored, ids = output.read_bytes(), ["a"]
    flags = "-i", "input", "-o", output, "--model", "base", "--adapter-dir", "adapters"
    for name in "bc":  # The second run finds both digests.
        ids.append(name)
        write(Path("input"), [request(each, "tokens") for each in ids])
        assert batch(*flags) == 0
    assert output.read_bytes().startswith(stored)
    assert [line["custom_id"] for line in read(output)] == ids

    shutil.rmtree("adapters")
    write_adapter(Path("adapters/tokens"), trainable_token_indices=[4], more_shapes=delta)
    assert "the adapter 'tokens' has changed" in batch(*flags)


def test_a_digest_from_before_torchtune_s_export_for_qwen_was_told_apart(tmp_path):
    family = Family("qwen2", tmp_path)
    trained = family.train(target_modules=["q_proj"], r=4, lora_alpha=6)
    settings = ServerSettings(adapters={"a": str(trained.path)})
    identity = Identity(EngineConfig(model=family.path), settings)
    stored = identity.adapter("a")
    (trained.path / "adapter_model.pt").touch()
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"], "peft_type": "LORA"}
    (trained.path / "adapter_config.json").write_text(json.dumps(config))
    assert identity.migrated("a", stored) == identity.adapter("a") != stored


def test_a_digest_from_before_the_layouts_of_stacked_experts_were_told_apart(tmp_path):
    """That commit gave these files the digest that they have without the note on their layout."""
    family = Family("mixtral", tmp_path)
    trained = family.train(target_modules=[], target_parameters=["gate_up_proj"])
    settings = ServerSettings(adapters={"a": str(trained.path)})
    identity = Identity(EngineConfig(model=family.path), settings)
    stored = identity.adapter("a")
    Saved(trained.live, trained.path).edit_config(lora_B_layout="grouped_by_expert")
    assert identity.migrated("a", stored) == identity.adapter("a") != stored
    assert identity.migrated("a", "other") == "other"
