"""Turn a command line as vLLM takes it into one that typer does."""

from collections.abc import Iterator, Sequence

from multigraft.config import IGNORED_OPTIONS

_ALIASES = {"-tp": "--tensor-parallel-size", "-q": "--quantization"}
_LISTS = ("--api-key", "--lora-modules", "--served-model-name")
_IGNORED = IGNORED_OPTIONS | {
    "disable_frontend_multiprocessing",
    "disable_uvicorn_access_log",
    "enable_prompt_tokens_details",
    "uvicorn_log_level",
}
# How the names of those that take no value start.
_SWITCHES = ("async_", "disable_", "enable_", "engine_use_", "fully_", "trust_", "use_", "worker_")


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
            is_ignored = option in _IGNORED
            num_to_drop = int(is_ignored and not equals and not option.startswith(_SWITCHES))
            if not is_ignored:
                yield flag + equals + value
        elif num_to_drop:
            num_to_drop = 0
        else:
            yield from (flag, argument) if takes_list and num_values else (argument,)
            num_values += 1
