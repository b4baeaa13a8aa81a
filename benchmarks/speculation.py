"""Time whole requests of real text with speculation and without, and check each case's target.

The two servers take turns, and one is stopped while the other runs, so a drift in the machine's
speed hits both. Their answers must be the same tokens.
All the cases together take about 11 minutes on two cores.
"""

import argparse
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import cycle, groupby, islice

from harness.formats import LARGER_MODEL, engine_options
from harness.load import MODEL, SAMPLED, WORKLOADS
from harness.make_adapters import ensure_adapters
from harness.paired import take_turns
from harness.servers import SERVE, SERVE_SPECULATING, counters, serve_flags, server
from harness.shape import Shape
from harness.texts import Answer, ask, chats

SLICE_SECONDS = 0.1
MAX_PROMPT_OVER_ANSWER = 4
NO_LOSS = 0.98
DRAFTED, ACCEPTED = (f"vllm:spec_decode_num_{name}_tokens" for name in ("draft", "accepted"))
Servers = list[tuple[int, int]]


@dataclass(frozen=True)
class Case:
    chats: list[dict]
    target: float
    model: str = LARGER_MODEL
    format: str = "bf16"
    config: dict | None = None  # `speculative_config`; None is the default
    fields: dict = field(default_factory=dict)  # of each request
    clients: int = 1
    repeat: int = 1


EDITING, EXTRACTION, PROSE = map(chats, ("editing", "extraction", "prose"))
# Neighbours that have the same settings share their servers.
CASES = {
    "editing": Case(EDITING, 2.5),
    "extraction": Case(EXTRACTION, 1.7),
    "extraction-schema": Case(chats("extraction", with_schema=True), NO_LOSS),
    "prose": Case(PROSE, NO_LOSS),
    "prose-135m-draft": Case(PROSE, 1.6, config={"model": MODEL}),
    # The adapter is `single-lora`'s: random, of rank 16, and on every projection.
    "adapter-int4-draft": Case(PROSE, 1.3, config={"quantization": "int4"}, fields={"model": "a0"}),
    "q4-prose": Case(PROSE, NO_LOSS, format="Q4_K_M"),
    "q4-sampled": Case(PROSE, NO_LOSS, format="Q4_K_M", fields=SAMPLED),
    "135m-prose": Case(PROSE, NO_LOSS, MODEL, repeat=3),
    "135m-sampled": Case(PROSE, NO_LOSS, MODEL, fields=SAMPLED, repeat=3),
    "135m-batch": Case(EDITING + EXTRACTION + PROSE, NO_LOSS, MODEL, clients=32),
    "135m-batch-sampled": Case(PROSE, NO_LOSS, MODEL, fields=SAMPLED, clients=32),
}


def start_servers(stack: ExitStack, case: Case) -> Servers:
    """The first speculates."""
    options = engine_options(case.model, case.format)
    flags = serve_flags(ensure_adapters(Shape.of(case.model), WORKLOADS["single-lora"]), options)
    config = [f"--speculative-config={json.dumps(case.config)}"] if case.config else []
    commands = {"on": [*SERVE_SPECULATING, *flags, *config], "off": [*SERVE, *flags]}
    return [
        stack.enter_context(server(command, log_name=f"speculation-{name}.log"))
        for name, command in commands.items()
    ]


def time_requests(
    servers: Servers, case: Case, bodies: list[dict]
) -> tuple[list[float], list[Answer]]:
    def ask_all(port: int) -> list[Answer]:
        with ThreadPoolExecutor(case.clients) as clients:
            return list(clients.map(lambda body: ask(port, body), bodies))

    # The slower server gets longer turns, so that both end at about the same time.
    slices = [SLICE_SECONDS, SLICE_SECONDS * max(case.target, 1)]
    seconds, (answers, plain) = take_turns(servers, ask_all, slices)
    if answers != plain:
        raise SystemExit(f"speculation changed an answer:\n{answers}\n{plain}")
    return seconds, answers


def measure(servers: Servers, case: Case) -> dict:
    count = len(case.chats) if case.clients == 1 else 2 * case.clients
    bodies = [
        chat | {"model": "base", "temperature": 0, "seed": seed} | case.fields
        for seed, chat in enumerate(islice(cycle(case.chats), count))
    ]
    time_requests(servers, case, [bodies[0] | {"max_tokens": 4}])  # to warm up
    # One client's requests are timed singly, so that the servers stay at the same request.
    parts = [[body] for body in bodies] if case.clients == 1 else [bodies]
    before, runs, answers = counters(servers[0][0]), [], []
    for number in range(case.repeat * len(parts)):
        seconds, found = time_requests(servers, case, parts[number % len(parts)])
        runs.append(seconds)
        answers += found
    after = counters(servers[0][0])
    drafted, accepted = (after[name] - before[name] for name in (DRAFTED, ACCEPTED))
    (on, off), tokens = map(sum, zip(*runs, strict=True)), sum(len(a.tokens) for a in answers)
    ratios = [plain / own for own, plain in runs]
    longest = max(answer.prompt_tokens / len(answer.tokens) for answer in answers)
    return {
        "ratio": round(off / on, 3),
        "target": case.target,
        "met": off / on >= case.target and longest <= MAX_PROMPT_OVER_ANSWER,
        "tok_s": {"on": round(tokens / on, 1), "off": round(tokens / off, 1)},
        "tokens_a_step": round(tokens / (tokens - accepted), 2),
        "acceptance": round(accepted / drafted, 2) if drafted else None,
        "ratio_by_prompt": [
            round(statistics.median(ratios[index :: len(parts)]), 2) for index in range(len(parts))
        ],
        "most_prompt_over_answer": round(longest, 1),
        "seconds": round(on + off),
    }


def parse_cases() -> dict[str, Case]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--prompts", type=int, metavar="N", help="only each case's first N")
    overrides = parser.add_argument_group("in place of each case's own")
    overrides.add_argument("--model", help="a SmolLM2, by hub id or folder")
    overrides.add_argument("--format", help="bf16, int4, Q4_K_M, ...")
    overrides.add_argument("--repeat", type=int)
    overrides.add_argument(
        "--config", type=json.loads, help='as JSON; {"method": "none"} shows the noise'
    )
    changes = {name: value for name, value in vars(parser.parse_args()).items() if value}
    names, count = changes.pop("cases", CASES), changes.pop("prompts", None)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    return {
        name: replace(CASES[name], chats=CASES[name].chats[:count], **changes) for name in names
    }


def main() -> None:
    cases, missed = parse_cases(), []

    def settings(name: str) -> tuple:
        return cases[name].model, cases[name].format, cases[name].config

    for _, group in groupby(cases, settings):
        with ExitStack() as stack:
            names = [*group]
            servers = start_servers(stack, cases[names[0]])
            for name in names:
                row = measure(servers, cases[name])
                print(json.dumps({"case": name} | row), flush=True)
                missed += [] if row["met"] else [name]
    sys.exit(f"Not met: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
