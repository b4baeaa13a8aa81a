"""The flags of `multigraft serve`."""

import json
import shutil
import socket
import sys

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from multigraft.cli.main import main
from multigraft.server.client import key_digest
from multigraft.server.flags import read_keys
from multigraft.server.http.transport.run import Server
from multigraft.text.chat.template_file import read_template
from tests.server.rig import LEVERS
from tests.server.running import serving

TEMPLATE = "{% for message in messages %}\né {{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny_model, make_adapter, tmp_path_factory):
    """With a command line written for vLLM, and the model left to the folder's adapters."""
    folder = tmp_path_factory.mktemp("serve")
    (folder / "chat.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    (folder / "adapters/a-broken").mkdir(parents=True)
    (folder / "adapters/a-broken/adapter_config.json").write_text("{")
    make_adapter(tiny_model, path=folder / "adapters/found")
    one, two = (make_adapter(tiny_model, seed=n, base_model_name_or_path=None) for n in (1, 2))
    module = json.dumps({"name": "two", "path": str(two), "base_model_name": "tiny"})
    flags = ("--enable-lora", "--lora-modules", f"one={one}", module, "--swap-space", 4, "-tp", 1)
    flags += ("--served_model_name", "tiny", "--served-model-name=alias")
    flags += ("--api-key", "first", "--api-key", "second")
    flags += ("--chat-template", folder / "chat.jinja", "--adapter-dir", folder / "adapters")
    env = {"LEVERS": str(folder), "VLLM_API_KEY": "third"}
    env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
    with serving(*flags, command=LEVERS, env=env) as server:
        yield server


@pytest.fixture
def failure(monkeypatch, tiny_model):
    """Gives the line with which start-up stops."""

    def run(*flags):
        monkeypatch.setattr(Server, "run_until_signal", lambda *_: pytest.fail("it started"))
        arguments = map(str, ("serve", tiny_model, "--port", 0, *flags))
        monkeypatch.setattr(sys, "argv", ["multigraft", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    return run


def test_each_name_is_served(server):
    client = server.client(key="first")
    names = [model.id for model in client.models.list()]
    assert names == ["tiny", "alias", "a-broken", "found", "one", "two"]
    answers = {
        name: client.completions.create(model=name, prompt="Hi", temperature=0).choices[0].text
        for name in {*names} - {"a-broken"}
    }
    assert answers["tiny"] == answers["alias"]
    assert len({*answers.values()}) == 4


def test_keys_guard_all_but_health_metrics_and_the_page(server):
    assert server.client(key="second").models.list().data
    for key in ("third", "firs", "first second", "FIRST"):
        with pytest.raises(openai.AuthenticationError):
            server.client(key=key).models.list()
    for path in ("/health", "/metrics", "/"):
        assert server.http.get(path).status_code == 200
    for path in ("/v1/models", "/version", "/openapi.json", "/health/", "/unknown"):
        assert server.http.get(path).status_code == 401
    for path in ("/v1/completions", "/tokenize", "/v1/load_lora_adapter"):
        assert server.http.post(path, json={}).status_code == 401
    assert "second" not in server.log.read_text().replace(" seconds=", "")


def test_the_template_and_the_environment_take_effect(server):
    def post(path, **fields):
        return server.http.post(path, json=fields, headers={"Authorization": "Bearer first"})

    tokens = post("/tokenize", messages=[{"role": "user", "content": "Hi"}]).json()["tokens"]
    assert post("/detokenize", tokens=tokens).json()["prompt"] == "é Hi\n"
    assert "lora_name" in post("/v1/unload_lora_adapter").json()["error"]["message"]


def test_two_keys_share_no_cached_prefix(server):
    def cached(key, **fields):
        body = {"prompt": [*range(100, 150)], "max_tokens": 1, **fields}
        headers = {"Authorization": f"Bearer {key}"}
        usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("first", "second", "first", "second")] == [0, 0, 48, 48]
    assert cached("second", cache_salt=key_digest(b"first")) == 0
    assert [cached(key, cache_salt="s") for key in ("first", "second", "first")] == [0, 0, 48]


def test_metrics_name_adapters_only_to_a_client_with_the_key(server):
    def scrape(key):
        text = server.http.get("/metrics", headers={"Authorization": f"Bearer {key}"}).text
        samples = [each for f in text_string_to_metric_families(text) for each in f.samples]
        served = sum(each.value for each in samples if "adapter_requests" in each.name)
        return text, served, {each.name for each in samples}

    body = {"model": "found", "prompt": "Hi", "max_tokens": 900, "n": 64, "ignore_eos": True}
    request = {"json": body | {"stream": True}, "headers": {"Authorization": "Bearer first"}}
    with server.http.stream("POST", "/v1/completions", **request):
        (named, *figures), (unnamed, *same_figures) = scrape("second"), scrape("wrong")
    assert 'adapter="found"' in named
    assert 'running_lora_adapters="found"' in named
    assert 'found"' not in unnamed
    assert same_figures == [figures[0], figures[1] - {"vllm:lora_adapter_loaded"}]  # only a name


def test_a_server_with_a_key_takes_any_host(server):
    headers = {"Authorization": "Bearer first", "Host": "llm.example.com"}
    assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_in_the_environment_stops_start_up(failure, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert "VLLM_API_KEY is empty" in failure()
    assert read_keys(["given"]) == ["given"]


@pytest.mark.parametrize(("value", "keys"), [("two words", ["two words"]), ("k\r\n", ["k"])])
def test_the_environment_holds_one_key(monkeypatch, value, keys):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert read_keys([]) == keys


def test_a_bad_module_stops_start_up_with_the_reason(failure, tiny_model, make_adapter, tmp_path):
    good = make_adapter(tiny_model, 32)
    line = failure("--lora-modules", f"big={good}", "--max-lora-rank", 16)
    assert line.startswith("error: --lora-modules big:")
    assert "max_lora_rank" in line
    weights = shutil.copytree(good, tmp_path / "nan") / "adapter_model.safetensors"
    tensors = load_file(weights)
    name = max(tensors)
    save_file(tensors | {name: tensors[name] * torch.nan}, weights)
    module = json.dumps({"name": "nan", "path": str(weights.parent)})
    assert f"{name} holds NaN" in failure("--lora-modules", f"good={good}", module)
    assert "not a folder" in failure("--lora-modules", f"x={tmp_path}/missing")


def test_an_adapter_with_the_bases_name_stops_start_up(failure, tiny_model, make_adapter, tmp_path):
    adapter = make_adapter(tiny_model, path=tmp_path / "owner/name")
    names = ("--served-model-name", "first", "owner/name")
    assert "'owner/name' names both" in failure(*names, "--adapter-dir", tmp_path)
    assert "names the base" in failure(*names, "--lora-modules", f"first={adapter}")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--lora-modules", "/only/a/path"], "NAME=PATH"),
        (["--lora-modules", '{"name": "x"}'], "NAME=PATH"),
        (["--lora-modules", '{"name": 1, "path": "/a"}'], "NAME=PATH"),
        (["--lora-modules", "x=/a", "x=/b"], "'x' twice"),
        (["--api-key", " "], "--api-key"),
        (["--allowed-hosts", "https://example.com"], "no scheme or port"),
        (["--tool-call-parser", "jamba"], "one of hermes, "),
        (["--reasoning_parser=step3"], "one of deepseek_r1, qwen3, "),
        (["--chat-template", "/missing/${NAME}.jinja"], "No such file"),
        (["--chat-template", ""], "cannot be read"),
        (["--chat-template", "ok\n{% for %}"], "not valid Jinja, at line 2"),
    ],
)
def test_a_bad_flag_stops_start_up(failure, flags, reason):
    assert reason in failure(*flags)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(TEMPLATE.encode(each), "not UTF-8") for each in ("utf-16", "cp1252")]
    + [("{{ 1 }}".encode("utf-16-le"), "not UTF-8"), (b"", "no Jinja tag")],
)
def test_a_template_that_would_be_misread_is_refused(failure, tmp_path, content, reason):
    (tmp_path / "chat.jinja").write_bytes(content)
    assert reason in failure("--chat-template", tmp_path / "chat.jinja")


def test_a_template_may_be_its_own_text():
    assert read_template("--chat-template", TEMPLATE * 100) == TEMPLATE * 100


def test_a_port_in_use_stops_start_up(failure):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "change --host or --port" in failure("--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("serve --api-key secret MODEL", "may be the model"),
        ("serve --api_key secret MODEL --port 0", "may be the model"),
        ("serve --port 0 --served-model-name name MODEL", "may be the model"),
        ("batch --served-model-name name MODEL -i in -o out", "may be the model"),
        ("serve --lora-modules name=path MODEL", "NAME=PATH"),
        # A shell variable that is not set leaves no word.
        ("serve --api-key MODEL", "may be the model"),
        ("serve --api-key owner/name", "may be the model"),
        ("serve --api-key owner/name:Q4_K_M", "may be the model"),
        ("serve --api-key ./model.gguf", "may be the model"),
        ("serve --served-model-name MODEL", "may be the model"),
        ("serve --served-model-name owner/name", "may be the model"),
        ("serve --api-key --enable-lora MODEL", "--api-key needs a value"),
        ("serve MODEL --api-key --enforce-eager", "--api-key needs a value"),
        ("serve MODEL --hf-token --api-key=secret", "--hf-token needs a value"),
        ("serve MODEL --swap-space --api-key=secret", "--swap-space needs a value"),
        ("serve --model MODEL --enable-lora true", "different models"),
    ],
)
def test_a_line_that_could_lose_its_model_or_key_is_refused(monkeypatch, tiny_model, line, reason):
    monkeypatch.setattr(Server, "run_until_signal", lambda *_: pytest.fail("it started"))
    words = [str(tiny_model) if word == "MODEL" else word for word in line.split()]
    monkeypatch.setattr(sys, "argv", ["multigraft", *words])
    with pytest.raises(SystemExit) as ending:
        main()
    assert reason in ending.value.code
    assert "secret" not in ending.value.code
