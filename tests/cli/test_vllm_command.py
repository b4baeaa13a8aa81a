"""The command `vllm`, under `multigraft run` and in an environment like the Docker image's."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.compat.programs import RUN, run
from tests.server.running import serving

ROOT = Path(__file__).parents[2]


def test_a_shell_script_runs_a_batch_with_vllm(tiny_model, tmp_path):
    body = {"model": "tiny", "prompt": "Hi", "max_tokens": 9, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    other = {"custom_id": "b", "url": "/v1/messages", "body": chat | {"temperature": 0}}
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(line)}\n{json.dumps(line | other)}")
    (tmp_path / "vllm").mkdir()  # as in a clone of vLLM
    (tmp_path / "job.sh").write_text(
        'vllm --version && vllm run-batch -i in.jsonl -o out.jsonl --model "$1" -O3 '
        "--served-model-name tiny --override-generation-config.max_new_tokens 2"
    )
    done = run("job.sh", tiny_model, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "0.32.0\n"), done.stderr
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    answers = {record["custom_id"]: record["response"]["body"] for record in records}
    assert answers["a"]["usage"]["completion_tokens"] == 2
    assert (answers["b"]["usage"]["output_tokens"], answers["b"]["stop_reason"]) == (
        2,
        "max_tokens",
    )
    assert not shutil.which("vllm", path=sysconfig.get_path("scripts"))


def test_run_leaves_flags_and_signals_to_the_program():
    assert run("-Xfaulthandler", "-c", "import sys; print(sys.argv[1])", "-h").stdout == "-h\n"
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_run_serves_an_adapter_with_vllms_line(tiny_model, make_adapter, tmp_path):
    folder = make_adapter(tiny_model, path=tmp_path / "sql")
    flags = "--max-model-len", "0.5K", "--kv-cache-dtype", "fp8", "--log-format", "json"
    with serving(folder, *flags, command=(*RUN, "vllm", "serve")) as server:
        cards = server.http.get("/v1/models").json()["data"]
        lines = [*map(json.loads, server.log.read_text().splitlines())]
    assert [card["id"] for card in cards] == [str(tiny_model), "sql"]
    assert cards[0]["max_model_len"] == 512
    assert "--kv-cache-dtype is not used" in str(lines[0])


def test_the_images_environment_answers_to_vllm(tmp_path):
    """The Dockerfile's own script and variables, with this environment's packages."""
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/python*/site-packages")
    (site / "packages.pth").write_text(
        "\n".join([str(ROOT / "src"), *filter(os.path.isdir, sys.path)])
    )
    subprocess.run(["sh", ROOT / "docker/answer-to-vllm.sh", tmp_path], check=True)
    dockerfile = (ROOT / "Dockerfile").read_text().replace("/opt/multigraft", str(tmp_path))
    settings = re.search(r"^ENV (.*)", dockerfile, re.M)[1].replace("$PATH", os.defpath)
    env = dict(each.split("=") for each in settings.split())
    assert env["MULTIGRAFT_HOST"] == "0.0.0.0"
    # A taken port stops the server at once, with an error that names the host.
    env["MULTIGRAFT_HOST"] = "localhost"
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.M)[1])
    for command in entrypoint, ["python3", "-m", "vllm.entrypoints.openai.api_server"]:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            done = run("--model", "any", "--port", taken.getsockname()[1], command=command, env=env)
        assert "localhost" in done.stderr.splitlines()[-1], done.stderr
