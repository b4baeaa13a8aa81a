"""What each format costs in accuracy, memory and time to load, and what it gives in speed.

Memory is above that of a process that serves a tiny model with the same tokenizer, as a ratio to
the file. A format that is made at load has no file, so there the size is that of its weights.
Speeds are also given as ratios to bf16, which runs in turns with the format.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import load
import numpy as np
from formats import AT_LOAD, FORMATS, engine_options
from load import MODEL, Workload
from random_model import TINY, write_model
from servers import resident_mb
from shape import model_folder

from multigraft import LLM, SamplingParams
from multigraft.backends.cpu.quantization import stored_bytes
from multigraft.backends.interface import SequenceInput

TOPICS = ("execmodel", "import", "objects", "exceptions")  # of Python's own reference
LENGTH = 256
WORKS = {"single": Workload(1, 1, 1, 32), "prefill": Workload(1, 1, 512, 1)}
SMALL_CACHE = {"kv_cache_memory_bytes": 1 << 28, "enable_prefix_caching": False}


def logprobs_of(llm: LLM, texts: list[list[int]]) -> np.ndarray:
    """Ask the back end of an idle engine, since whole rows are too many for `Logprob` objects."""
    size = llm.engine.model.spec.vocab_size
    logprobs = np.empty((len(texts), LENGTH, size), np.float32)
    for rows, text in zip(logprobs, texts, strict=True):
        for start in range(0, LENGTH, 32):
            seq_input = SequenceInput(text[start : start + 32], start, range(LENGTH // 16))
            seq_input = seq_input._replace(targets=[0] * 32, num_target_logprobs=size)
            [output] = llm.engine.backend.run([seq_input])
            for row, scores in zip(rows[start:], output.scores, strict=False):
                row[scores.top_tokens] = scores.top_values
    return logprobs


def divergence(logprobs: np.ndarray, reference: np.ndarray) -> float:
    terms = np.exp(reference) * (reference - logprobs)
    return round(float(terms.sum(-1, np.float64).mean()), 4)


def perplexity(logprobs: np.ndarray, texts: list[list[int]]) -> float:
    chosen = np.take_along_axis(logprobs, np.array(texts)[:, 1:, None], -1)
    return round(float(np.exp(-chosen.mean())), 2)


def time_request(llm: LLM, work: Workload) -> float:
    [body], start = load.make_bodies(work), time.perf_counter()
    params = SamplingParams(temperature=0, max_tokens=work.output_tokens, ignore_eos=True)
    llm.generate([body["prompt"]], params, use_tqdm=False)
    return time.perf_counter() - start


def speeds(llm: LLM, baseline: LLM, repeat: int) -> dict[str, float]:
    figures = {}
    for name, work in WORKS.items():
        time_request(llm, work.shortened(2))
        runs = [[time_request(each, work) for each in (llm, baseline)] for _ in range(repeat)]
        seconds = statistics.median(own for own, _ in runs)
        figures[f"{name}_tok_s"] = round(load.counted_tokens(work) / seconds, 1)
        figures[f"{name}_ratio"] = round(statistics.median(other / own for own, other in runs), 2)
    return figures


def load_here(options: dict) -> tuple[float, int, int]:
    start = time.perf_counter()
    with LLM(**options, **SMALL_CACHE) as llm:
        seconds = time.perf_counter() - start
        time_request(llm, Workload(1, 1, 1, 2))
        return seconds, resident_mb("self"), resident_mb("self", "VmHWM")


def load_afresh(options: dict) -> tuple[float, int, int]:
    """A new process's seconds to load, its memory after a request, and its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(load_here, options).result()


def size_mb(llm: LLM, name: str, source: str) -> float:
    model = llm.engine.model
    if name in AT_LOAD:
        return stored_bytes(model.program, name, 2, model.quantized) / 1e6
    paths = [Path(source)] if Path(source).is_file() else model_folder(source).glob("*.safetensors")
    return sum(path.stat().st_size for path in paths) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a SmolLM2, by hub id or folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    args = parser.parse_args()
    by_name = {name: engine_options(args.model, name) for name in args.formats}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), TINY)
        idle_seconds, idle_mb, _ = load_afresh({"model": folder})
    print(json.dumps({"idle_mb": idle_mb, "idle_load_s": round(idle_seconds, 1)}), flush=True)
    baseline = LLM(args.model, **SMALL_CACHE)
    tokenizer = baseline.get_tokenizer()
    texts = [tokenizer.encode(" ".join(topics[topic].split()))[: LENGTH + 1] for topic in TOPICS]
    reference = logprobs_of(baseline, texts)
    for name, options in by_name.items():
        seconds, resident, peak = load_afresh(options)
        with LLM(**options, **SMALL_CACHE) as llm:
            size, logprobs = size_mb(llm, name, options["model"]), logprobs_of(llm, texts)
            row = {
                "format": name,
                "size_mb": round(size, 1),
                "resident": round((resident - idle_mb) / size, 2),
                "peak": round((peak - idle_mb) / size, 2),
                "load_s": round(seconds, 1),
                **speeds(llm, baseline, args.repeat),
                "perplexity": perplexity(logprobs, texts),
                "kl_from_bf16": divergence(logprobs, reference),
            }
        if name not in ("int8", "int4"):  # These two exist only on the fast path.
            with LLM(**options, **SMALL_CACHE, dtype="float32") as llm:
                row["kl_from_float32"] = divergence(logprobs, logprobs_of(llm, texts))
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
