"""Check the speed of quantized weights against its targets: as ratios to bf16, int4 and llama.cpp.

The servers that are compared take turns, and all but one are stopped at any moment. So a drift in
the machine's speed hits them all, and no idle thread disturbs the one that is timed.
Each workload is shortened to one request a client, of the usual lengths.
"""

import argparse
import json
import os
import statistics
import sys
from contextlib import ExitStack

from harness import load
from harness.formats import LARGER_MODEL, engine_options
from harness.load import WORKLOADS, Workload
from harness.make_adapters import ensure_adapters
from harness.paired import alternate
from harness.peers import llama_cpp_commands
from harness.servers import SERVE, serve_flags, server
from harness.shape import Shape

from multigraft.backends.cpu.backend import instruction_sets

NAMES = ("single", "single-lora", "prefill", "mixed")
# With 32 adapters and their KV cache in each, all five servers would need 24 GB at once.
GROUPS = (("Q4_K_M", "int8"), ("int4", "bitsandbytes"))
OVER_BF16 = {"avx512": 1.5, "avx2": 1.3}  # by the kernels' instruction set
OVER_LLAMA_CPP = {"single": 1.25, "single-lora": 1.25, "prefill": 2.5}
NF4_OVER_INT4 = 0.85
SLICE_SECONDS = 0.1


def target(name: str, weights: str, rival: str, isa: str) -> float | None:
    if rival == "llama.cpp":
        return OVER_LLAMA_CPP[name]
    if weights == "bitsandbytes":
        return NF4_OVER_INT4 if rival == "int4" else None
    return OVER_BF16.get(isa) if name in ("prefill", "mixed") else None


def our_command(shape: Shape, weights: str, works: list[Workload]) -> list:
    """No prompt recurs, and with prefix caching every repeat would commit fresh memory."""
    [adapters] = {ensure_adapters(shape, work) for work in works}
    tokens = max(work.clients * (work.prompt_tokens + work.output_tokens + 16) for work in works)
    size = 2 * tokens * sum(op.kv_values for op in shape.program)
    options = engine_options(shape.model, weights) | {"kv-cache-memory-bytes": size}
    return [*SERVE, *serve_flags(adapters, options), "--no-enable-prefix-caching"]


def time_in_turns(servers: list[tuple[int, int]], work: Workload, repeat: int) -> list[list[float]]:
    """Each server's seconds in each run. A slower one gets longer turns, so all end together."""
    seconds = alternate(servers, work.shortened(16), [SLICE_SECONDS] * len(servers))  # to warm up
    runs = []
    for _ in range(repeat):
        seconds = alternate(servers, work, [SLICE_SECONDS * s / min(seconds) for s in seconds])
        runs.append(seconds)
    return [[*each] for each in zip(*runs, strict=True)]


def report(name: str, work: Workload, seconds: dict[str, list[float]], isa: str) -> bool:
    """Print each ratio. Return whether all reach their targets."""
    pairs = [(weights, "bf16") for weights in seconds if weights not in ("bf16", "llama.cpp")]
    pairs += [p for p in (("Q4_K_M", "llama.cpp"), ("bitsandbytes", "int4")) if {*p} <= {*seconds}]
    all_met = True
    for weights, rival in pairs:
        ratios = [other / own for own, other in zip(seconds[weights], seconds[rival], strict=True)]
        ratio, wanted = statistics.median(ratios), target(name, weights, rival, isa)
        speeds = {
            each: round(load.counted_tokens(work) / statistics.median(seconds[each]), 1)
            for each in (weights, rival)
        }
        row = {"workload": name, "isa": isa, "tok_s": speeds, "ratio": round(ratio, 2)}
        row["ratios"] = [round(each, 2) for each in ratios]
        if wanted:
            row |= {"target": wanted, "met": ratio >= wanted}
            all_met &= ratio >= wanted
        print(json.dumps(row), flush=True)
    return all_met


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    formats = [weights for group in GROUPS for weights in group]
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--model", default=LARGER_MODEL, help="a SmolLM2, by hub id or folder")
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--shorten", type=int, default=1, metavar="N", help="divide the lengths")
    return parser.parse_args()


def main() -> None:
    args, best = parse_arguments(), instruction_sets()[0]
    shape, isa = Shape.of(args.model), os.environ.get("MULTIGRAFT_ISA") or best
    works = {name: WORKLOADS[name].shortened(args.shorten).in_rounds(1) for name in args.workloads}
    results = []

    def start(stack: ExitStack, command: list, title: str) -> tuple[int, int]:
        return stack.enter_context(server(command, log_name=f"{title}.log"))

    for group in filter(None, ([w for w in group if w in args.formats] for group in GROUPS)):
        with ExitStack() as stack:
            titles = ["bf16", *group]
            ours = [start(stack, our_command(shape, w, [*works.values()]), w) for w in titles]
            for name, work in works.items():
                # llama.cpp is built for this processor, so it is no rival of narrower kernels.
                has_rival = "Q4_K_M" in group and isa == best
                commands = llama_cpp_commands(shape, "Q4_K_M", work) if has_rival else []
                with ExitStack() as inner:
                    theirs = [start(inner, each, f"llama-{n}") for n, each in enumerate(commands)]
                    runs = time_in_turns(ours + theirs, work, args.repeat)
                seconds = dict(zip(titles, runs, strict=False))
                if theirs:
                    seconds["llama.cpp"] = min(runs[len(ours) :], key=statistics.median)
                results.append(report(name, work, seconds, isa))
    sys.exit(0 if all(results) else "A target was missed.")


if __name__ == "__main__":
    main()
