"""Patches on missing parts. They have no effect, so an answer must not seem to include them."""

import re

from multigraft.compat.missing.callers import caller
from multigraft.errors import MultigraftError

# Even in vLLM, these have no say in the tokens that an engine returns to Python.
_HARMLESS = re.compile(
    r"vllm\.(compilation|device_allocator|distributed|entrypoints\.(?!llm|chat_utils)\w+|envs"
    r"|logger|logging_utils|platforms|reasoning|tool_parsers|tracing|usage|utils|v1\.metrics)\b"
)

patched: dict[str, str] = {}  # from a part's path to the place that patched it


def record(path: str) -> None:
    if not _HARMLESS.match(path):
        frame = caller()
        patched[path] = f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refuse_patches() -> None:
    for path, place in patched.copy().items():
        raise MultigraftError(
            f"{place} changes {path}, which multigraft does not run, so answers would lack that "
            "change. Remove it, or use `from multigraft import LLM` to generate without it"
        )
