"""SmolVLM's published weights, in processes that have no PyTorch."""

import re
import sys

from tests.test_examples import run

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# transformers imports Pillow wherever it finds it, so the program hides it.
ONLY_TEXT = f"""
import sys

sys.modules["PIL"] = None
from multigraft import LLM, SamplingParams
from multigraft.backends.cpu.backend import CpuBackend

loads = []
assert CpuBackend.load_tower
CpuBackend.load_tower = lambda *given: loads.append(given)
with LLM("{SMOLVLM}", device="cpu") as llm:
    question = [{{"role": "user", "content": "What is the capital of France?"}}]
    [output] = llm.chat(question, SamplingParams(temperature=0, max_tokens=8))
assert not loads
print(output.outputs[0].text)
"""


def test_the_example_reads_the_word_that_it_draws():
    word, first, color, second = run(sys.executable, "examples/images.py").splitlines()
    assert "harbor" in word.lower()
    assert "yellow" in color.lower()
    cached = [int(re.match(r"\((\d+) of", line)[1]) for line in (first, second)]
    assert cached[0] == 0 and cached[1] >= 48


def test_text_needs_no_pillow_and_no_tower():
    assert "Paris" in run(sys.executable, "-c", ONLY_TEXT)
