"""`multigraft run`"""

import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from multigraft import compat
from multigraft.errors import InvalidRequestError

_BIN = Path(__file__).with_name("bin")  # which holds the command `vllm`
_SHELL = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")


def run(
    arguments: Annotated[
        list[str], typer.Argument(metavar="SCRIPT.py | -m MODULE | COMMAND [ARGS]...")
    ],
) -> None:
    """Run a program written for vLLM, with multigraft as `import vllm` and as `vllm`."""
    compat.install()
    os.environ["MULTIGRAFT_PYTHON"] = sys.executable
    os.environ["PATH"] = os.pathsep.join([str(_BIN), *os.get_exec_path()])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A shell's pipes need it, and Python ignores it.
    # The program itself takes over, so that signals, the exit code and `__main__` are its own.
    try:
        os.execvp((command := _command(*arguments))[0], command)
    except OSError as error:
        raise InvalidRequestError(f"{arguments[0]} cannot be run: {error.strerror}") from None


def _command(program: str, *rest: str) -> list[str]:
    path = Path(program)
    if path.is_file() and path.suffix != ".py":
        with path.open("rb") as file:
            start = file.readline(256)
        if _SHELL.match(start):
            return [*os.fsdecode(start[2:]).split(), program, *rest]
        if path.suffix == ".sh":
            return ["sh", program, *rest]
        if start.startswith(b"\x7fELF"):
            return [program, *rest]
    # A folder such as vLLM's source must not hide the command of its name.
    is_script = path.exists() and (not path.is_dir() or (path / "__main__.py").exists())
    is_python = is_script or program.startswith("-") or path.suffix == ".py"
    return [sys.executable, program, *rest] if is_python else [program, *rest]
