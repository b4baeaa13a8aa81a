"""One server for the tests of the API, and the same model in this process to compare it with."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft import LLM
from tests.engine.rig import until
from tests.server.rig import tokens
from tests.server.running import serving


@pytest.fixture(scope="session")
def api_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("api") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 40}))
    template = folder / "chat_template.jinja"
    variables = "{{ reasoning_effort }}{{ mood }}{{ documents[0].text if documents }}"
    template.write_text(variables + template.read_text())
    return folder


@pytest.fixture(scope="session")
def api_adapters(api_model, make_adapter):
    return {name: make_adapter(api_model, seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="session")
def api(api_model, api_adapters):
    modules = [f"{name}={path}" for name, path in api_adapters.items()]
    flags = ["--served-model-name", "base", "--device", "cpu", "--num-threads", 1]
    with serving(api_model, *flags, "--lora-modules", *modules) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def api_client(api):
    with api.client() as client:
        yield client


@pytest.fixture(scope="session")
def twin(api_model):
    with LLM(api_model, device="cpu", num_threads=1) as llm:
        yield llm


@pytest.fixture
def bystander(api):
    """Streams all through a test. Its answer never changes, and every block comes back."""
    body = {"model": "a", "prompt": "A bystander", "seed": 1, "max_tokens": 8, "stream": True}
    is_over = False

    def ask():
        events = api.http.post("/v1/completions", json=body).text.split("\n\n")[:-2]
        return "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)

    def keep_asking():
        answers = {ask()}
        while not is_over:
            answers.add(ask())
        return answers

    expected = ask()
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(keep_asking)
        yield
        is_over = True
    assert expected
    assert answers.result() | {ask()} == {expected}
    until(lambda: api.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.fixture
def rig(shared):
    """After each test every block is back, and a new request gets its usual answer."""
    usual = tokens(shared.ask())
    yield shared
    shared.until_idle()
    assert tokens(shared.ask()) == usual
    assert "Traceback" not in shared.server.log.read_text()
