"""Print the speed of `mixed` with a JSON schema on every request, over its speed with none."""

import argparse
import asyncio
import statistics
import time

from harness import load
from harness.in_process import run_clients
from harness.make_adapters import ensure_adapters
from harness.shape import Shape

from multigraft import LLM
from multigraft.text.grammar.matcher import Matcher

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "note": {"type": "string"},
    },
    "required": ["name", "age", "role", "note"],
    "additionalProperties": False,
}
# The array is too long to complete, so that both kinds of run make the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}
KINDS = {"plain": {}, "schema": {"structured_outputs": {"json": SCHEMA}}}


def time_matchers() -> list[float]:
    """Return a list that gets the engine thread's CPU time for each call of a matcher."""
    spent = []

    def timed(method):
        def call(*arguments):
            started = time.thread_time()
            result = method(*arguments)
            spent.append(time.thread_time() - started)
            return result

        return call

    for name in ("__init__", "token_filter", "advance"):
        setattr(Matcher, name, timed(getattr(Matcher, name)))
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="runs of each kind")
    repeat, work = parser.parse_args().repeat, load.WORKLOADS["mixed"]
    adapters = ensure_adapters(Shape.of(load.MODEL), work)
    speeds, spent = {name: [] for name in KINDS}, time_matchers()
    with LLM(load.MODEL, device="cpu", **load.NO_SPECULATION) as llm:

        def run(bodies: list[dict], kind: str) -> float:
            bodies = [body | KINDS[kind] for body in bodies]
            return asyncio.run(run_clients(llm, bodies, work.clients, adapters))

        run(load.warm_up_bodies(work), "schema")
        spent.clear()
        # The kinds take turns on one engine, so that a change in the machine's speed hits both.
        for kind in [*KINDS] * repeat:
            speeds[kind].append(load.counted_tokens(work) / run(load.make_bodies(work), kind))
    plain, schema = map(statistics.median, speeds.values())
    print(f"mixed, tokens a second: plain {plain:.0f}, schema {schema:.0f} ({schema / plain:.1%})")
    each = sum(spent) / (repeat * work.requests * work.output_tokens)
    print(f"masks: {1e6 * each:.0f} microseconds of the engine thread's CPU time a token")


if __name__ == "__main__":
    main()
