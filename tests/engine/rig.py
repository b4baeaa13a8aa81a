"""A real engine whose steps a test can watch, hold and spoil."""

import itertools
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from multigraft import LLM, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 60
NO_DRAFTS = {"speculative_config": {"method": "none"}}  # for a test that counts steps
TINY_BLOCK_BYTES = 16 * 2 * 2 * 32 * 2  # tokens, layers, keys and values, their width, bytes


def greedy(max_tokens=8, **options):
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | options
    )


def tokens(output):
    return output.outputs[0].token_ids


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


_HOLD_LEASE = """
import fcntl, signal, sys
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(file := open(sys.argv[1], "r+b"), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def leased(path):
    """Opening the file hangs, as on a stuck mount, because another process has a write lease."""
    command = [sys.executable, "-I", "-c", _HOLD_LEASE, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


@dataclass(eq=False)
class Weights:
    """An adapter as the back end prepared it, in a form that a weak reference can follow."""

    native: object
    number: int


@dataclass
class Step:
    num_sequences: int
    adapters: set[int]
    num_preemptions: int  # so far


class Rig:
    """Leaving it checks that bystanders were unharmed, a request works, and everything is back."""

    def __init__(self, model, make_adapter=None, **options):
        self.llm = LLM(model, **options)
        self.steps, self.folders = [], []
        self._numbers = itertools.count()
        self.on_step = self.on_load = lambda _: None
        self.backend = self.llm.engine.backend
        self._model, self._make_adapter = model, make_adapter
        self._pool, self._bystanders = ThreadPoolExecutor(64), []
        self._go, self._parked = threading.Event(), threading.Event()
        self._go.set()
        self._live_weights = weakref.WeakSet()
        self._real_run, self.backend.run = self.backend.run, self._run
        self._real_prepare = self.backend.prepare_adapter
        self.backend.prepare_adapter = self._prepare
        self._expected = self._ask_bystander()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self._pool, self.llm:
            if not failure:
                self._check_recovered()

    def adapter(self, seed, **options):
        self.folders.append(self._make_adapter(self._model, seed=seed, **options))
        return self.folders[-1]

    def generate(self, prompts, params=None, adapters=None, **options):
        return self.llm.generate(
            prompts, params or greedy(), lora_request=adapters, use_tqdm=False, **options
        )

    def answer(self, prompt, params=None, adapter=None):
        return tokens(self.generate(prompt, params, adapter)[0])

    @contextmanager
    def held(self):
        """Hold a bystander's step, so that what is done meanwhile reaches the engine at once."""
        wait(self._bystanders, PATIENCE_SECONDS)  # or an earlier one's step would be held
        self._parked.clear()
        self._go.clear()
        try:
            self._bystanders.append(self._pool.submit(self._ask_bystander))
            assert self._parked.wait(PATIENCE_SECONDS)
            yield
        finally:
            self._go.set()

    def start(self, function, *arguments, num_calls=1, **options):
        """While held: call it on a thread, and wait until its requests are in the inbox."""
        commands = self.llm.engine.loop().commands
        wanted = commands.qsize() + num_calls
        future = self._pool.submit(function, *arguments, **options)
        until(lambda: commands.qsize() >= wanted or future.done())
        return future

    def await_bystanders(self):
        for bystander in self._bystanders:
            bystander.result(PATIENCE_SECONDS)

    def _ask_bystander(self):
        return self.generate("A bystander asks", greedy(12, logprobs=1))[0].outputs

    def _check_recovered(self):
        for bystander in self._bystanders:
            assert bystander.result() == self._expected
        stats = self.llm.stats()
        assert (stats.num_running, stats.num_waiting, stats.kv_blocks_used) == (0, 0, 0)
        assert self._ask_bystander() == self._expected
        for folder in self.folders:
            self.llm.load_adapter(str(folder), folder)
        for name in self.llm.list_adapters():
            self.llm.unload_adapter(name)
        until(lambda: self.llm.stats().adapter_bytes_used == 0 and not self._live_weights)

    def _prepare(self, modules):
        self.on_load(modules)
        weights = Weights(self._real_prepare(modules), next(self._numbers))
        self._live_weights.add(weights)
        return weights

    def _run(self, batch):
        if not self._go.is_set():
            self._parked.set()
            self._go.wait()
        adapters = {weights.number for seq_input in batch for weights, _ in seq_input.adapters}
        self.steps.append(Step(len(batch), adapters, self.llm.engine.loop().stats.num_preemptions))
        self.on_step(batch)
        return self._real_run(
            [
                seq_input._replace(
                    adapters=[(each.native, scale) for each, scale in seq_input.adapters]
                )
                for seq_input in batch
            ]
        )
