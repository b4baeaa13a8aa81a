"""A GGUF model through each thing that takes a model."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from multigraft import LLM, SamplingParams
from multigraft.cli.main import main
from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.container import open_gguf
from multigraft.model.load import open_model, outline_model
from tests.jobs import rig
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.model.gguf.writing import (
    KEPT,
    save_dequantized,
    split,
    usual_blocks,
    write,
)
from tests.model.mock_hub import mock_hub
from tests.model.quantized.checks import check_model, save_adapter
from tests.server.running import serving
from tests.without_torch import WITHOUT_TORCH

NAME = "owner/tiny-GGUF"
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
CHAT = [{"role": "user", "content": "hello world"}]
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return small_model("mistral", tmp_path_factory.mktemp("llama"), **_SIZES)[0]


@pytest.fixture(scope="module")
def path(llama, tmp_path_factory):
    return convert(llama, tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")


@pytest.fixture(scope="module")
def wanted(path):
    return answer(path)


def answer(model, **options):
    with LLM(model, num_threads=1, max_model_len=64, **options) as llm:
        return llm.chat(CHAT, GREEDY, use_tqdm=False)[0].outputs[0].text


def test_every_type_in_one_model_in_shards(llama, path, tmp_path, caplog):
    file, types = open_gguf(path), iter([*KEPT, "Q3_K", "Q2_K", "Q4_K", "Q6_K"])
    tensors = {name: tensor.read() for name, tensor in file.tensors.items()}
    for seed, (name, values) in enumerate(tensors.items()):
        if values.ndim == 2:
            tensors[name] = usual_blocks(kind := next(types), values.shape, seed), kind
    metadata = {key: value for key, value in file.metadata.items() if "architecture" not in key}
    whole = write(tmp_path / "whole.gguf", tensors, metadata)
    shard = split(whole, tmp_path / "shards" / "m.gguf", split_max_tensors=8)
    dequantized = save_dequantized(llama, whole, tmp_path / "dequantized")
    check_model(shard, dequantized, save_adapter(dequantized, tmp_path / "adapter", std=0.05))
    assert caplog.text.count("has tensors in Q2_K, Q3_K, which the gguf package decodes") == 1


def test_hub_and_its_cache_give_the_files_answer(path, wanted, tmp_path):
    split(path, tmp_path / "release" / "Q8_0" / path.name, split_max_tensors=12)
    (tmp_path / "release" / "tiny-Q4_0.gguf").write_text("another quantization")
    with mock_hub(tmp_path / "cache") as hub:
        hub.push(NAME, tmp_path / "release")
        assert answer(f"{NAME}:q8_0") == answer(NAME) == wanted
        assert hub.downloads == {f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)}
    [link] = (tmp_path / "cache").rglob("*-00002-of-*.gguf")
    assert link.is_symlink() and answer(link) == wanted


def test_tokenizer_and_config_that_are_given_win(llama, path, tmp_path, edit):
    folder = shutil.copytree(llama, tmp_path / "other")
    (folder / "chat_template.jinja").write_text("story {{ messages[0].content }}")
    edit(folder / "config.json", sliding_window=5, max_position_embeddings=77)
    with LLM(path, tokenizer=str(folder), hf_config_path=str(folder), num_threads=1) as llm:
        assert llm.chat(CHAT, GREEDY, use_tqdm=False)[0].prompt == "story hello world"
        assert llm.engine.model.spec == open_model(str(folder), Hub(), None, None).spec
        assert "mmproj files are not read" in llm.engine.model.no_vision


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [
        ("llama", "adapter", "is an adapter; pass its base model"),
        ("clip", "mmproj", r"is a multimodal projector \(mmproj\)"),
        ("clip", "model", r"\(mmproj\)"),
        ("llama", "imatrix", "is an importance matrix"),
        ("rwkv7", "model", "'rwkv7' is not supported; these are: .*llama"),
    ],
)
def test_file_that_is_no_model_of_ours(tmp_path, architecture, kind, cause):
    path = write(tmp_path / "m.gguf", {}, {"general.type": kind}, architecture)
    for source in path, tmp_path:
        with pytest.raises(ModelError, match=f"m.gguf.*{cause}"):
            LLM(source)


def test_model_keeps_its_name_and_not_its_vocabulary(llama, tmp_path):
    more = {"general.name": "Tiny"}
    path = convert(llama, tmp_path / "m.gguf", edit=lambda keys, _: keys.update(more))
    model = outline_model(str(path), Hub(), None, None)
    assert (model.scheme, model.settings["general.name"]) == ("gguf", "Tiny")
    assert b"hello" in path.read_bytes() and b"hello" not in pickle.dumps(model)


def test_server_answers_and_shows_no_path(path, wanted):
    with serving(path, "--served-model-name", "base", "--num-threads", 1) as server:
        [card] = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["root"]) == ("base", "base")
        body = {"messages": CHAT, "temperature": 0, "max_tokens": 4, "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == wanted
        assert f"The model is {path.name!r}" in server.log.read_text()


def test_batch_job_knows_the_model_by_its_shards_alone(llama, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    split(path, Path("a", path.name), split_max_tensors=12)
    shutil.copytree("a", "b")
    Path("b", "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    rig.write(Path("in"), [rig.request("0")])

    def job(model):
        return rig.batch("-i", "in", "-o", "out", "--model", model, "--max-model-len", 64)

    assert job("a:Q8_0") == 0
    before = Path("out").read_bytes()
    assert job("b") == 0 and Path("out").read_bytes() == before
    data = bytearray((last := max(Path("b").glob("*.gguf"))).read_bytes())
    data[-100] ^= 1
    last.write_bytes(data)
    assert "model" in job("b")


def test_check_fits_an_adapter_to_the_file(llama, path, tmp_path, monkeypatch):
    adapter = save_adapter(llama, tmp_path / "adapter")
    line = ["multigraft", "check", str(adapter), "--model", f"{path.parent}:Q8_0"]
    monkeypatch.setattr(sys, "argv", line)
    with pytest.raises(SystemExit) as ending:
        main()
    assert not ending.value.code


def test_gguf_package_is_imported_only_for_a_rare_type(llama, path):
    program = (
        "import sys; from multigraft import LLM\n"
        "for model in sys.argv[1:]: LLM(model, num_threads=1, max_model_len=64)\n"
        "assert 'gguf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, llama, path], check=True, env=WITHOUT_TORCH)
