import os
import sys
from functools import cache

import pytest

from multigraft import compat
from tests.compat.programs import RUN
from tests.model.small import small_model
from tests.server.running import serving


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a family's small model."""
    return cache(lambda family: small_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def mistral(small):
    return small("mistral")


@pytest.fixture(scope="session")
def adapters(mistral, make_adapter, tmp_path_factory):
    """A folder of two, for the small Mistral."""
    folder = tmp_path_factory.mktemp("adapters")
    make_adapter(mistral, rank=16, seed=1, path=folder / "usual")
    make_adapter(mistral, rank=256, seed=2, path=folder / "large")
    return folder


@pytest.fixture(scope="session")
def openai_server(mistral, adapters):
    with serving(
        *("--model", mistral, "--served-model-name", "base", "--adapter-dir", adapters),
        *("--enable-lora", "--max-lora-rank", 16, "--load-format", "auto", "-pp", 1),
        command=(*RUN, "-m", "vllm.entrypoints.openai.api_server"),
    ) as server:
        yield server


@pytest.fixture(scope="session")
def old_server(mistral, adapters):
    with serving(
        *("--model", mistral, "--lora-modules", f"large={adapters / 'large'}", "--swap-space", 16),
        command=(*RUN, "-m", "vllm.entrypoints.api_server"),
    ) as server:
        yield server


@pytest.fixture(scope="module")
def vllm():
    """The stand-in, in this process and for one module of tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(sys, "meta_path", [*sys.meta_path])
        patch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        compat.install()
        import vllm

        yield vllm
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
