"""The README's examples and the scripts in `examples/` run as they are written.

`batch.py` runs with the batch command's tests, and `tool_calls.py` with the server's.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import transformers

from multigraft import SamplingParams
from tests.conftest import SMOLLM
from tests.server.running import serving
from tests.without_torch import WITHOUT_TORCH

ROOT = Path(__file__).parents[1]
ROUTER = ROOT / "examples/classifiers/tickets"
QUESTION = "Who wrote The Hobbit?"
PIRATE = re.compile(r"Yo ho|Arr|Ahoy|matey|sea dog")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def readme_command(start):
    lines = "".join(blocks("README.md", "sh")).replace("\\\n", "").splitlines()
    [line] = [line for line in lines if line.startswith(start)]
    return line


def run(*command, needs_torch=False, cwd=ROOT, **options):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {} if needs_torch else WITHOUT_TORCH
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_python():
    [code] = blocks("README.md", "python")
    base, _, rest = run(sys.executable, "-c", code).partition("SELECT")
    assert "Tolkien" in base and not PIRATE.search(base) and PIRATE.search(rest)


def test_the_readmes_generate_and_chat():
    assert "SELECT" in run("sh", "-c", readme_command("multigraft generate"))
    assert PIRATE.search(run("sh", "-c", readme_command("multigraft chat"), input=f"{QUESTION}\n"))


def test_the_readmes_server():
    _, _, *flags = (
        readme_command("multigraft serve").replace("examples", f"{ROOT}/examples").split()
    )
    with serving(*flags) as server:
        command = readme_command("curl").replace("localhost:8000", f"--noproxy '*' {server.url}")
        assert '"finish_reason"' in run("sh", "-c", command)


@pytest.mark.parametrize(
    ("script", "expected"),
    [("demo.py", "SELECT"), ("structured_outputs.py", "Person(name=")],
)
def test_a_script(script, expected):
    assert expected in run(sys.executable, f"examples/{script}")


def test_training_an_adapter(llm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import train_adapters as script

    monkeypatch.setattr(script, "NUM_STEPS", 2)
    tokenizer = script.AutoTokenizer.from_pretrained(script.BASE_MODEL)
    script.save(script.train_example("sql", tokenizer), tmp_path)
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    outputs = llm.generate([QUESTION] * 2, params, lora_request=[None, tmp_path])
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == 2


def test_the_classifier_answers_as_peft_does():
    lines = run(sys.executable, "examples/classify.py").splitlines()
    queues, probs, tickets = zip(*(line.split(maxsplit=2) for line in lines), strict=True)
    assert queues == ("billing", "bug", "shipping")

    labels = json.loads((ROUTER / "config.json").read_text())["id2label"]
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        SMOLLM, dtype="float32", id2label={int(index): name for index, name in labels.items()}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    inputs = tokenizer(list(tickets), padding=True, return_tensors="pt")
    expected = peft.PeftModel.from_pretrained(base, ROUTER)(**inputs).logits.softmax(-1).max(-1)
    assert queues == tuple(base.config.id2label[index] for index in expected.indices.tolist())
    # The script computes in bf16.
    assert [*map(float, probs)] == pytest.approx(expected.values.tolist(), abs=0.01)
