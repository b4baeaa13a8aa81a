"""Time the host's part of a GPU step, against a driver that does nothing. It needs no GPU.

The real engine serves Llama-3-8B's shape to 256 streaming clients over 64 adapters. Each client
sends a new request when its last one ends. Times are the engine thread's CPU time: "backend" is
`Backend.run`, and "core" is all between two runs. harness/null_driver.py says what is left out.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from time import monotonic

import numpy as np
from harness.sparse_llama import Llama, num_values

# PEFT's default targets load quickly, and a step launches the same kernels for any.
LLAMA = Llama(targets=("q_proj", "v_proj"))
CLIENTS, ADAPTERS = 256, 64
PROMPT_TOKENS, OUTPUT_TOKENS = (384, 640), (32, 416)
# About an H100's step. Streams are delivered by the clock, so the engine thread's clock moves by
# just this much in a step, however fast or busy the machine is.
STEP_SECONDS = 0.02
SAMPLED = LLAMA.words[:4096]  # A token's text is looked up once, and a warm server has seen most.
WARM_UP_STEPS = 100
OPTIONS = {"device": "cuda", "max_num_seqs": CLIENTS, "kv_cache_memory_bytes": 44 * 10**9}


def wait_for_clients() -> None:
    """Until all other threads are asleep. On a busy machine, arrivals would otherwise bunch."""
    own, num_quiet = str(threading.get_native_id()), 0
    while num_quiet < 3:
        time.sleep(0.001)
        with suppress(OSError):  # A thread has ended.
            others = [each for each in Path("/proc/self/task").iterdir() if each.name != own]
            is_busy = any(") R " in (each / "stat").read_text() for each in others)
            num_quiet = 0 if is_busy else num_quiet + 1


class StepTimer:
    """Takes the place of `Backend.run`, and holds the engine thread between rounds."""

    def __init__(self, run, counts) -> None:
        self.wanted: SimpleQueue[int] = SimpleQueue()
        self.rounds: SimpleQueue[list[dict]] = SimpleQueue()
        self._run, self._counts = run, counts
        self._steps, self._length = [], 0
        self._left_at = None
        self._thread, self._now = None, monotonic()

    def monotonic(self) -> float:
        return self._now if threading.get_ident() == self._thread else monotonic()

    def __call__(self, batch):
        start = time.thread_time()
        outputs = self._run(batch)
        end = time.thread_time()
        self._length = self._length or self.wanted.get()
        pairs = zip(batch, outputs, strict=True)
        answered = [each for each, output in pairs if not getattr(output, "deferred", False)]
        self._steps.append(
            {
                "core": start - (self._left_at or start),
                "backend": end - start,
                "sequences": len(answered),
                "tokens": sum(len(each.tokens) for each in answered),
                **{name: self._counts.pop(name, 0) for name in ("kernels", "gemms", "replays")},
            }
        )
        if len(self._steps) == self._length:
            self.rounds.put(self._steps)
            self._steps, self._length = [], 0
        self._thread, self._now = threading.get_ident(), self._now + STEP_SECONDS
        wait_for_clients()
        self._left_at = time.thread_time()
        return outputs

    def measure(self, num_steps: int) -> list[dict]:
        self.wanted.put(num_steps)
        return self.rounds.get()


def zeros(weight) -> np.ndarray:
    return np.zeros(weight.shape, np.float16)


def serve(folder: Path, options: dict) -> None:
    """For each number on standard input, run that many steps and print their figures."""
    # An editable install's finder comes before PYTHONPATH, so both workers would run one tree.
    sys.meta_path[:] = [each for each in sys.meta_path if "multigraft" not in each.__module__]
    from harness.null_driver import NullDriver

    from multigraft import AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams

    rng, ids = random.Random(0), map(str, itertools.count())

    async def request(length: int, max_tokens: int, adapter: int) -> None:
        kind = RequestOutputKind.DELTA
        params = SamplingParams(
            temperature=0.8, top_p=0.95, max_tokens=max_tokens, output_kind=kind
        )
        prompt = {"prompt_token_ids": rng.choices(LLAMA.words, k=length)}
        async for output in engine.generate(prompt, params, next(ids), folder / str(adapter)):
            reason = output.outputs[0].finish_reason
        assert reason == "length", reason

    async def client() -> None:
        share = rng.random()  # of its first output, so that requests end at a steady rate at once
        while True:
            max_tokens, share = 1 + int(share * rng.randint(*OUTPUT_TOKENS)), 1
            await request(rng.randint(*PROMPT_TOKENS), max_tokens, rng.randrange(ADAPTERS))

    def answer(timer: StepTimer) -> None:
        timer.measure(WARM_UP_STEPS)
        print(flush=True)
        for line in sys.stdin:
            print(json.dumps(timer.measure(int(line))), flush=True)
        os._exit(0)  # The engine thread is held within a step.

    async def load() -> None:
        for adapter in range(ADAPTERS):
            await request(1, 1, adapter)
        backend = engine.engine.backend
        backend.run = timer = StepTimer(backend.run, driver.counts)
        time.monotonic = timer.monotonic
        threading.Thread(target=answer, args=[timer], daemon=True).start()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    with NullDriver(SAMPLED, 2 * num_values(LLAMA.weights)).installed() as driver:
        from multigraft.backends.cuda import start

        # Reading 16 GB of zeros from the file would take most of the run.
        real_start, start.start = start.start, lambda ops, _, *rest: real_start(ops, zeros, *rest)
        options = OPTIONS | options
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(folder / "model"), **options))
        asyncio.run(load())


def summary(steps: list[dict]) -> dict:
    def column(name: str) -> np.ndarray:
        return np.array([step[name] for step in steps])

    def ms(seconds: np.ndarray) -> dict:
        values = seconds.mean(), *np.percentile(seconds, [50, 99])
        return dict(
            zip(("mean", "median", "p99"), np.round(np.array(values) * 1e3, 2), strict=True)
        )

    means = {
        "sequences": column("sequences"),
        "share_with_prefill": column("tokens") > column("sequences"),
        # A step that was launched ahead has its replay in the step before.
        "share_in_graph": column("gemms") < LLAMA.layers,
        "replays": column("replays"),
        "launches": column("kernels") + column("gemms"),
    }
    return {name: round(values.mean(), 3) for name, values in means.items()} | {
        "core_ms": ms(column("core")),
        "backend_ms": ms(column("backend")),
        "host_ms": ms(column("core") + column("backend")),
    }


def compare(trees: list[Path], folder: Path, args: argparse.Namespace) -> None:
    LLAMA.write_model(folder / "model")
    for number in range(ADAPTERS):
        LLAMA.write_adapter(folder / str(number), number)
    command = [sys.executable, __file__, "--serve", folder, "--options", json.dumps(args.options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = []
        for tree in trees:
            own = {"PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
            worker = stack.enter_context(subprocess.Popen(command, env=os.environ | own, **pipes))
            if not worker.stdout.readline():
                sys.exit(f"the engine of {tree} did not start")
            workers.append((worker, []))
        for _ in range(args.rounds):
            for worker, steps in workers:
                print(args.steps, file=worker.stdin, flush=True)
                steps += json.loads(worker.stdout.readline())
    results = [summary(steps) for _, steps in workers]
    for tree, result in zip(trees, results, strict=True):
        print(json.dumps({"tree": str(tree)} | result))
    if args.against:
        ours, theirs = (result["host_ms"]["mean"] for result in results)
        print(json.dumps({"host time over the other tree's": round(ours / theirs, 3)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, run in alternating rounds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100, help="in a round")
    parser.add_argument("--options", type=json.loads, default={}, help="of LLM, as JSON")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.against and not (args.against / "src/multigraft").is_dir():
        parser.error(f"{args.against} has no src/multigraft")
    if args.serve:
        serve(args.serve, args.options)
        return
    trees = [Path(__file__).resolve().parents[1], *filter(None, [args.against])]
    with tempfile.TemporaryDirectory() as folder:
        compare(trees, Path(folder), args)


if __name__ == "__main__":
    main()
