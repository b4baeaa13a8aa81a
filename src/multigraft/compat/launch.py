"""What `python -m` runs for vLLM's servers: the command `multigraft serve`."""

import runpy
import sys

from multigraft.compat.paths import SERVERS

if __name__ == "__main__":
    sys.argv[1:1] = ["serve", *SERVERS[str(__spec__.parent)]]
    runpy.run_module("multigraft", run_name="__main__")
