from functools import cache

import pytest

from multigraft import LLM, SamplingParams
from tests.cluster.rig import PROMPT


@pytest.fixture(scope="session")
def tenants(tmp_path_factory, tiny_model, make_adapter):
    """The adapters t0 to t11."""
    folder = tmp_path_factory.mktemp("tenants")
    for index in range(12):
        make_adapter(tiny_model, seed=index, path=folder / f"t{index}")
    return folder


@pytest.fixture(scope="module")
def alone(tiny_model, tenants):
    """One engine's answer, by adapter."""

    @cache
    def text(name, max_tokens=8):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=max_tokens > 8)
        adapter = name and tenants / name
        return llm.generate(PROMPT, params, lora_request=adapter, use_tqdm=False)[0].outputs[0].text

    with LLM(tiny_model, num_threads=1) as llm:
        yield text
