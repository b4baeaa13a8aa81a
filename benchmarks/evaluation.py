"""`multigraft.evaluate`: its time against a batched loop over PEFT, and its memory at two sizes."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.load import MODEL, WORKLOADS
from harness.make_adapters import ensure_adapters
from harness.shape import Shape
from harness.texts import TASKS

import multigraft

WORK = WORKLOADS["mixed"]  # Its adapters have rank 16, on every linear layer.
SLICE = 2  # checkpoints. They all cost the same, so PEFT runs one and its time counts for all.
EVALUATE = "import multigraft, sys; multigraft.evaluate(sys.argv[1], sys.argv[2:], use_tqdm=False)"


def checkpoints(count: int) -> list[str]:
    folder = ensure_adapters(Shape.of(MODEL), WORK)
    return [str(folder / f"{WORK.adapter_prefix}{index}") for index in range(count)]


def examples(count: int) -> list[dict]:
    """Random words, so that only the template's default system prompt is shared."""
    words = [word for tasks in TASKS.values() for each in tasks for word in each["prompt"].split()]
    rng = random.Random(0)

    def message(role: str, most: int) -> dict:
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(4, most)))}

    return [{"messages": [message("user", 24), message("assistant", 20)]} for _ in range(count)]


def speed(num_checkpoints: int, num_examples: int) -> dict:
    from harness.peft_peer import PeftLosses

    folders, rows = checkpoints(num_checkpoints), examples(num_examples)
    seconds, losses = {"multigraft": 0.0, "peft": 0.0}, {"multigraft": [], "peft": []}

    def timed(name, work, *arguments, times=1):
        start = time.perf_counter()
        result = work(*arguments)
        seconds[name] += (time.perf_counter() - start) * times
        return result

    def ours(part: list[str]) -> float:
        done = multigraft.evaluate(rows, part, llm=llm, include_base=False, use_tqdm=False)
        if errors := [each.error for each in done.results if each.error]:
            raise SystemExit(errors[0])
        return done.results[0].figures["loss"]

    peer = timed("peft", PeftLosses, MODEL, rows)
    dtype, batch_size = peer.tune()
    ways = {"multigraft": ours, "peft": lambda part: peer.loss(part[0], batch_size)}
    with timed("multigraft", multigraft.LLM, MODEL) as llm:
        # The two ways alternate in going first, because the machine's speed drifts.
        for turn, start in enumerate(range(0, len(folders), SLICE)):
            part = folders[start : start + SLICE]
            for name in sorted(ways, reverse=turn % 2 == 1):
                times = len(part) if name == "peft" else 1
                losses[name].append(timed(name, ways[name], part, times=times))
    gap = max(abs(one - other) for one, other in zip(*losses.values(), strict=True))
    return {
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        "time_ratio": round(seconds["multigraft"] / seconds["peft"], 3),
        "peft": {"dtype": dtype, "batch_size": batch_size},
        "tokens": sum(len(tokens) for tokens, _ in peer.examples),
        "largest_loss_gap": round(gap, 4),
    }


def memory(num_checkpoints: int, num_examples: int) -> dict:
    peaks = {}
    with TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in examples(num_examples)))
        for count in (2, num_checkpoints):
            process = subprocess.Popen([sys.executable, "-c", EVALUATE, data, *checkpoints(count)])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("the evaluation failed")
            peaks[count] = round(usage.ru_maxrss * 1024 / 1e6)
    return {"peak_mb_by_checkpoints": peaks}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--checkpoints", type=int, default=20)
    parser.add_argument("--examples", type=int, default=200)
    args = parser.parse_args()
    measure = speed if args.what == "speed" else memory
    print(json.dumps(measure(args.checkpoints, args.examples)))
