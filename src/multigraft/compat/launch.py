"""What `python -m` runs for vLLM's servers and its batch runner: one of our commands."""

import runpy
import sys

from multigraft.compat.paths import COMMANDS

if __name__ == "__main__":
    sys.argv[1:1] = COMMANDS[str(__spec__.parent)]
    runpy.run_module("multigraft", run_name="__main__")
