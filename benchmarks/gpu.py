"""Run random weights of Llama-3-8B's shape through `LLM` on a GPU, and print a Markdown table.

Each result is a share of the card's limit. A card of under 40 GB gets fewer layers. Nothing is
downloaded, and no weights are written.
"""

import argparse
import asyncio
import json
import math
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from harness.gpu_limit import Limit, probe
from harness.load import NO_SPECULATION
from harness.sparse_llama import Llama, num_values

from multigraft import LLM, SamplingParams
from multigraft.engine import backends


@dataclass(frozen=True)
class Sizes:
    llama: Llama
    streams: int = 64
    context: int = 512  # the mean, over the steps that are timed
    few: int = 16  # tokens of output. The steps between these two are timed.
    many: int = 144
    matrix: int = 8192  # for the probe

    @property
    def prompt(self) -> int:
        return self.context - (self.few + self.many) // 2

    @property
    def adapter_bytes(self) -> int:
        return int(1.25 * 2 * self.streams * num_values(self.llama.adapter_weights))

    @property
    def device_bytes(self) -> int:
        cached = self.streams * 2 * self.context * self.llama.layers * 2 * self.llama.kv_width
        step_and_graphs = 3 << 30
        return 2 * (num_values(self.llama.weights) + cached) + self.adapter_bytes + step_and_graphs


TOY = Sizes(Llama(288, 32, 48, 1, 2, 1, 2), streams=2, context=8, few=2, many=5, matrix=64)
TOY_OPTIONS = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**20}
TOY_OPTIONS |= {"adapter_memory_bytes": 2**20}


def sizes_that_fit() -> Sizes:
    free, total = torch.cuda.mem_get_info()
    for layers in (32, 16, 8, 4, 2, 1):
        if (sizes := Sizes(Llama(layers=layers))).device_bytes < min(free, 0.9 * total):
            return sizes
    raise SystemExit(
        f"The GPU has {free >> 20} MiB free, and {sizes.device_bytes >> 20} are needed."
    )


@cache
def noise(length: int) -> np.ndarray:
    normal = np.random.default_rng(0).standard_normal(10**6 + 3, np.float32)
    return np.resize((normal / 64).astype(ml_dtypes.bfloat16).view(np.uint16), length)


def random_matrix(shape: tuple[int, ...], start: int = 0) -> np.ndarray:
    size = math.prod(shape)
    values = noise(1 << (start + size).bit_length())[start : start + size]
    return values.view(ml_dtypes.bfloat16).reshape(shape)


def random_weight(weight) -> np.ndarray:
    return random_matrix(weight.shape) if weight.shape[1:] else np.ones(weight.shape, np.float32)


def start_engine(folder: Path, sizes: Sizes, options: dict) -> tuple[LLM, list[str]]:
    """A GPU multiplies zeros faster than real values, so noise takes the place of the file's."""

    def with_noise(model, *rest, make=backends.make_backend):
        return make(replace(model, read=random_weight), *rest)

    def load_adapter(number: int) -> str:
        shapes = sizes.llama.adapter_weights
        tensors = {name: random_matrix(shape, number) for name, shape in shapes.items()}
        llm.load_adapter(name := f"adapter{number}", (sizes.llama.adapter_config, tensors))
        return name

    sizes.llama.write_model(folder)
    defaults = {"device": "cuda", "adapter_memory_bytes": sizes.adapter_bytes} | NO_SPECULATION
    with mock.patch.object(backends, "make_backend", with_noise):
        llm = LLM(folder, **defaults | options)
    noise.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        return llm, list(pool.map(load_adapter, range(sizes.streams)))


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


@dataclass(frozen=True)
class Workloads:
    """Each gives its tokens a second, and its share of the limit."""

    llm: LLM
    sizes: Sizes
    limit: Limit
    repeat: int

    def decode(self, streams: int, adapters: list[str] | None = None) -> tuple[float, float]:
        sizes = self.sizes
        self._seconds(streams, sizes.prompt, sizes.few, adapters)  # a warm-up
        few, many = (
            self._median(streams, sizes.prompt, count, adapters)
            for count in (sizes.few, sizes.many)
        )
        seconds = (many - few) / (sizes.many - sizes.few)
        least = self.limit.step_seconds(streams, sizes.context, bool(adapters))
        return streams / seconds, least / seconds

    def prefill(self) -> tuple[float, float]:
        streams, length = self.sizes.streams, self.sizes.context
        seconds = self._median(streams, length, 1, None) / streams
        return length / seconds, self.limit.prompt_seconds(length, False) / seconds

    async def arrivals(self, adapters: list[str]) -> tuple[float, float]:
        """Each stream starts a new request when its last one ends. The limit has the prompts too.

        Each stream's first request is a warm-up, of a length that spreads the arrivals.
        """
        sizes, rng, events, ends = self.sizes, random.Random(0), [], []
        wanted = sizes.streams * (2 + 2 * self.repeat)

        async def client(adapter: str) -> None:
            max_tokens = rng.randint(1, sizes.many)
            while len(ends) < wanted:
                prompt = self._prompt(rng.randint(sizes.prompt // 2, sizes.prompt * 3 // 2))
                stream = self.llm.astream(prompt, greedy(max_tokens), lora_request=adapter)
                async with aclosing(stream):
                    async for output in stream:
                        count = len(output.outputs[0].token_ids)
                        events.append((time.perf_counter(), len(prompt), count))
                        prompt = []
                ends.append(time.perf_counter())
                max_tokens = rng.randint(sizes.many // 2, sizes.many * 3 // 2)

        await asyncio.gather(*map(client, adapters))
        start, end = ends[sizes.streams], ends[wanted - 1]
        timed = [(length, count) for when, length, count in events if start < when <= end]
        prompts, tokens = [n for n, _ in timed if n], sum(count for _, count in timed)
        step = self.limit.step_seconds(sizes.streams, sizes.context, True)
        least = sum(self.limit.prompt_seconds(length, True) for length in prompts)
        least += (tokens - len(prompts)) / sizes.streams * step
        return tokens / (end - start), least / (end - start)

    def _prompt(self, length: int) -> list[int]:
        return random.choices(self.sizes.llama.words, k=length)

    def _median(self, *work) -> float:
        return statistics.median(self._seconds(*work) for _ in range(self.repeat))

    def _seconds(self, streams: int, length: int, max_tokens: int, adapters) -> float:
        prompts, params = [self._prompt(length) for _ in range(streams)], greedy(max_tokens)
        start = time.perf_counter()
        outputs = self.llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        seconds = time.perf_counter() - start
        answers = [output.outputs[0].token_ids for output in outputs]
        assert all(len(answer) == max_tokens for answer in answers)
        assert any(map(any, answers)), "every token is 0, as if the weights were"
        return seconds


def print_table(work: Workloads, adapters: list[str]) -> None:
    def row(name: str, figures: tuple[float, float], aim: float, of: float = 0) -> float:
        speed, share = figures
        relative = f" ({share / of:.0%} of the row above)" if of else ""
        goal = f"{aim:.0%}{' of the row above' if of else ''}"
        print(f"| {name} | {speed:,.0f} | {share:.0%}{relative} | {goal} |", flush=True)
        return share

    streams = len(adapters)
    print("| workload | tokens/s | share of the limit | aim on an H100 |\n|---|---|---|---|")
    row("one stream", work.decode(1), 0.75)
    plain = row(f"{streams} streams", work.decode(streams), 0.65)
    steady = row(f"with {streams} adapters", work.decode(streams, adapters), 0.85, plain)
    row("with those, and continuous arrivals", asyncio.run(work.arrivals(adapters)), 0.85, steady)
    row("prefill", work.prefill(), 0.6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--options", type=json.loads, default={}, help="of LLM, as JSON")
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--toy", action="store_true", help="a tiny model, with no GPU")
    args = parser.parse_args()
    if args.toy:
        os.environ["TRITON_INTERPRET"] = "1"
        sizes, place, dtype, options = TOY, "cpu", torch.float16, TOY_OPTIONS | args.options
    elif torch.cuda.is_available():
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        sizes, place, options = sizes_that_fit(), "cuda", args.options
    else:
        raise SystemExit("PyTorch finds no GPU.")
    limit = Limit(sizes.llama, *probe(torch.device(place), dtype, sizes.matrix))
    torch.cuda.empty_cache()
    model = "A toy" if args.toy else f"{sizes.llama.layers} of Llama-3-8B's 32 layers"
    print(
        f"{model}, in {str(dtype).removeprefix('torch.')}, at a context of {sizes.context}. "
        f"{'The CPU' if args.toy else torch.cuda.get_device_name()}: "
        f"{limit.bandwidth / 1e9:,.0f} GB/s and {limit.peak / 1e12:,.0f} TFLOP/s.",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        llm, adapters = start_engine(Path(folder) / "model", sizes, {"dtype": dtype} | options)
        print(f"The engine and its adapters took {time.perf_counter() - start:.0f} s to load.\n")
        with llm:
            print_table(Workloads(llm, sizes, limit, args.repeat), adapters)


if __name__ == "__main__":
    main()
