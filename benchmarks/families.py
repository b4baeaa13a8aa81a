"""Run workloads on random weights of several families, each against SmolLM2-1.7B's shape.

Two servers are up at a time, and take turns of about a tenth of a second, so a drift in the
machine's speed hits both. A line gives each one's share of its own limit, and their ratio.
"""

import argparse
import json
import statistics
from contextlib import AbstractContextManager
from pathlib import Path

from harness import load, roofline
from harness.load import WORKLOADS, Workload
from harness.make_adapters import FOLDER, ensure_adapters
from harness.paired import alternate
from harness.real_shapes import CONFIGS
from harness.servers import SERVE, resident_mb, server
from harness.shape import Shape
from random_model import ensure_model

BASELINE, SHAPES = "smollm2-1.7b", ["qwen3.5-0.8b", "gemma4-e2b", "qwen3.5-35b-a3b-cut"]
SLICE_SECONDS = 0.1
# This holds `mixed`. A larger cache would fill with old prompts, in memory that the other needs.
BASELINE_CACHE = f"--kv-cache-memory-bytes={2 << 30}"


def sized(work: Workload, args: argparse.Namespace) -> Workload:
    """One request a client takes seconds at these sizes, and later ones only repeat its steps."""
    return work.shortened(args.shorten).in_rounds(None if args.full else 1)


def serve(
    shape: Shape, works: list[Workload], *flags: str
) -> AbstractContextManager[tuple[int, int]]:
    [adapters] = {ensure_adapters(shape, work) for work in works}
    command = [*SERVE, shape.model, "--adapter-dir", adapters, *flags]
    return server(command, log_name=f"{Path(shape.model).name}.log")


def time_pair(
    shapes: list[Shape], servers: list[tuple[int, int]], work: Workload, machine: roofline.Machine
) -> list[float]:
    """Turns are as long as the limits are, so that both runs span the same stretch of time."""
    limits = [roofline.least_seconds(work, shape, machine) for shape in shapes]
    for port, _ in servers:
        load.send_all(work, port, load.warm_up_bodies(work))
    return alternate(servers, work, [SLICE_SECONDS * each / min(limits) for each in limits])


def summary(
    shapes: list[Shape], work: Workload, runs: list[list[float]], machine: roofline.Machine
) -> dict:
    limits = [roofline.least_seconds(work, shape, machine) for shape in shapes]
    seconds = [statistics.median(each) for each in zip(*runs, strict=True)]
    ratios = [limits[0] / own / (limits[1] / baseline) for own, baseline in runs]
    return {
        "tok_s": round(load.counted_tokens(work) / seconds[0], 1),
        "share": round(limits[0] / seconds[0], 3),
        "baseline_tok_s": round(load.counted_tokens(work) / seconds[1], 1),
        "baseline_share": round(limits[1] / seconds[1], 3),
        "ratio": round(statistics.median(ratios), 3),
        "ratios": [round(ratio, 3) for ratio in ratios],
        "GB_s": round(machine.bandwidth / 1e9, 1),
        "GFLOP_s": round(machine.float_peak / 1e9),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=CONFIGS, default=SHAPES)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill", "mixed"]
    )
    parser.add_argument("--folder", type=Path, default=FOLDER, help="which holds the checkpoints")
    parser.add_argument("--full", action="store_true", help="all requests, and not one a client")
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    parser.add_argument(
        "--shorten", type=int, default=1, metavar="N", help="divide lengths, to try the script"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    works = {name: sized(WORKLOADS[name], args) for name in args.workloads}
    baseline = Shape.of(str(ensure_model(BASELINE, args.folder)))
    others = {name: Shape.of(str(ensure_model(name, args.folder))) for name in args.shapes}
    with serve(baseline, [*works.values()], BASELINE_CACHE) as baseline_server:
        for name, shape in others.items():
            with serve(shape, [*works.values()]) as own_server:
                shapes, servers = [shape, baseline], [own_server, baseline_server]
                machine = roofline.Machine.best_of(before := roofline.probe())
                runs = {
                    title: [time_pair(shapes, servers, work, machine) for _ in range(args.repeat)]
                    for title, work in works.items()
                }
                peak_mb = resident_mb(own_server[1], "VmHWM")
                machine = roofline.Machine.best_of(before + roofline.probe())
            for title, work in works.items():
                figures = summary(shapes, work, runs[title], machine) | {"peak_mb": peak_mb}
                print(json.dumps({"shape": name, "workload": title} | figures), flush=True)


if __name__ == "__main__":
    main()
