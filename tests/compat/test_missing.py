"""The parts of vLLM that are not here: imports succeed, probes get the truth, and uses raise."""

import importlib
import runpy
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

from multigraft.compat.missing import patches
from multigraft.errors import MultigraftError
from tests.compat.programs import CASES
from tests.engine.rig import greedy


@pytest.fixture(autouse=True)
def no_patches(vllm, monkeypatch):
    monkeypatch.setattr(patches, "patched", {})


@pytest.fixture(scope="module")
def plugin(vllm):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CASES)
        module = importlib.import_module("vllm_plugin")
    patches.refuse_patches()
    return module


@pytest.fixture(scope="module")
def llm(vllm, mistral):
    with vllm.LLM(mistral) as llm:
        yield llm


def test_a_librarys_own_code_works(plugin):
    assert (plugin.DEVICE, plugin.ARCHITECTURES, plugin.HAS_OPTION) == ("other", ["Own"], False)
    assert (plugin.double(2), plugin.Parser.name, plugin.Body().request) == (4, "own", None)
    assert plugin.describe(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        plugin.describe(0)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("Linear()", "linear.LinearBase .*load_adapter"),
        ("Config(1)", "vllm.config.VllmConfig"),
        ("forward(1, 2)", "Sampler.forward"),
        ("DEFAULT.clone()", "BeamSearchParams.clone .*cumulative_logprob"),
        ("current_platform.is_cuda()", "is_cuda"),
        ("list(vllm.config.NAMES)", "NAMES"),
        ("1 + envs.VLLM_PORT", "VLLM_PORT"),
        ("envs.VLLM_PORT > 1", "VLLM_PORT"),
    ],
)
def test_a_use_raises(plugin, line, said):
    with pytest.raises(MultigraftError, match=said):
        eval(line, vars(plugin))


def test_a_script_can_decorate_but_not_call(vllm, tmp_path):
    with pytest.raises(MultigraftError, match="run_in_worker"):
        vllm.executor.run_in_worker(greedy)
    (script := tmp_path / "script.py").write_text(
        "from vllm.reasoning import Manager\n@Manager.register_module(\n'a')\ndef f(): return 1"
    )
    assert runpy.run_path(script)["f"]() == 1


def test_a_name_that_is_here_is_real_under_any_path(vllm):
    from vllm.v2.engine import AsyncLLM, SamplingParams

    assert (AsyncLLM, SamplingParams) == (vllm.AsyncLLMEngine, vllm.SamplingParams)


@pytest.mark.parametrize(
    "handler", ["ImportError", "(OSError, ModuleNotFoundError)", "Exception", ""]
)
@pytest.mark.parametrize("module", ["vllm", "vllm.config", "vllm.never.imported"])
def test_an_import_with_a_fallback_takes_it(vllm, tmp_path, handler, module):
    (script := tmp_path / "script.py").write_text(
        "from vllm import Engine\nfrom vllm.config import Engine\n"
        f"try:\n from {module} import Engine\n"
        f"except {handler}:\n from vllm import LLM as Engine"
    )
    assert runpy.run_path(script)["Engine"] is vllm.LLM


@pytest.mark.parametrize(
    "source",
    [
        "try:\n from vllm.a import A\nexcept ImportError:\n from vllm.b import A",
        "try:\n from vllm.c import A\nexcept ImportError:\n raise RuntimeError('upgrade vLLM')",
        "import sys\ntry:\n from vllm.d import A\nexcept ImportError:\n sys.exit('upgrade vLLM')",
        "try:\n from vllm.e import A\n print('work')\nexcept Exception:\n pass",
        "try:\n from vllm.f import A\nexcept KeyError:\n pass",
        "try:\n def f():\n  from vllm.g import A\n  return A\nexcept ImportError:\n pass\nA = f()",
        "import importlib\nA = getattr(importlib.import_module('vllm.h'), 'A')",
    ],
)
def test_an_import_with_no_fallback_succeeds(tmp_path, source):
    (script := tmp_path / "script.py").write_text(source)
    with pytest.raises(MultigraftError, match=r"vllm\.\w\.A is not supported"):
        runpy.run_path(script)["A"]()


def test_probes_get_the_truth_after_an_import(vllm):
    from vllm import BeamSearchParams

    assert not BeamSearchParams
    assert not hasattr(vllm, "BeamSearchParams")
    assert getattr(BeamSearchParams, "clone", None) is None
    assert find_spec("vllm.spec_decode") is find_spec("vllm.attention.ops") is None
    assert find_spec("vllm.lora.request")
    assert not any(finder.find_spec("vllm.spec_decode", []) for finder in sys.meta_path)
    found = None
    with suppress(AttributeError):
        found = vllm.BeamSearchParams
    with suppress(ImportError):
        import vllm.beam_search as found
    assert found is None


@pytest.mark.parametrize(
    "source",
    [
        "from vllm.lora.worker_manager import Manager; Manager._load_adapter = print",
        "import vllm.model_executor.layers.rotary as rotary; rotary.get_rope = print",
        "from vllm.model_executor.models import MODELS; MODELS['MistralForCausalLM'] = print",
        "from vllm import ModelRegistry; ModelRegistry.register_model('MistralForCausalLM', 'a:B')",
    ],
)
def test_no_answer_pretends_to_have_a_patch(llm, tmp_path, monkeypatch, source):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module(tmp_path.name)
    for ask in (
        lambda: llm.generate("a"),
        lambda: llm.chat([{"role": "user", "content": "a"}]),
        lambda: llm.llm_engine.add_request("0", "a", greedy()),
    ):
        with pytest.raises(MultigraftError, match=rf"{tmp_path.name}\.py:1 changes vllm\."):
            ask()


def test_a_patch_can_be_undone(llm):
    from vllm.v1.worker import Worker

    original, Worker.load_model = Worker.load_model, print
    with pytest.raises(MultigraftError, match="load_model"):
        llm.generate("a")
    Worker.load_model = original
    assert llm.generate("a", greedy())[0].finished


@pytest.mark.parametrize(
    "call",
    [
        "vllm.EngineArgs(pooler_config=Part(1))",
        "vllm.EngineArgs(reasoning_config=Part(1))",
        "vllm.SamplingParams(stop=Part(1))",
        "llm.generate(Part(1))",
        "llm.generate('a', prompt_adapter_request=Part(1))",
    ],
)
def test_the_engine_takes_no_placeholder_that_an_import_has_made(llm, tmp_path, monkeypatch, call):
    """As in `uvicorn app:app`, where the engine is made while `app` is imported."""
    (script := tmp_path / f"{tmp_path.name}.py").write_text(
        "import vllm\nfrom vllm.config import Part\nfrom builtins import llm\n"
        f"vllm.EngineArgs(compilation_config=Part(1))\n{call}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.llm", llm, raising=False)
    with pytest.raises(MultigraftError, match=r"vllm\.config\.Part is not supported") as caught:
        importlib.import_module(tmp_path.name)
    lines = [entry.lineno + 1 for entry in caught.traceback if entry.path == script]
    assert lines == [5]  # The harmless option before it is taken.
