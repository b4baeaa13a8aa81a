"""SmolVLM's published weights, in processes that have no PyTorch."""

import json
import re
import sys

from tests.test_examples import run

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONLY_TEXT = f"""
import json, sys
from multigraft import LLM, SamplingParams

with LLM("{SMOLVLM}", device="cpu") as llm:
    question = [{{"role": "user", "content": "What is the capital of France?"}}]
    [output] = llm.chat(question, SamplingParams(temperature=0, max_tokens=8))
print(json.dumps([output.outputs[0].text, "PIL" in sys.modules]))
"""


def test_the_example_reads_the_word_that_it_draws():
    word, first, color, second = run(sys.executable, "examples/images.py").splitlines()
    assert "harbor" in word.lower()
    assert "yellow" in color.lower()
    cached = [int(re.match(r"\((\d+) of", line)[1]) for line in (first, second)]
    assert cached[0] == 0 and cached[1] >= 48


def test_text_needs_no_pillow_and_no_tower():
    text, has_pillow = json.loads(run(sys.executable, "-c", ONLY_TEXT))
    assert "Paris" in text and not has_pillow
