"""On random weights of Qwen3.5-0.8B's shape: what a chat's next turn recomputes, and how the
time of a recurrent layer grows with the context."""

import argparse
import json
import random
import statistics
import time
from itertools import pairwise
from pathlib import Path

from harness.load import NO_SPECULATION
from harness.make_adapters import FOLDER
from random_model import ensure_model

from multigraft import LLM, SamplingParams

ANSWER_TOKENS, QUESTION_TOKENS = 32, 32
# Qwen 3.5's template opens an answer with an empty <think> block, which later turns leave out.
OPENING_TOKENS = 4
NUM_ROUNDS = 7


def words(count: int) -> list[int]:
    return random.choices(range(100, 1000), k=count)


def greedy(count: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


def recomputed(llm: LLM, length: int) -> dict:
    """The old tokens that miss the cache, as the template keeps or drops the answer's opening."""
    history, opening = words(length - OPENING_TOKENS - ANSWER_TOKENS), words(OPENING_TOKENS)
    [first] = llm.generate([history + opening], greedy(ANSWER_TOKENS))
    answer, figures = [*first.outputs[0].token_ids], {"chat_tokens": length}
    for name, old in {"dropped": history + answer, "kept": history + opening + answer}.items():
        [turn] = llm.generate([old + words(QUESTION_TOKENS)], greedy(1))
        figures[f"recomputed_if_{name}"] = len(old) - turn.num_cached_tokens
    return figures


def layer_times(llm: LLM, context: int) -> dict:
    """Microseconds a token and a layer, with its MLP. The two contexts take turns."""
    prompts = {length: words(length) for length in (context, 10 * context)}
    steps: dict[int, list[float]] = {length: [] for length in prompts}
    for _ in range(NUM_ROUNDS):
        for length, prompt in prompts.items():
            # A slow reader may get several tokens in one output.
            marks = [
                (time.perf_counter(), len(output.outputs[0].token_ids))
                for output in llm.stream(prompt, greedy(ANSWER_TOKENS))
            ]
            steps[length] += ((b - a) / count for (a, _), (b, count) in pairwise(marks) if count)
    layers = len(llm.engine.model.spec.layers)
    short, long = (statistics.median(each) * 1e6 / layers for each in steps.values())
    return {
        "contexts": [*prompts],
        "layer_us": [round(short), round(long)],
        "ratio": round(long / short, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="which holds the checkpoints")
    parser.add_argument("--chat", type=int, default=4000, help="the chat's tokens; 0 for none")
    parser.add_argument("--context", type=int, default=800, help="the shorter one; 0 for none")
    args = parser.parse_args()
    if args.chat:
        with LLM(str(ensure_model("qwen3.5-0.8b", args.folder)), **NO_SPECULATION) as llm:
            print(json.dumps(recomputed(llm, args.chat)), flush=True)
    if args.context:
        with LLM(str(ensure_model("qwen3.5-recurrent", args.folder)), **NO_SPECULATION) as llm:
            print(json.dumps(layer_times(llm, args.context)), flush=True)


if __name__ == "__main__":
    main()
