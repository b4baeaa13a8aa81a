"""Measure what a server can serve, and offer it ten times that. It needs a quiet machine."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.server.running import serving
from tests.soak.folders import NAMES, ROOM
from tests.soak.wire import post

QUEUE, SEATS = 64, 32
FACTOR, KEPT = 10, 0.9
REFUSAL_SECONDS = 0.1  # for 99% of them
_WARM_SECONDS, _SECONDS = 6, 22


def overload(folders, seed):
    picks, vocabulary = random.Random(seed), range(100, folders.shape.config["vocab_size"])
    flags = ("--served-model-name", "base", "--device", "cpu", "--adapter-dir", folders.served)
    flags += ("--max-num-seqs", SEATS, "--max-num-queued-reqs", QUEUE)

    def ask():
        body = {
            "model": picks.choice(NAMES[2::10][:ROOM]),  # which are never rewritten or deleted
            "prompt": picks.choices(vocabulary, k=64),
            "max_tokens": picks.randint(16, 48),
            "temperature": 0,
            "ignore_eos": True,
        }
        start, response = time.monotonic(), post(server, body)
        return response, time.monotonic() - start

    with serving(folders.shape.model, *flags) as server, ThreadPoolExecutor(8 * QUEUE) as pool:
        capacity, usual = _measure(server, pool, [lambda over: _repeat(ask, over)] * QUEUE)
        rate = FACTOR * capacity["requests"]
        flooded, flood = _measure(server, pool, [lambda over: _offer(ask, pool, rate, picks, over)])

    served = f"{capacity['requests']:.1f} requests/s and {capacity['tokens']:.0f} tokens/s"
    yield f"capacity: {served}", all(response.status == 200 for response, _ in usual)
    refusals = [seconds for each, seconds in flood if each.status == 503 and each.retry_after]
    num_other = len(flood) - len(refusals) - sum(each.status == 200 for each, _ in flood)
    offered = len(flood) / (_WARM_SECONDS + _SECONDS) / capacity["requests"]
    text = f"offered {offered:.1f} times that: {len(refusals):,} refused, {num_other} failed"
    yield text, offered > 0.9 * FACTOR and num_other == 0
    median, slow = statistics.median(refusals), statistics.quantiles(refusals, n=100)[-1]
    text = f"a refusal takes {1e3 * median:.1f} ms at the median, {1e3 * slow:.1f} ms at 99%"
    yield text, slow < REFUSAL_SECONDS
    kept = flooded["tokens"] / capacity["tokens"]
    yield f"throughput kept: {kept:.1%}, {flooded['tokens']:.0f} tokens/s", kept >= KEPT


def _measure(server, pool, loads):
    """The server's rates under these loads, and all of their responses."""
    over = threading.Event()
    work = [pool.submit(load, over) for load in loads]
    try:
        time.sleep(_WARM_SECONDS)
        start, before = time.monotonic(), _totals(server)
        time.sleep(_SECONDS)
        seconds, after = time.monotonic() - start, _totals(server)
    finally:
        over.set()
    rates = {name: (after[name] - before[name]) / seconds for name in after}
    return rates, [result for each in work for result in each.result()]


def _totals(server):
    names = {"tokens": "vllm:generation_tokens_total", "requests": "vllm:request_success_total"}
    return {key: server.metric(name) for key, name in names.items()}


def _repeat(ask, over):
    return [ask() for _ in iter(over.is_set, True)]


def _offer(ask, pool, rate, picks, over):
    """Arrivals at random, which do not wait for answers."""
    due, asked = time.monotonic(), []
    while not over.wait(max(due - time.monotonic(), 0)):
        asked.append(pool.submit(ask))
        due += picks.expovariate(rate)
    return [each.result() for each in asked]
