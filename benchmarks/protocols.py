"""Streamed throughput of /v1/responses and /v1/messages, as a share of chat's on one server."""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness.load import MODEL, WORKLOADS, Workload, post
from harness.make_adapters import ensure_adapters
from harness.servers import SERVE, server
from harness.shape import Shape

CHAT = "chat/completions"
# For each route: its fields for the messages and their limit, and its usage's field for the output.
ROUTES = {
    CHAT: ("messages", "max_tokens", "completion_tokens"),
    "responses": ("input", "max_output_tokens", "output_tokens"),
    "messages": ("messages", "max_tokens", "output_tokens"),
}
WORDS = ["time", "year", "way", "day", "man", "thing", "life", "world", "hand", "part"]
TEMPLATE_TOKENS = 30


def send(port: int, route: str, work: Workload, number: int) -> None:
    """Each word is a token. The words are fresh, so the prefix cache holds only the template."""
    messages, limit, counted = ROUTES[route]
    words = random.choices(WORDS, k=max(work.prompt_tokens - TEMPLATE_TOKENS, 1))
    body = {
        "model": f"{work.adapter_prefix}{number % work.adapters}",
        messages: [{"role": "user", "content": " ".join(words)}],
        limit: work.output_tokens,
        "ignore_eos": True,
        "stream": True,
    } | ({"stream_options": {"include_usage": True}} if route == CHAT else {})
    with post(port, body | work.sampling, route) as response:
        *_, line = (line for line in response if b'"usage":{' in line)
    event = json.loads(line.removeprefix(b"data: "))
    if (produced := event.get("response", event)["usage"][counted]) != work.output_tokens:
        raise SystemExit(f"asked /v1/{route} for {work.output_tokens} tokens, got {produced}")


def tokens_a_second(port: int, route: str, work: Workload) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(work.clients) as clients:
        list(clients.map(lambda number: send(port, route, work, number), range(work.requests)))
    return work.requests * work.output_tokens / (time.perf_counter() - start)


def compare(work: Workload, seconds: float) -> dict:
    adapters = ensure_adapters(Shape.of(MODEL), work)
    routes, speeds = [*ROUTES], {route: [] for route in ROUTES}
    with server([*SERVE, MODEL, "--adapter-dir", adapters]) as (port, _):
        for route in routes:
            tokens_a_second(port, route, replace(work, prompt_tokens=1, output_tokens=2))
        deadline = time.monotonic() + seconds
        while not speeds[CHAT] or time.monotonic() < deadline:
            for route in routes:
                speeds[route].append(tokens_a_second(port, route, work))
            routes = [
                *routes[1:],
                routes[0],
            ]  # The order turns, because the machine's speed drifts.
    result = {}
    for route, runs in speeds.items():
        shares = [round(run / chat, 3) for run, chat in zip(runs, speeds[CHAT], strict=True)]
        result[route] = {"tokens_a_second": round(statistics.median(runs), 1)}
        if route != CHAT:
            result[route] |= {"share": statistics.median(shares), "shares": shares}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=70, help="start no round after this")
    parser.add_argument("--shorten", type=int, default=1, help="divide the lengths by this")
    args = parser.parse_args()
    work = WORKLOADS["mixed"].in_rounds(1).shortened(args.shorten)
    print(json.dumps(compare(work, args.seconds)))
