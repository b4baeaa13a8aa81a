"""`multigraft run`"""

import os
import sys
from typing import Annotated

import typer

from multigraft import compat

# All that follows the script or the module is the program's own.
SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    arguments: Annotated[list[str], typer.Argument(metavar="SCRIPT.py | -m MODULE [ARGS]...")],
) -> None:
    """Run a program written for vLLM, with `import vllm` answered by multigraft."""
    compat.install()
    # Python itself takes over, so that signals, the exit code and `__main__` are the program's.
    os.execv(sys.executable, [sys.executable, *arguments])
