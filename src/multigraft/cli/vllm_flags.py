"""Turn a command line as vLLM takes it into one that typer does."""

from collections.abc import Iterator, Sequence

from multigraft.vllm_options import (
    IGNORED_OPTIONS,
    SWITCHES,
    UNSUPPORTED_OPTIONS,
    refuse_unsupported,
)

_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
}
_LISTS = ("--api-key", "--lora-modules", "--served-model-name")
_IGNORED = IGNORED_OPTIONS | {
    "disable_frontend_multiprocessing",
    "disable_uvicorn_access_log",
    "enable_prompt_tokens_details",
    "uvicorn_log_level",
}
# `LLM` has no such option, but the commands that speak OpenAI's API have the flag.
_UNSUPPORTED = {k: v for k, v in UNSUPPORTED_OPTIONS.items() if k != "reasoning_parser"}


def normalize(arguments: Sequence[str]) -> Iterator[str]:
    """Repeat a flag for each of its values, and drop flags that cannot change an answer."""
    flag, takes_list, num_values, num_to_drop = "", False, 0, 0
    for position, argument in enumerate(arguments):
        if argument == "--":
            yield from arguments[position:]
            return
        if argument.startswith("--") or argument in _ALIASES:
            name, equals, value = argument.partition("=")
            flag, num_values = _ALIASES.get(name, name).replace("_", "-"), 0
            takes_list = flag in _LISTS and not equals
            option = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
            is_ignored = option in _IGNORED or option in _UNSUPPORTED
            num_to_drop = int(is_ignored and not equals and not option.startswith(SWITCHES))
            given = value or (option.startswith(SWITCHES) and not flag.startswith("--no-"))
            refuse_unsupported({option: given}, _UNSUPPORTED)
            if not is_ignored:
                yield flag + equals + value
        elif num_to_drop:
            refuse_unsupported({option: argument}, _UNSUPPORTED)
            num_to_drop = 0
        else:
            yield from (flag, argument) if takes_list and num_values else (argument,)
            num_values += 1
