import ast
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from tests.simulation.mutants import ALL_BUGS, NUM_SEEDS
from tests.simulation.simulator import simulate

ROOT = Path(__file__).parents[2]
# A check proves nothing unless the seeds reach what it guards.
REACHED = (
    *("answered", "blended", "cached", "preempted", "preempted for a start", "no adapter room"),
    *(
        "overtaken to the limit for blocks",
        "overtaken to the limit for adapters",
        "newcomer in a full step",
        "yielded its seat",
        "passed an urgent request of another tenant",
        "abort",
        "rewrite",
        "unload",
    ),
    *("broken adapter", "NaN adapter", "no memory for an adapter", "step failed", "NaN row"),
    *("device lost", "closed early", "deferred"),
    *("cached with state", "cached past a window", "snapshot inside a chunk", "snapshot shared"),
    *("accepted from adversary", "accepted from lookup", "accepted from model"),
    *("draft accepted", "draft partly accepted", "draft rejected", "draft withdrawn"),
    *("accepted with state", "accepted past a window", "accepted while running ahead"),
    *("a draft's state was lost", "answer ended inside a draft", "speculator raised"),
    "drafted from an earlier answer",
    *("pooled", "cached and pooled", "cached up to an activation"),
    "scored",
    *("chunk ended at an activation", "drafted after an activation"),
    *("stepped while an image was read", "image waited in the queue", "encoding shared"),
    *("crop encoded in several steps", "span passed the budget", "cached into an image"),
    *("drafted after an image", "tower failed to load", "image unreadable", "encoding failed"),
    *("NaN tower", "images' shares"),
    *("tenants' shares", "calls' shares", "calls' shares of two seats"),
    *("long prompt among newcomers", "urgent newcomer"),
)
RARELY_REACHED = "cached with targets", "preempted with targets"  # Few seeds have targets.


@pytest.mark.timeout(900)  # It takes a minute on a quiet machine.
def test_every_seed_holds():
    seen = Counter()
    for seed in range(NUM_SEEDS):
        seen.update(simulate(seed))
    assert min(seen[event] for event in REACHED) >= NUM_SEEDS // 60, seen
    assert min(seen[event] for event in RARELY_REACHED) >= NUM_SEEDS // 180, seen


def test_the_loop_sleeps_on_no_tokens_while_an_image_is_read():
    assert simulate(12354)["preempted"]


def test_an_urgent_request_that_cannot_fit_lets_the_others_finish():
    assert simulate(39227)["answered"]


def test_an_overdue_newcomer_starts_though_its_queue_has_too_many_calls():
    assert simulate(90985)["overtaken to the limit for blocks"]


def test_seeds_replay_in_another_process():
    seen = sum(map(simulate, range(500, 600)), Counter())
    program = (
        "import sys; sys.modules['torch'] = None; import tests.simulation.__main__ as m; m.main()"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program, "--first", "500", "--count", "100"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )
    lines = [line.split(maxsplit=1) for line in printed.splitlines()[:-1]]
    assert Counter({event: int(count.replace(",", "")) for count, event in lines}) == seen


@pytest.mark.parametrize("bug", ALL_BUGS, ids=lambda bug: bug.name)
def test_each_planted_bug_applies_however_the_source_is_formatted(bug):
    source, narrow = _layouts(bug.path)
    assert narrow != source
    planted = bug.plant(source)
    assert _code(bug.plant(narrow)) == _code(planted) != _code(source)


@cache
def _layouts(path):
    source = (ROOT / "src/multigraft" / path).read_text()
    return source, subprocess.check_output(
        [Path(sys.executable).with_name("ruff"), "format", "--line-length", "30", "-"],
        input=source,
        text=True,
    )


@cache
def _code(source):
    """Drop the layout, including that of docstrings."""
    return "".join(ast.unparse(ast.parse(source)).split())
