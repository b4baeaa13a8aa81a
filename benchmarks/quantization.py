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

import numpy as np
from harness import load
from harness.formats import AT_LOAD, FORMATS, engine_options
from harness.load import MODEL, Workload
from harness.servers import resident_mb
from harness.shape import model_folder
from random_model import TINY, write_model

from multigraft import LLM, SamplingParams
from multigraft.backends.cpu.quantization import stored_bytes
from multigraft.backends.interface import Scores, SequenceInput

TOPICS = ("execmodel", "import", "objects", "exceptions")  # of Python's own reference
LENGTH, TOP_TOKENS = 256, 2048
WORKS = {"single": Workload(1, 1, 1, 32), "prefill": Workload(1, 1, 512, 1, counts_prompts=True)}
OPTIONS = load.NO_SPECULATION | {
    "kv_cache_memory_bytes": 1 << 29,
    "max_model_len": 1024,
    "enable_prefix_caching": False,
}


def scores_of(llm: LLM, texts: list[list[int]]) -> list[Scores]:
    """Ask the back end of an idle engine, since these are too many for `Logprob` objects."""
    scores = []
    for text in texts:
        seq_input = SequenceInput(
            text[:-1], 0, [range(LENGTH // 16)], targets=text[1:], num_target_logprobs=TOP_TOKENS
        )
        scores += llm.engine.backend.run([seq_input])[0].scores
    return scores


def divergence(scores: list[Scores], reference: list[Scores]) -> float:
    """Mean KL. The tokens that are not among the likeliest of both count together, as one.

    That gives about 2% less than the whole vocabulary does, in an eighth of the time.
    """

    def at_position(found: Scores, wanted: Scores) -> float:
        _, *shared = np.intersect1d(found.top_tokens, wanted.top_tokens, return_indices=True)
        q, p = (np.exp(s.top_values)[at] for s, at in zip((found, wanted), shared, strict=True))
        q, p = (np.append(each, max(1 - each.sum(), 1e-6)) for each in (q, p))
        return np.sum(p * np.log(p / q))

    return round(statistics.fmean(map(at_position, scores, reference)), 4)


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
    with LLM(**options, **OPTIONS) as llm:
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
        integers = llm.engine.config.integer_format
        return stored_bytes(model.program, integers, 2, model.quantized) / 1e6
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
        idle_seconds, idle_mb, _ = load_afresh({"model": folder, "tokenizer": args.model})
        idle_mb -= Path(folder, "model.safetensors").stat().st_size // 10**6
    print(json.dumps({"idle_mb": idle_mb, "idle_load_s": round(idle_seconds, 1)}), flush=True)
    baseline = LLM(args.model, **OPTIONS)
    tokenizer = baseline.get_tokenizer()
    texts = [tokenizer.encode(" ".join(topics[topic].split()))[: LENGTH + 1] for topic in TOPICS]
    reference = scores_of(baseline, texts)
    for name, options in by_name.items():
        seconds, resident, peak = load_afresh(options | {"tokenizer": args.model})
        with LLM(**options, **OPTIONS) as llm:
            size, scores = size_mb(llm, name, options["model"]), scores_of(llm, texts)
            row = {
                "format": name,
                "size_mb": round(size, 1),
                "resident": round((resident - idle_mb) / size, 2),
                "peak": round((peak - idle_mb) / size, 2),
                "load_s": round(seconds, 1),
                **speeds(llm, baseline, args.repeat),
                "perplexity": round(np.exp(-np.mean([each.value for each in scores])), 2),
                "kl_from_bf16": divergence(scores, reference),
            }
        if name not in ("int8", "int4"):  # These two exist only on the fast path.
            with LLM(**options, **OPTIONS, dtype="float32") as llm:
                row["kl_from_float32"] = divergence(scores, scores_of(llm, texts))
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
