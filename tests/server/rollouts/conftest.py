"""A server that takes pushes, and an engine in this process for the right answers."""

from functools import cache

import pytest

import multigraft
from multigraft import LLM, SamplingParams
from multigraft.lora.inspect import Inspector
from tests.server.rig import PROMPT, rigged
from tests.server.rollouts.helpers import ARRIVAL_SECONDS, MAX_BYTES


@pytest.fixture(scope="module")
def version(tiny_model, make_adapter):
    return cache(lambda seed: make_adapter(tiny_model, seed=seed))


@pytest.fixture(scope="module")
def local(tiny_model):
    """The digest and the answer of an adapter that no push has touched."""
    inspector = Inspector({"model": str(tiny_model)})
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=8)
    with LLM(tiny_model, num_threads=1) as llm:

        def served(path):
            [output] = llm.generate(PROMPT, params, lora_request=path, use_tqdm=False)
            return inspector.report(str(path)).digest, output.outputs[0].token_ids

        yield cache(served)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("served") / "secret place").mkdir()
    return root


@pytest.fixture(scope="module")
def rig(tiny_model, root):
    flags = ("--adapter-dir", root, "--allow-adapter-updates", "--max-upload-bytes", MAX_BYTES)
    flags += ("--max-adapter-versions", 3)
    with rigged(tiny_model, *flags, ARRIVAL_SECONDS=str(ARRIVAL_SECONDS)) as rig:
        yield rig
        assert "Traceback" not in rig.server.log.read_text()


@pytest.fixture
def push(rig):
    return lambda source, name, **options: multigraft.push(source, name, rig.server.url, **options)
