"""Runs programs that were written for vLLM."""

import os
import sys
from pathlib import Path

from multigraft.errors import MultigraftError

_SHIM = Path(__file__).with_name("shim")


def install() -> None:
    """Answer `import vllm` with multigraft, in this process and in those that it starts."""
    if module := sys.modules.get("vllm"):
        file = getattr(module, "__file__", None)
        if not file or not Path(file).resolve().is_relative_to(_SHIM.resolve()):
            raise MultigraftError(
                f"vllm is already imported, from {file}; call multigraft.compat.install() first, "
                "or start the program with `multigraft run`"
            )
    shim = str(_SHIM)
    sys.path[:] = [shim, *(each for each in sys.path if each != shim)]
    inherited = os.environ.get("PYTHONPATH")
    others = [each for each in inherited.split(os.pathsep) if each != shim] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([shim, *others])
