"""Run workloads through `LLM`, without HTTP, and print each one's share of the machine's limit."""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path

import ceiling
import load
from load import MODEL, WORKLOADS
from make_adapters import ensure_adapters

from multigraft import LLM, SamplingParams


async def run_clients(llm: LLM, bodies: list[dict], clients: int, adapters: Path) -> float:
    queue = iter(bodies)

    async def client() -> None:
        for body in queue:
            fields = body.keys() & SamplingParams.__annotations__
            params = SamplingParams(**{name: body[name] for name in fields})
            adapter = None if body["model"] == "base" else adapters / body["model"]
            [output] = await llm.agenerate([body["prompt"]], params, lora_request=adapter)
            assert len(output.outputs[0].token_ids) == params.max_tokens

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/multigraft-yardstick")
    parser.add_argument("--options", type=json.loads, default={}, help="of LLM, as JSON")
    parser.add_argument("--repeat", type=int, default=3, help="runs to take the median of")
    args = parser.parse_args()
    bandwidth, peak = ceiling.probe()
    print(json.dumps({"GB_s": round(bandwidth / 1e9, 1), "GFLOP_s": round(peak / 1e9)}))
    for name in args.workloads:
        work, adapters = WORKLOADS[name], args.folder / "adapters"
        ensure_adapters(adapters, work)
        with LLM(MODEL, **args.options) as llm:
            asyncio.run(run_clients(llm, load.warm_up_bodies(work), work.clients, adapters))
            seconds = statistics.median(
                asyncio.run(run_clients(llm, load.make_bodies(work), work.clients, adapters))
                for _ in range(args.repeat)
            )
        share = ceiling.least_seconds(work, bandwidth, peak) / seconds
        tok_s = load.counted_tokens(work) / seconds
        print(json.dumps({"workload": name, "tok_s": round(tok_s, 1), "share": round(share, 2)}))


if __name__ == "__main__":
    main()
