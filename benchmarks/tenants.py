"""Time a light tenant's first token beside each flood, and compare two busy tenants' work.

Each case has a new server. All the cases together take about 9 minutes on two cores.
"""

import argparse
import json
import math
import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness import floods
from harness.floods import FLOODS, UNANSWERED, Flood
from harness.load import MODEL, WORKLOADS, post, request
from harness.make_adapters import ensure_adapters
from harness.servers import SERVE, SERVE_SPECULATING, counters, resident_mb, serve_flags, server
from harness.shape import Shape

MAX_FIRST_TOKEN_SECONDS = 1.0  # at the 99th percentile
MAX_SHARE_ERROR = 0.1
QUIET_SECONDS, FLOOD_SECONDS, SHARE_SECONDS = 8, 20, 32
PROBES_A_SECOND = 3
WINDOW = 0.15, 0.9  # in a share's seconds, so that the load is steady at both of its edges
# Each is one token, so with the chat template a probe's prompt has 40.
WORDS, NUM_WORDS = ("red", "green", "house", "river", "bread", "stone", "music", "train"), 23
STREAMED = {"stream": True, "return_token_ids": True, "ignore_eos": True, "temperature": 0}


@dataclass(frozen=True)
class Busy:
    """A tenant's clients. Lengths are from half of these to one and a half times them."""

    clients: int = 32
    prompt_tokens: int = 24
    output_tokens: int = 24
    weight: int = 1


class Work(NamedTuple):
    """Tokens that were computed between two times."""

    start: float
    stop: float
    tokens: int

    def within(self, start: float, stop: float) -> float:
        overlap = max(min(stop, self.stop) - max(start, self.start), 0)
        return self.tokens * overlap / (self.stop - self.start)


SHARES = {
    "equal": (Busy(), Busy()),
    "unequal-clients": (Busy(24), Busy(96)),
    "unequal-shapes": (Busy(4, 192, 2), Busy(48, 8, 64)),
    "weighted": (Busy(weight=3), Busy()),
}
CASES = ["no-flood", *FLOODS, *SHARES]


@contextmanager
def serving(command: tuple, model: str, weights: dict[str, int]) -> Iterator[tuple[int, int]]:
    """A tenant's key is its name."""
    adapters = ensure_adapters(Shape.of(model), WORKLOADS["single-lora"])
    tenants = {
        name: {"keys": [name], "adapters": ["a0"], "weight": weight}
        for name, weight in weights.items()
    }
    with TemporaryDirectory() as folder:
        (path := Path(folder, "tenants.yaml")).write_text(json.dumps({"tenants": tenants}))
        flags = serve_flags(adapters, {"model": model, "tenants": path})
        with server([*command, *flags], log_name="tenants.log") as started:
            yield started


def arrivals(response: HTTPResponse) -> Iterator[int]:
    """The number of tokens in each chunk that has any, as it arrives."""
    for line in response:
        if line.startswith(b"data: {"):
            if "error" in (chunk := json.loads(line[6:])):
                raise SystemExit(f"a request failed: {chunk}")
            if number := sum(len(choice.get("token_ids") or ()) for choice in chunk["choices"]):
                yield number


def probe(port: int) -> tuple[int, float]:
    """Send one short chat. Return its status, and the seconds to its first token."""
    text = " ".join(random.choices(WORDS, k=NUM_WORDS))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    body, start = {"model": "a0", "messages": messages, "max_tokens": 3}, time.monotonic()
    with request(port, body | STREAMED, "chat/completions", "light") as response:
        times = [time.monotonic() - start for _ in arrivals(response)]
        return response.status, min(times, default=math.inf)


def latency(probes: list[tuple[int, float]]) -> dict:
    """The percentile is by nearest rank, so of under 100 probes it is the slowest."""
    seconds = sorted(each for _, each in probes)
    slow = seconds[math.ceil(0.99 * len(seconds)) - 1]
    refused = Counter(status for status, _ in probes if status != 200)
    figures = {"median": statistics.median(seconds), "p99": slow, "max": seconds[-1]}
    return {
        "met": slow <= MAX_FIRST_TOKEN_SECONDS and not refused,
        "first_token_s": {
            name: round(value, 3) if value < math.inf else None for name, value in figures.items()
        },
        "probes": len(probes),
        "refused": refused,
    }


def measure_flood(model: str, flood: Flood | None, seconds: float) -> tuple[dict, list]:
    sending = (b"", b""), 0, seconds, False
    if flood:
        sending = floods.encode(flood, "noisy"), flood.clients, seconds, flood.awaits_answer
    with (
        serving(SERVE_SPECULATING, model, {"light": 1, "noisy": 1}) as (port, pid),
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as flooder,
        ThreadPoolExecutor(256) as light,
    ):
        probe(port)  # to load the adapter
        flooding, started = flooder.submit(floods.send, port, *sending), []
        # No probe waits for another, or a stall of the server would be sampled only once.
        while not started or not flooding.done():
            wait([flooding], random.expovariate(PROBES_A_SECOND))
            started.append(light.submit(probe, port))
        probes, statuses = [each.result() for each in started], flooding.result()
        row, totals = latency(probes), counters(port)
        row |= {
            "flood": statuses,
            "output_tokens": round(totals["vllm:generation_tokens"]),
            "peak_mb": resident_mb(pid, "VmHWM"),
        }
    # A flood that is turned away as invalid has not loaded the server in its way.
    if flood and not flood.is_past_a_limit:
        row["met"] &= statuses.keys() <= {"200", "500", "503", UNANSWERED}
    return row, probes


def keep_busy(port: int, key: str, tenant: Busy, end: float) -> list[Work]:
    """One client. Its first chunk stands for the prompt, and each later one for its own tokens."""
    work = []
    while (last := time.monotonic()) < end:
        prompt, output = (
            random.randint(mean // 2, mean + mean // 2)
            for mean in (tenant.prompt_tokens, tenant.output_tokens)
        )
        body = {"model": "base", "prompt": floods.tokens(prompt), "max_tokens": output}
        with post(port, body | STREAMED, key=key) as response:
            unseen = prompt - 1  # The first output token comes from the prompt's last.
            for number in arrivals(response):
                work.append(Work(last, now := time.monotonic(), unseen + number))
                last, unseen = now, 0
                if now > end:
                    break
    return work


def measure_share(model: str, tenants: tuple[Busy, Busy], seconds: float) -> dict:
    """A prompt or a chunk that spans an edge of the window counts by its time inside."""
    named = dict(zip(("first", "second"), tenants, strict=True))
    weights = {name: tenant.weight for name, tenant in named.items()}
    with (
        serving(SERVE, model, weights) as (port, _),
        ThreadPoolExecutor(sum(tenant.clients for tenant in tenants)) as pool,
    ):
        end = time.monotonic() + seconds
        clients = [
            [pool.submit(keep_busy, port, name, tenant, end) for _ in range(tenant.clients)]
            for name, tenant in named.items()
        ]
        work = [[event for client in own for event in client.result()] for own in clients]

    def computed(start: float, stop: float) -> list[float]:
        return [sum(each.within(start, stop) for each in own) for own in work]

    def ratio(start: float, stop: float) -> float:
        first, second = computed(start, stop)
        return round(first / max(second, 1), 3)

    start, stop = (end - (1 - edge) * seconds for edge in WINDOW)
    middle, found = (start + stop) / 2, ratio(start, stop)
    target = tenants[0].weight / tenants[1].weight
    return {
        "met": target / (1 + MAX_SHARE_ERROR) <= found <= target * (1 + MAX_SHARE_ERROR),
        "ratio": found,
        "target": target,
        "ratio_by_half": [ratio(start, middle), ratio(middle, stop)],
        "computed_tok_s": [round(total / (stop - start)) for total in computed(start, stop)],
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, help="of each case, in place of its own")
    parser.add_argument("--model", default=MODEL, help="one with SmolLM2's tokenizer and context")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    return options


def main() -> None:
    options, flooded, missed = parse_options(), [], []
    # One flood has 2,048 connections, and the servers inherit this limit.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def report(name: str, row: dict) -> None:
        print(json.dumps({"case": name} | row), flush=True)
        missed.extend([] if row["met"] else [name])

    for name in options.cases or CASES:
        if name in SHARES:
            row = measure_share(options.model, SHARES[name], options.seconds or SHARE_SECONDS)
        else:
            flood = FLOODS.get(name)
            seconds = options.seconds or (FLOOD_SECONDS if flood else QUIET_SECONDS)
            row, probes = measure_flood(options.model, flood, seconds)
            flooded += probes if flood else []
        report(name, row)
    if flooded:
        report("all-floods", latency(flooded))
    sys.exit(f"Not met: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
