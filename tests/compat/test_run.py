"""`multigraft run` and `install`: who answers `import vllm`, and in which processes."""

import signal
import sys

import pytest

from tests.compat.programs import printed, run

PYTHON = (sys.executable,)
FAMILY = """
import json, multiprocessing, subprocess, sys

def who():
    import vllm
    return vllm.LLM.__module__

if __name__ == "__main__":
    {first}
    found = []
    for method in ("spawn", "forkserver", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found.append(pool.apply(who))
    child = [sys.executable, "-c", "import vllm; print(vllm.LLM.__module__)"]
    print(json.dumps([*found, subprocess.check_output(child, text=True).strip(), who()]))
"""


@pytest.fixture
def beside_vllm(tmp_path):
    """An environment in which another package is installed as `vllm`."""
    (tmp_path / "packages/vllm").mkdir(parents=True)
    (tmp_path / "packages/vllm/__init__.py").write_text("class LLM: ...")
    (tmp_path / "packages/neighbour.py").write_text("")
    return {"PYTHONPATH": str(tmp_path / "packages")}


def test_importing_multigraft_leaves_a_real_vllm_alone(beside_vllm):
    code = "import multigraft.compat, vllm; print(vllm.LLM.__module__); multigraft.compat.install()"
    done = run("-c", code, command=PYTHON, env=beside_vllm)
    assert done.stdout == "vllm\n"
    assert "vllm is already imported, from " in done.stderr
    assert "multigraft run" in done.stderr


def test_installing_multigraft_adds_no_vllm():
    code = (
        "import multigraft.compat, importlib.metadata as m, importlib.util as u;"
        "print(u.find_spec('vllm'), [*m.distributions(name='vllm')])"
    )
    assert run("-I", "-c", code, command=PYTHON).stdout == "None []\n"


@pytest.mark.parametrize("how", ["run", "install"])
def test_child_processes_get_it_too(beside_vllm, tmp_path, how):
    script = tmp_path / "family.py"
    first = "import neighbour" if how == "run" else "import multigraft; multigraft.compat.install()"
    script.write_text(FAMILY.format(first=first))
    options = {} if how == "run" else {"command": PYTHON}
    assert printed(script, env=beside_vllm, **options) == ["multigraft.compat.llm"] * 5


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_a_program_keeps_its_arguments_its_input_and_its_exit_code(tmp_path, start):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "program.py").write_text(
        "import sys, sibling; print(__name__, sys.argv[1:], input()); sys.exit(7)"
    )
    arguments = ["--help", "--max_model_len", "--enable-lora", "-tp", "--", "-m", "a b", ""]
    done = run(*start, *arguments, cwd=tmp_path, input="typed\n")
    assert (done.returncode, done.stdout) == (7, f"__main__ {arguments} typed\n")


def test_a_program_dies_of_its_own_signal():
    assert run("-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "SCRIPT.py"),
        (["missing.py"], "missing.py"),
        (["-m", "vllm.entrypoints.grpc_server"], "multigraft serve"),
        (["-m", "vllm.entrypoints.openai.run_batch"], "--input-file"),
        (["-m", "vllm.entrypoints.api_server", "-pp", "2"], "set tensor_parallel_size"),
        (["-m", "vllm.entrypoints.api_server", "--mm-encoder-only"], "send the image itself"),
        (["-m", "vllm.entrypoints.api_server", "--enable-prompt-embeds"], "text or token ids"),
    ],
    ids=str,
)
def test_what_cannot_run_says_why(arguments, said):
    done = run(*arguments)
    assert done.returncode
    assert said in done.stderr
    assert "Traceback" not in done.stderr
