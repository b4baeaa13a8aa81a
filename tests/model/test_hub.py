"""Models by hub id, against a mock hub on the loopback interface."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import load_file, save_file

from multigraft import LLM
from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub, is_hub_id
from multigraft.model.load import open_model, outline_model
from multigraft.text.tokenizer_files.folder import read_chat_template
from tests.model.mock_hub import mock_hub
from tests.model.quantized.written import edit_config, gptq
from tests.model.small import save_tokenizer, small_model

NAME, INDEX = "owner/tiny", "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def remote(offline, folder, tmp_path):
    save_tokenizer(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    for name in ("README.md", "optimizer.pt", "consolidated.safetensors", "modeling_tiny.py"):
        (folder / name).write_text(name)
    with mock_hub(tmp_path / "cache") as hub:
        hub.push(NAME, folder)
        yield hub


def start(name=NAME, revision=None):
    """What an engine asks of the hub. Returns the model and its tokenizer's folder."""
    hub = Hub()
    return open_model(name, hub, revision, None), hub.tokenizer_folder(name, revision)


def needed(folder):
    paths = [*folder.glob("*.json"), *folder.glob("model-*"), *folder.rglob("*.jinja")]
    return {str(path.relative_to(folder)) for path in paths}


def fetched_weights(remote):
    return {name for name in remote.downloads if name.endswith((".safetensors", ".bin"))}


def test_only_needed_files_are_fetched_and_a_second_start_asks_once(remote, folder):
    model, _ = start()
    assert model.program == open_model(str(folder), Hub(), None, None).program
    assert remote.downloads == needed(folder)
    remote.requests.clear()
    start()
    assert len(remote.requests) == 1


def test_a_processors_chat_template_is_fetched(remote, folder):
    (folder / "processor_config.json").write_text('{"chat_template": "with images"}')
    (folder / "chat_template.jinja").unlink()
    remote.push(NAME, folder)
    assert read_chat_template(start()[1], {})["default"] == "with images"


def test_tekken_is_fetched_only_where_it_is_the_only_vocabulary(remote, folder):
    (folder / "tekken.json").write_text("{}")
    remote.push(NAME, folder)
    assert not (start()[1] / "tekken.json").exists()
    (folder / "tokenizer.json").unlink()
    remote.push(NAME, folder)
    assert (start()[1] / "tekken.json").exists()


@pytest.mark.parametrize("fault", ["stall", 401, 429, 503])
def test_cached_model_waits_for_one_request_to_a_failing_hub(remote, fault):
    model, text = start()
    remote.fail(fault)
    again, same = start()
    assert (again.program, same) == (model.program, text)
    assert len(remote.requests) <= 1


@pytest.mark.parametrize(
    "failure",
    [{"times": 1}, {"times": 3}, {"times": 2, "only": ".safetensors"}, {"only": "/api/"}],
    ids=str,
)
def test_cold_start_outlasts_429s(remote, folder, failure):
    remote.fail(429, **failure)
    start()
    assert remote.downloads == needed(folder)


def test_partial_copy_is_completed_though_the_listing_fails(remote, folder):
    outline_model(NAME, Hub(), None, None)
    remote.fail(429, only="/api/")
    start()
    assert remote.downloads == needed(folder)


def test_file_that_cannot_be_fetched_is_not_taken_for_absent(remote):
    remote.fail(500, only="generation_config.json")
    with pytest.raises(ModelError, match="HTTP 500"):
        start()


def test_copy_made_with_allow_patterns_opens_offline(remote, monkeypatch):
    snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    remote.requests.clear()
    with LLM(NAME, num_threads=1, kv_cache_memory_bytes=2**20) as llm:
        assert llm.generate({"prompt_token_ids": [5]}, use_tqdm=False)[0].outputs[0].token_ids
    assert not remote.requests


@pytest.mark.parametrize("has_new_commit", [False, True])
def test_cached_copy_of_a_gated_model_needs_no_token(remote, folder, has_new_commit):
    """The hub lists a gated repository to anyone, and refuses only its files."""
    cached = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"]))
    if has_new_commit:
        remote.push(NAME, folder)
    remote.fail(401, "GatedRepo", only="/resolve/")
    assert start()[1] == cached
    with pytest.raises(ModelError, match="is gated"):
        Hub(fresh=True).tokenizer_folder(NAME, None)


def test_missing_copy_is_named_offline(remote, monkeypatch):
    outline_model(NAME, Hub(), None, None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="cached copy is incomplete"):
        start()
    with pytest.raises(ModelError, match=r"'owner/absent' is not a folder.*unset HF_HUB_OFFLINE"):
        start("owner/absent")


def test_new_commit_is_found_and_recorded_but_never_mixed_in(remote, folder, edit, monkeypatch):
    open_model(NAME, hub := Hub(), None, None)
    edit(folder / "generation_config.json", eos_token_id=7)
    commit = remote.push(NAME, folder)
    assert hub.tokenizer_folder(NAME, None).name != commit
    assert start()[1].name == commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start()[0].eos_token_ids == {2, 7}


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        (401, "RepoNotFound", "was not found.*HF_TOKEN"),
        (401, None, "HF_TOKEN"),
        (403, None, "HTTP 403.*HF_TOKEN"),
        (403, "GatedRepo", "is gated.*HF_TOKEN"),
        (404, "RevisionNotFound", "no revision 'v2'"),
        (429, None, "HTTP 429.*try again"),
    ],
)
def test_refusals_of_the_hub_say_what_to_do(remote, fault, code, cause):
    remote.fail(fault, code)
    with pytest.raises(ModelError, match=f"'{NAME}'.*{cause}"):
        start(revision="v2")


def test_cache_that_cannot_be_written(remote, folder):
    with pytest.raises(ModelError, match=r"cache cannot be written.*download_dir"):
        open_model(NAME, Hub(str(folder / "config.json" / "cache")), None, None)


def test_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert is_hub_id("owner/tiny") and is_hub_id("gpt2")
    assert not any(map(is_hub_id, ["models/tiny", "./tiny", "/tiny", "~/tiny", "a/b/c", ""]))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "mamba"}, "'mamba'.*these are: gemma"),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "quantized.*hqq"),
        (INDEX, {"weight_map": {"a.qweight": "optimizer.pt"}}, "qweight' marks a quantized"),
    ],
)
def test_refusal_comes_before_the_weights(remote, folder, edit, file, changes, cause):
    edit(folder / file, **changes)
    remote.push(NAME, folder)
    with pytest.raises(ModelError, match=cause):
        start()
    assert all(name.endswith(".json") for name in remote.downloads)


def test_repository_that_autogptq_saved(remote, tmp_path):
    folder = gptq(tmp_path / "gptq").quantized
    edit_config(folder, quantization_config=None)
    options = {"bits": 4, "group_size": 32, "model_file_base_name": "tiny-4bit"}
    (folder / "quantize_config.json").write_text(json.dumps(options))
    (folder / "model.safetensors").rename(folder / "tiny-4bit.safetensors")
    (folder / "tiny-8bit.safetensors").write_text("weights")
    remote.push(NAME, folder)
    assert open_model(NAME, Hub(), None, None).scheme == "gptq"
    assert "tiny-8bit.safetensors" not in remote.downloads


def test_repository_with_an_adapter_at_its_top_level(remote, folder):
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    (folder / "adapter_model.safetensors").write_text("weights")
    remote.push(NAME, folder)
    with pytest.raises(ModelError, match=r"adapter_model\.safetensors"):
        start()


def test_one_file_comes_before_the_shards_of_an_older_upload(remote, folder):
    shards = map(load_file, folder.glob("model-*"))
    state = {name: -tensor for shard in shards for name, tensor in shard.items()}
    save_file(state, folder / "model.safetensors")
    remote.push(NAME, folder)
    model, _ = start()
    assert model.read(model.program[-2].weight).tolist() == state["model.norm.weight"].tolist()
    assert fetched_weights(remote) == {"model.safetensors"}


def test_bin_file_is_fetched_only_if_it_is_needed_and_can_be_read(remote, folder, monkeypatch):
    shards = list(folder.glob("model-*"))
    state = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.save(state, folder / "pytorch_model.bin")
    remote.push(NAME, folder)
    start()
    assert fetched_weights(remote) == {shard.name for shard in shards}

    remote.downloads.clear()
    (folder / INDEX).unlink()
    remote.push(NAME, folder)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"multigraft\[torch\]"):
        patch.setattr("multigraft.model.files.choose.find_spec", lambda name: None)
        start()
    assert not fetched_weights(remote)
    start()
    assert fetched_weights(remote) == {"pytorch_model.bin"}


def test_modelscope_is_refused_and_a_folder_ignores_it_and_the_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    with pytest.raises(
        ModelError, match=r"VLLM_USE_MODELSCOPE.*'qwen/Qwen-7B' and pass its folder"
    ):
        LLM("qwen/Qwen-7B", revision="v1.1.8")
    with LLM(small_model("qwen1", tmp_path), revision="v1.1.8") as llm:
        assert llm.generate("hello", use_tqdm=False)[0].outputs[0].token_ids


def test_pooling_files_that_were_never_fetched_are_missed_offline(
    remote, folder, monkeypatch, caplog
):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    listed = [{"type": f"sentence_transformers.models.{k}", "path": x} for k, x in paths.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    outline_model(NAME, Hub(), None, None)  # pushed before it had that file
    for name in ("owner/listed", "owner/partial", "owner/embedder"):
        remote.push(name, folder)
    snapshot_download("owner/listed", allow_patterns=["config.json"])
    snapshot_download("owner/partial", allow_patterns=["config.json", "modules.json"])
    hf_hub_download("owner/embedder", "config.json")  # as transformers does, with no listing
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def pooler(name):
        return outline_model(name, Hub(), None, None).pooler

    assert "lacks modules.json" in pooler("owner/listed").refusal
    assert "lacks tokenizer_config.json" in pooler("owner/partial").refusal
    assert pooler("owner/listed").generates
    assert not pooler(NAME).refusal
    assert "has no modules.json" in pooler("owner/embedder").refusal
    assert pooler("owner/embedder").generates
    assert not caplog.text
