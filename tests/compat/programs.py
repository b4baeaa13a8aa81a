"""Starts programs as their users would."""

import json
import os
import subprocess
import sys
from pathlib import Path

RUN = (sys.executable, "-m", "multigraft", "run")
CASES = Path(__file__).with_name("cases")


def run(*arguments, command=RUN, env=None, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )


def printed(*arguments, **options):
    """The JSON on the last line that a program prints."""
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
