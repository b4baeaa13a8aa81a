"""Pushes and rollbacks on a real server."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import multigraft
from multigraft.cli.main import main
from multigraft.entrypoints.rollouts.client import RolloutClient
from multigraft.entrypoints.rollouts.files import File
from multigraft.errors import AdapterError, ServerError
from multigraft.server.rollouts.form import MAX_FILES
from multigraft.server.rollouts.uploads import MAX_UPLOADS
from tests.lora.gguf_lora import save_gguf
from tests.pooling.files import add_mean_and_dense
from tests.server.adapters.helpers import CONFIG, WEIGHTS, poison, save
from tests.server.rig import refusal, tokens, until
from tests.server.rollouts.helpers import (
    ARRIVAL_SECONDS,
    FORM,
    MAX_BYTES,
    PUSH,
    begun,
    files_of,
    form,
    served,
    uploads,
)


@pytest.fixture
def command(rig, monkeypatch, capsys):
    def run(*arguments):
        words = ["multigraft", *map(str, arguments), "--server", f"{rig.server.url}/v1/"]
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def live(tiny_model):
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_the_commands(rig, command, version, local):
    first, second = (local(version(seed)) for seed in range(2))
    assert command("push", version(0).as_uri(), "--name", "a/b") == (0, f"a/b@{first[0]}\n", "")
    _, out, _ = command("push", "--api-key", "k", version(1), "--name", "a/b", "--json")
    assert (json.loads(out)["digest"], json.loads(out)["previous"]) == (second[0], first[0])
    assert served(rig, "a/b") == second
    assert command("rollback", "a/b")[:2] == (0, f"a/b@{first[0]}\n")
    assert served(rig, "a/b") == first
    rows = [line.split() for line in command("versions", "a/b")[1].splitlines()]
    assert [[row[0], *row[2:]] for row in rows] == [[second[0][:12]], [first[0][:12], "current"]]
    assert command("rollback", "a/b", second[0][:6])[1] == f"a/b@{second[0]}\n"
    assert command("rollback", f"a/b@{first[0][:6]}")[1] == f"a/b@{first[0]}\n"
    assert json.loads(command("versions", "a/b", "--json")[1])[1]["is_current"]
    assert "no version" in command("rollback", "a/b")[0]
    assert "no adapter named 'c'" in command("versions", "c")[0]
    assert "names the base" in command("push", version(0), "--name", "base")[0]
    misspelt = {"lora_name": "a/b", "version": second[0]}
    assert "version" in refusal(rig.http.post("/v1/rollback_lora_adapter", json=misspelt), 400)


def test_curl(rig, version, local):
    parts = [word for name in (CONFIG, WEIGHTS) for word in ("-F", f"file=@{version(2) / name}")]
    url = f"{rig.server.url}{PUSH}?lora_name=curled"
    out = subprocess.check_output(["curl", "-sS", "--noproxy", "*", "-X", "PUT", *parts, url])
    assert served(rig, json.loads(out)["model"]) == local(version(2))


def test_only_what_serving_reads_is_sent(rig, root, push, version, local, tmp_path):
    folder = save(version(0), tmp_path / "checkpoint-5")
    (folder / "additional_chat_templates").mkdir()
    texts = {"chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
    for name in (*texts, "optimizer.pt", "README.md"):
        (folder / name).write_text("{{ messages[0].content }}")
    assert push(folder, "trained").digest == local(folder)[0] != local(version(0))[0]
    stored = {str(path.relative_to(root / "trained")) for path in root.glob("trained/**/*.*")}
    assert stored == {CONFIG, WEIGHTS, *texts}
    (folder / "chat_template.jinja").rename(folder / "chat_template (1).jinja")
    with pytest.raises(AdapterError, match="rename"):
        push(folder, "trained")


def test_a_pickle_goes_as_safetensors(rig, root, push, version, local, tmp_path):
    shutil.copy(version(3) / CONFIG, tmp_path)
    torch.save(load_file(version(3) / WEIGHTS), tmp_path / "adapter_model.bin")
    push(tmp_path, "old")
    assert served(rig, "old") == local(version(3))


def test_torchtunes_copy_goes_as_an_empty_file(root, push, version, tmp_path):
    folder = save(version(0), tmp_path)
    config = json.loads((folder / CONFIG).read_text())
    keys = "r", "lora_alpha", "target_modules", "peft_type"
    (folder / CONFIG).write_text(json.dumps({key: config[key] for key in keys}))
    (folder / "adapter_0.pt").write_bytes(b"a pickle")
    push(folder, "tuned")
    assert (root / "tuned/adapter_model.pt").read_bytes() == b""


def test_the_modules_of_sentence_transformers(push, root, version, local, tmp_path):
    for seed in range(4):
        add_mean_and_dense(folder := shutil.copytree(version(seed), tmp_path / str(seed)), 64)
        digest = push(folder, "sentences").digest
        if not seed:
            first = (root / "sentences").resolve()
    assert digest == local(folder)[0] != local(version(seed))[0]
    assert not first.exists()  # Its subfolders do not keep an old version from being deleted.


def test_a_live_model_and_its_files(rig, push, live, local, tiny_model, tmp_path):
    live.save_pretrained(tmp_path / "saved")
    digest, answer = local(tmp_path / "saved")
    assert served(rig, push(live, "live").model) == (digest, answer)
    file = save_gguf(live, tiny_model, tmp_path / "Some LoRA.gguf")
    assert served(rig, push(file, "converted").model) == (local(file)[0], answer)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.save_pretrained(tmp_path / "saved")
    with_text = local.__wrapped__(tmp_path / "saved")[0]
    assert push(live, "live", tokenizer=tokenizer).digest == with_text != digest

    live.generation_config.eos_token_id = [answer[2]]
    push(live.to(torch.bfloat16).float(), "live")
    assert tokens(rig.ask("live", ignore_eos=False)) == answer[:3]


def test_warnings_come_back_without_paths(push, make_adapter, tiny_model):
    [warning] = push(make_adapter(tiny_model, base_model_name_or_path="x/y"), "doubt").warnings
    assert "x/y" in warning and str(tiny_model.parent) not in warning


def test_bad_uploads_change_nothing(rig, root, push, version, local, make_adapter, tiny_model):
    push(version(0), "kept")
    config, weights = good = files_of(version(1))
    poison(poisoned := make_adapter(tiny_model))
    templates = [(f"additional_chat_templates/{n}.jinja", b"a") for n in range(MAX_FILES)]
    strangers = ["../x", "/x", f"a/{CONFIG}", "adapter_model.bin", "a.zip", "../a.gguf", "\0"]
    strangers += [f"additional_chat_templates/{name}.jinja" for name in ("../a", "*")]
    for content, status, text in [
        (form(good)[:-2], 400, "closing boundary"),
        (form(good)[:-100], 400, "closing boundary"),
        (b"--edge\r\nno header\r\n", 400, "not valid multipart"),
        (form([*good, config]), 400, "twice"),
        (form([*good, ("a.gguf", b"")]), 400, "both"),
        (form([config]), 400, "no weights"),
        (form([weights]), 400, f"no {CONFIG}"),
        (form([*good, ("", b"")]), 400, "no filename"),
        (form([*good, ("adapter_model.pt", b"x")]), 400, "pickle"),
        (form(good + templates), 413, f"{MAX_FILES} files"),
        *((form([*good, (name, b"x")]), 400, "cannot hold the file") for name in strangers),
        (form([config, (WEIGHTS, weights[1][:-4])]), 400, f"kept/{WEIGHTS}"),
        (form([(CONFIG, b"{"), weights]), 400, f"kept/{CONFIG}"),
        (form([*good, ("tokenizer.json", b"{}")]), 400, "tokenizer"),
        (form(files_of(poisoned)), 400, "NaN"),
        (form(files_of(make_adapter(tiny_model, size=0))), 400, "answers as the base"),
        (iter([form([(WEIGHTS, bytes(MAX_BYTES))])]), 413, "--max-upload-bytes"),
    ]:
        headers = FORM | {"Connection": "keep-alive"}
        with type(rig.http)(base_url=rig.server.url, trust_env=False, timeout=60) as http:
            response = http.put(f"{PUSH}?lora_name=kept", content=content, headers=headers)
        message = refusal(response, status)
        assert text in message
        assert not any(word in message for word in ("place", ".uploads", ".../")), message
        assert not uploads(root)
    assert "multipart" in refusal(rig.http.put(f"{PUSH}?lora_name=kept", json={}), 415)
    assert served(rig, "kept") == local(version(0))
    assert len(RolloutClient(rig.server.url, None).versions("kept")) == 1


def test_a_refusal_comes_before_the_body(rig, push, version, tmp_path, monkeypatch):
    for name, size, status in ("..", 9, 400), ("base", 9, 400), ("a", MAX_BYTES + 1, 413):
        with begun(rig, name, size) as connection:
            assert connection.recv(12) == b"HTTP/1.1 %d" % status
    os.truncate(save(version(0), tmp_path) / WEIGHTS, 1 << 34)
    monkeypatch.delattr(File, "chunks")
    with pytest.raises(AdapterError, match="--max-upload-bytes"):
        push(tmp_path, "huge")


def test_a_server_without_the_flag_names_it(api, version):
    with pytest.raises(ServerError, match="--allow-adapter-updates"):
        multigraft.push(version(0), "a", api.url)
    with pytest.raises(ServerError, match="gave 404"):
        multigraft.push(version(0), "a", f"{api.url}/elsewhere")


def test_a_save_during_a_push_gives_no_version(rig, root, push, version, tmp_path, monkeypatch):
    def save_and_read(file, read=File.chunks):
        if file.name == WEIGHTS:
            save(version(1), tmp_path)
        return read(file)

    monkeypatch.setattr(File, "chunks", save_and_read)
    with pytest.raises(AdapterError, match="changed while it was sent"):
        push(save(version(0), tmp_path), "mixed")
    until(lambda: not uploads(root))
    refusal(rig.ask("mixed"), 404)


def test_slow_and_abandoned_uploads(rig, root, push, version, local):
    push(version(0), "slow")
    content = form(files_of(version(1)))
    with ExitStack() as stack:
        with rig.pulled("hurry"):
            first = stack.enter_context(begun(rig, "slow", len(content), content[:-999]))
            until(lambda: uploads(root))
        others = [
            stack.enter_context(begun(rig, "slow", len(content), content[:-999]))
            for _ in range(MAX_UPLOADS - 1)
        ]
        until(lambda: len(uploads(root)) == MAX_UPLOADS)
        full = rig.http.put(f"{PUSH}?lora_name=slow", headers=FORM)
        assert "under way" in refusal(full, 503)
        for connection in others:
            connection.close()
        until(lambda: len(uploads(root)) == 1)
        assert served(rig, "slow") == local(version(0))
        time.sleep(1.2 * ARRIVAL_SECONDS)  # Any other request would be dropped by now.
        first.sendall(content[-999:])
        assert first.recv(12) == b"HTTP/1.1 200"
    assert served(rig, "slow") == local(version(1))
    config, weights = ((root / "slow" / name).stat().st_ctime_ns for name in (CONFIG, WEIGHTS))
    assert config >= weights  # Otherwise the folder would look half saved.
