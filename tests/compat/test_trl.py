"""TRL's `GRPOTrainer`, with multigraft as its sampler."""

import re
import sys
from pathlib import Path

from tests.compat.programs import CASES, OFFLINE, printed, run

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


def test_each_step_samples_from_the_current_policy(mistral, tmp_path):
    """This is under `multigraft run`, where TRL finds a vLLM and imports parts of it."""
    steps = printed(CASES / "through_trl.py", EXAMPLE, mistral, tmp_path, env=OFFLINE)
    assert [step["different_samples"] for step in steps] == [32] * 4
    assert max(step["current"] for step in steps) < 1e-4
    assert min(step["previous"] for step in steps[1:]) > 1e-2


def test_the_examples_reward_rises():
    done = run(EXAMPLE, command=(sys.executable,), env=OFFLINE)
    assert done.returncode == 0, done.stderr
    (before, error), (after, _) = re.findall(r"held-out reward ([\d.]+) \+- ([\d.]+)", done.stdout)
    assert float(after) > float(before) + 2 * float(error)
