"""The commands take a LoRA in GGUF form, over a GGUF base, as they take its PEFT folder."""

import json
import os
import shutil
import sys

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.cli.main import main
from multigraft.jobs.identity import Identity
from multigraft.server.settings import ServerSettings
from tests.lora.gguf_lora import save_gguf
from tests.lora.trained import QuantizedFamily
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.server.running import serving

BODY = {"prompt": "the cat", "temperature": 0, "max_tokens": 4, "logprobs": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A base, one adapter as `peft`, `one/a.gguf` and `a.gguf`, another, and a cut one."""
    root = tmp_path_factory.mktemp("gguf")
    floats, _ = small_model("llama3", root / "float", hidden_size=64, intermediate_size=96)
    family = QuantizedFamily(convert(floats, root / "base.gguf", "Q8_0"), floats, root)
    (trained := family.train()).path.rename(root / "peft")
    for name in "a.gguf", "one/a.gguf":
        save_gguf(trained.live, floats, root / name)
    save_gguf((other := family.train()).live, floats, root / "b.gguf")
    shutil.rmtree(other.path)
    (root / "cut.gguf").write_bytes((root / "a.gguf").read_bytes()[:-100])
    return root


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multigraft", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().out

    return run


def test_serve(root):
    flags = "--adapter-dir", root, "--lora-modules", f"named={root / 'a.gguf'}"
    flags += "--allow-adapter-updates", "--served-model-name", "base", "--num-threads", 1
    with serving("--model", root / "base.gguf", *flags, "--dtype", "float32") as server:

        def ask(model):
            return server.http.post("/v1/completions", json=BODY | {"model": model})

        def scores(model):
            return ask(model).json()["choices"][0]["logprobs"]["token_logprobs"]

        def update(verb, **fields):
            body = {"lora_name": "new"} | fields
            return server.http.post(f"/v1/{verb}_lora_adapter", json=body).status_code

        listed = {card["id"] for card in server.http.get("/v1/models").json()["data"]}
        assert listed == {"base", "named", "peft", "one", "a.gguf", "b.gguf", "cut.gguf"}
        assert update("load", lora_path=str(root / "one")) == 200
        wanted = pytest.approx(scores("peft"), abs=1e-4)
        assert [scores(name) for name in ("named", "one", "a.gguf", "new")] == [wanted] * 4
        assert update("load", lora_path=str(root / "b.gguf"), load_inplace=True) == 200
        assert scores("new") == scores("b.gguf") != wanted != scores("base")
        assert (update("unload"), ask("new").status_code) == (200, 404)
        for name, said in ("cut.gguf", "is cut short"), ("base.gguf", "is a GGUF model"):
            assert f"{name}: it {said}" in ask(name).text and str(root) not in ask(name).text


def test_check(root, command):
    paths = [root / name for name in ("peft", "a.gguf", "one", "cut.gguf", "base.gguf")]
    code, text = command("check", *paths, "--model", root / "base.gguf", "--json")
    peft, file, folder, cut, model = reports = json.loads(text)
    assert (code, [report["ok"] for report in reports]) == (1, [True] * 3 + [False] * 2)
    for key in "ranks", "targets", "features", "num_values", "quantization":
        assert peft[key] == file[key]
    assert (file["quantization"], file["digest"]) == ("gguf", folder["digest"])
    assert "is cut short" in cut["error"] and "is a GGUF model" in model["error"]
    assert "quantized with gguf" in command("check", paths[1], "--model", paths[-1])[1]
    assert "quantized" not in command("check", paths[1], "--model", root / "float")[1]


def test_a_batch_job_knows_the_file_by_its_content(root, command, tmp_path):
    path = shutil.copy(root / "a.gguf", tmp_path)
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    (tmp_path / "in").write_text(json.dumps(line | {"body": BODY | {"model": "a.gguf"}}))
    flags = "--model", root / "base.gguf", "--adapter-dir", tmp_path, "--num-threads", 1
    assert not command("batch", "-i", tmp_path / "in", "-o", tmp_path / "out", *flags)[0]
    identity = Identity(
        EngineConfig(model=root / "base.gguf"), ServerSettings(adapter_dir=tmp_path)
    )
    assert (digest := identity.adapter("a.gguf")) in (tmp_path / "out").read_text()
    os.utime(path, (1, 1))
    assert identity.adapter("a.gguf") == digest
    shutil.copy(root / "b.gguf", path)
    assert identity.adapter("a.gguf") not in (digest, None)
