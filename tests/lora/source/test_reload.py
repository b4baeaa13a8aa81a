"""Each way to load a hub adapter again gives its latest commit, or an error."""

import pytest

from multigraft import LLM, LoRARequest, SamplingParams
from multigraft.errors import AdapterError
from multigraft.server.client import Client
from multigraft.server.models import Models
from multigraft.server.settings import ServerSettings
from multigraft.utils.deferred import run
from tests.model.mock_hub import mock_hub

NAME = "owner/name"


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, num_threads=1, kv_cache_memory_bytes=2**20) as llm:
        yield llm


def by_name(llm, _):
    llm.load_adapter("a", NAME)
    return "a"


def by_request(*_):
    return LoRARequest("a", 1, NAME, load_inplace=True)


def as_the_server_does(_, models):
    run(models.load("a", NAME, True))
    return run(models.choose(Client(), "a"))


@pytest.mark.parametrize("reload", [by_name, by_request, as_the_server_does])
def test_a_reload_is_never_stale(tiny, tiny_model, make_adapter, tmp_path, reload):
    def answer(adapter):
        params = SamplingParams(temperature=0, max_tokens=8)
        [output] = tiny.generate("Hello", params, lora_request=adapter, use_tqdm=False)
        return output.outputs[0].token_ids

    old, new = (make_adapter(tiny_model, seed=seed) for seed in (1, 2))
    models = Models(tiny.engine, ServerSettings())
    with mock_hub(tmp_path) as remote:
        remote.push(NAME, old)
        assert answer(reload(tiny, models)) == answer(old) != answer(new)
        remote.push(NAME, new)
        remote.fail(503)
        with pytest.raises(AdapterError, match="HTTP 503"):
            answer(reload(tiny, models))
        remote.fail(None)
        assert answer(reload(tiny, models)) == answer(new)
