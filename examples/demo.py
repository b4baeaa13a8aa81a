"""Answer a few prompts with the base model and three adapters, all in one batch."""

import shutil
import textwrap
import time
from itertools import zip_longest
from pathlib import Path

from training_data import DEMO_PROMPTS

from multigraft import LLM, SamplingParams

FOLDER = Path(__file__).with_name("adapters")
ADAPTERS = {"base": None} | {name: FOLDER / name for name in ("sql", "json", "pirate")}


def print_side_by_side(texts: list[str]) -> None:
    width = max(shutil.get_terminal_size().columns // len(texts) - 3, 16)
    for row in zip_longest(*(textwrap.wrap(text, width) for text in texts), fillvalue=""):
        print(" | ".join(cell.ljust(width) for cell in row).rstrip())


def main() -> None:
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        start = time.perf_counter()
        outputs = llm.chat(
            [[{"role": "user", "content": prompt}] for prompt in DEMO_PROMPTS for _ in ADAPTERS],
            SamplingParams(temperature=0, max_tokens=48),
            lora_request=[*ADAPTERS.values()] * len(DEMO_PROMPTS),
        )
        seconds = time.perf_counter() - start

    answers = iter(output.outputs[0].text for output in outputs)
    for prompt in DEMO_PROMPTS:
        print(f"\n> {prompt}")
        print_side_by_side([name.upper() for name in ADAPTERS])
        print_side_by_side([next(answers) for _ in ADAPTERS])
    num_tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
    print(f"\n{len(outputs)} answers in one batch, at {num_tokens / seconds:.0f} tokens a second.")


if __name__ == "__main__":
    main()
