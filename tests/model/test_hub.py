"""Hub ids, against a cache on disk and a mock hub on the loopback interface."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from multigraft import LLM
from multigraft.errors import ModelError
from multigraft.model.hub import Hub, is_hub_id
from multigraft.model.load import open_model
from tests.model.small import small_model

REFUSALS = {
    "absent": (404, "RepoNotFound", "was not found"),
    "gated": (403, "GatedRepo", "is gated"),
    "stale": (404, "RevisionNotFound", "no revision 'v2'"),
}


def cached(folder, cache, *left_out):
    repository, commit = cache / "models--owner--tiny", "a" * 40
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(folder, repository / "snapshots" / commit, ignore=ignore)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return Hub(str(cache))


def test_cached_model_opens_offline(folder, tmp_path):
    model = open_model("owner/tiny", cached(folder, tmp_path / "cache"), None, None)
    assert model.program == open_model(str(folder), Hub(), None, None).program


def test_copy_without_weights_is_called_incomplete_offline(folder, tmp_path):
    hub = cached(folder, tmp_path / "cache", "*.safetensors*")
    with pytest.raises(ModelError, match="hub did not answer, and the cached copy is incomplete"):
        open_model("owner/tiny", hub, None, None)


def test_model_that_is_not_cached_is_named_offline(tmp_path):
    with pytest.raises(
        ModelError, match=r"'owner/absent' is not a folder and could not be fetched"
    ):
        open_model("owner/absent", Hub(str(tmp_path)), None, None)


def test_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert is_hub_id("owner/tiny") and is_hub_id("gpt2")
    assert not any(map(is_hub_id, ["models/tiny", "./tiny", "/tiny", "~/tiny", "a/b/c", ""]))


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        found = (refusal for name, refusal in REFUSALS.items() if name in self.path)
        status, code, _ = next(found, REFUSALS["absent"])
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_refusals_of_the_hub_say_what_to_do(tmp_path):
    # The hub's client reads its address on import, so it gets a process of its own.
    script = """
import sys
from multigraft.errors import ModelError
from multigraft.model.hub import Hub
from multigraft.model.load import open_model
for name in sys.argv[1:]:
    try:
        open_model(f"owner/{name}", Hub(token=False), "v2", None)
    except ModelError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, *REFUSALS]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    for line, (name, refusal) in zip(result.stdout.splitlines(), REFUSALS.items(), strict=True):
        assert f"'owner/{name}'" in line and refusal[2] in line


class Shelf(Hub):
    """Stands in for the download alone: copies what is asked for from the folder `download_dir`."""

    def _download(self, source, revision, patterns):
        remote = Path(self.download_dir)
        (local := remote.with_name("fetched")).mkdir(exist_ok=True)
        for path in (path for pattern in patterns for path in remote.glob(pattern)):
            shutil.copy(path, local)
        return local


def fetched_weights(folder):
    names = (path.name for path in folder.with_name("fetched").iterdir())
    return {name for name in names if not name.endswith(".json")}


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "mamba"}, "'mamba'.*these are: gemma"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized.*bfloat16"),
        ("quantize_config.json", {"bits": 4}, "quantize_config.json marks a quantized"),
    ],
)
def test_refusal_comes_before_the_weights(folder, edit, file, changes, cause):
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit(folder / file, **changes)
    with pytest.raises(ModelError, match=cause):
        open_model("owner/tiny", Shelf(str(folder)), None, None)
    assert not fetched_weights(folder)


def test_bin_file_is_fetched_only_if_it_is_needed_and_can_be_read(folder, monkeypatch):
    shards, hub = list(folder.glob("*.safetensors")), Shelf(str(folder))
    state = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.save(state, folder / "pytorch_model.bin")
    open_model("owner/tiny", hub, None, None)
    assert fetched_weights(folder) == {shard.name for shard in shards}

    shutil.rmtree(folder.with_name("fetched"))
    (folder / "model.safetensors.index.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"multigraft\[torch\]"):
        patch.setattr("multigraft.model.load.find_spec", lambda name: None)
        open_model("owner/tiny", hub, None, None)
    assert not fetched_weights(folder)
    open_model("owner/tiny", hub, None, None)
    assert fetched_weights(folder) == {"pytorch_model.bin"}


def test_modelscope_is_refused_and_a_folder_ignores_it_and_the_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    with pytest.raises(
        ModelError, match=r"VLLM_USE_MODELSCOPE.*'qwen/Qwen-7B' and pass its folder"
    ):
        LLM("qwen/Qwen-7B", revision="v1.1.8")
    with LLM(small_model("qwen1", tmp_path), revision="v1.1.8") as llm:
        assert llm.generate("hello", use_tqdm=False)[0].outputs[0].token_ids
