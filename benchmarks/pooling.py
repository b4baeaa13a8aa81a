"""Time 32 classifiers against `prefill` and PEFT's mixed batches, and activated against plain LoRA.

Needs torch and peft.
"""

import argparse
import functools
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import load
from harness.load import MODEL, WORKLOADS, Workload
from harness.make_adapters import FOLDER, write_adapter
from harness.peft_peer import DTYPES, PeftClassifiers
from harness.servers import SERVE, server
from harness.shape import Shape
from transformers import AutoTokenizer

CLASSIFY = Workload(32, 64, 128, 0, "a", 32, counts_prompts=True)
CHECKS = Workload(10, 10, 1500, 1, "a", 10)
NUM_LABELS = 8
INVOCATION_TOKENS = 8
MAX_GAP = 0.05  # in a probability, between the server in bf16 and PEFT in float32
ADAPTERS = FOLDER / "adapters-pooling"


def invocation(index: int) -> list[int]:
    """Its ids are above those of the random prompts."""
    return [30000 + index * INVOCATION_TOKENS + at for at in range(INVOCATION_TOKENS)]


def write_adapters(work: Workload, checks: Workload) -> list[Path]:
    """Write those that are missing, and return the classifiers' folders."""
    shape = Shape.of(MODEL)

    def ensure(kind: str, index: int, **options: object) -> Path:
        folder = ADAPTERS / f"{kind}{index}"
        if not (folder / "adapter_config.json").exists():
            write_adapter(folder, shape, work, index, **options)
        return folder

    for index in range(checks.adapters):
        ensure("plain", index)
        ensure("activated", index, invocation=invocation(index))
    return [ensure("classifier", index, num_labels=NUM_LABELS) for index in range(work.adapters)]


@functools.cache
def words() -> list[str]:
    """Words that are one token each, with their leading space."""
    vocabulary = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    return [f" {token[1:]}" for token in vocabulary if re.fullmatch("Ġ[a-z]+", token)]


def make_bodies(work: Workload) -> list[dict]:
    """The texts are fresh, so that no prefix is cached."""
    return [
        {
            "model": f"classifier{number % work.adapters}",
            "input": "".join(random.choices(words(), k=work.prompt_tokens)),
        }
        for number in range(work.requests)
    ]


def classify(port: int, work: Workload, bodies: list[dict]) -> list[list[float]]:
    def send(body: dict) -> list[float]:
        with load.post(port, body, "/classify") as response:
            answer = json.load(response)
        if (counted := answer["usage"]["prompt_tokens"]) != work.prompt_tokens:
            raise SystemExit(f"a text has {counted} tokens, not {work.prompt_tokens}")
        return answer["data"][0]["probs"]

    with ThreadPoolExecutor(work.clients) as clients:
        return list(clients.map(send, bodies))


def tokens_a_second(work: Workload, run: Callable[[list[dict]], object]) -> float:
    bodies, start = make_bodies(work), time.perf_counter()
    run(bodies)
    return load.counted_tokens(work) / (time.perf_counter() - start)


def peft_speed(peft: PeftClassifiers, work: Workload, batch_size: int) -> float:
    return tokens_a_second(work, lambda bodies: peft.classify(bodies, batch_size))


def check_answers(port: int, peft: PeftClassifiers, work: Workload) -> float:
    """Return the largest gap between the two engines' probabilities, over every classifier."""
    bodies = make_bodies(work.in_rounds(1))
    gap = np.abs(np.subtract(classify(port, work, bodies), peft.classify(bodies, work.clients)))
    if not gap.max() <= MAX_GAP:
        raise SystemExit(f"a probability differs from PEFT's by {gap.max():.3f}")
    return round(float(gap.max()), 4)


def tune(peft: PeftClassifiers, work: Workload) -> dict[tuple[str, int], float]:
    """PEFT's speed by dtype and batch size. The largest batch is all of a round's texts."""
    speeds = {}
    for dtype in DTYPES:
        peft.cast(dtype)
        peft.classify(make_bodies(replace(work, requests=1)), 1)
        for size in sorted({max(work.requests // divisor, 1) for divisor in (1, 2, 4, 8)}):
            speeds[dtype, size] = peft_speed(peft, replace(work, requests=size), size)
    return speeds


def time_classifiers(
    port: int, peft: PeftClassifiers, work: Workload, prefill: Workload, rounds: int
) -> dict:
    gap, tuned = check_answers(port, peft, work), tune(peft, work)
    dtype, batch_size = max(tuned, key=tuned.__getitem__)
    peft.cast(dtype)
    runs = {
        "prefill": lambda: load.counted_tokens(prefill) / load.run(prefill, port),
        "classify": lambda: tokens_a_second(work, functools.partial(classify, port, work)),
        "peft": lambda: peft_speed(peft, work, batch_size),
    }
    speeds = {name: [] for name in runs}
    for number in range(rounds):
        # The order turns, because the machine's speed drifts.
        for name in [*runs][:: -1 if number % 2 else 1]:
            speeds[name].append(runs[name]())
    ratios = {
        other: np.divide(speeds["classify"], speeds[other]).round(3).tolist()
        for other in ("prefill", "peft")
    }
    return {
        "tok_s": {name: round(statistics.median(each), 1) for name, each in speeds.items()},
        "ratio_to": {other: statistics.median(each) for other, each in ratios.items()},
        "ratios": ratios,
        "probability_gap": gap,
        "peft_best": f"{dtype} x {batch_size}",
        "peft_tok_s": {f"{name} x {size}": round(each) for (name, size), each in tuned.items()},
    }


def check_seconds(port: int, work: Workload, models: list[str]) -> float:
    """Ask each model at once for one token about a new chat, which ends with its invocation."""
    body = load.make_bodies(work)[0]
    bodies = [
        body | {"model": model, "prompt": body["prompt"] + invocation(index)}
        for index, model in enumerate(models)
    ]
    start = time.perf_counter()
    load.send_all(work, port, bodies)
    return time.perf_counter() - start


def time_checks(port: int, work: Workload) -> dict:
    seconds = {"base": check_seconds(port, work, ["base"])}
    for kind in "activated", "plain":
        models = [f"{kind}{index}" for index in range(work.adapters)]
        check_seconds(port, replace(work, prompt_tokens=1), models)  # loads the adapters
        seconds[kind] = check_seconds(port, work, models)
    return {
        "seconds": {name: round(each, 2) for name, each in seconds.items()},
        "plain_over_activated": round(seconds["plain"] / seconds["activated"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="rounds to take the median of")
    parser.add_argument("--shorten", type=int, default=1, metavar="N", help="divide the lengths")
    parser.add_argument("--clients", type=int, default=CLASSIFY.clients, help="and classifiers")
    args = parser.parse_args()
    work = replace(CLASSIFY, clients=args.clients, adapters=args.clients).in_rounds(2)
    work, prefill, checks = (
        each.shortened(args.shorten) for each in (work, WORKLOADS["prefill"], CHECKS)
    )
    peft = PeftClassifiers(MODEL, write_adapters(work, checks), NUM_LABELS)
    with server([*SERVE, MODEL, "--adapter-dir", ADAPTERS]) as (port, _):
        row = time_classifiers(port, peft, work, prefill, args.repeat)
        print(json.dumps({"workload": "classify"} | row), flush=True)
        print(json.dumps({"workload": "checks"} | time_checks(port, checks)))


if __name__ == "__main__":
    main()
