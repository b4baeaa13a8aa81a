"""Turn a command line as vLLM takes it into one that typer does."""

import os
import re
from collections import deque
from collections.abc import Collection, Sequence

from multigraft.api.speculation import join_dotted_flags
from multigraft.api.vllm_options import (
    IGNORED_OPTIONS,
    SWITCHES,
    UNSUPPORTED_OPTIONS,
    refuse_unsupported,
)
from multigraft.errors import InvalidRequestError
from multigraft.model.gguf.source import looks_like_gguf
from multigraft.model.hub import is_hub_id

_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
}
_LONG_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=|$)")
_LISTS = ("--allowed-hosts", "--api-key", "--lora-modules", "--served-model-name")
_IGNORED = IGNORED_OPTIONS | {
    "disable_frontend_multiprocessing",
    "disable_uvicorn_access_log",
    "enable_prompt_tokens_details",
    "uvicorn_log_level",
}
_PROMPT_LOG = {"enable_log_requests", "max_log_len"}  # Only `serve` acts on these.
# `LLM` has no such option, but the commands that speak OpenAI's API have the flag.
_UNSUPPORTED = {k: v for k, v in UNSUPPORTED_OPTIONS.items() if k != "reasoning_parser"}


def normalize(arguments: Sequence[str], value_flags: Collection[str]) -> list[str]:
    """Repeat a flag for each of its values, and drop flags that cannot change an output.

    `arguments` follow the command's name, and `value_flags` are its flags that take a value.
    """
    words, result = deque(join_dotted_flags(arguments)), list[str]()
    has_model, doubts = False, list[InvalidRequestError]()
    ignored = _IGNORED - _PROMPT_LOG if "--max-log-len" in value_flags else _IGNORED
    while words and words[0] != "--":
        if not _is_flag(word := words.popleft(), value_flags):
            result.append(word)
            has_model = True
            continue
        name, equals, value = word.partition("=")
        flag = _ALIASES.get(name, name).replace("_", "-")
        option = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
        has_model |= flag == "--model"
        if option in ignored or option in _UNSUPPORTED:
            if not equals and not option.startswith(SWITCHES):
                value = _take_value(flag, words, value_flags)
                while flag == "--cudagraph-capture-sizes" and words and words[0].isdecimal():
                    words.popleft()
            is_on = option.startswith(SWITCHES) and not flag.startswith("--no-")
            refuse_unsupported({option: value or is_on}, _UNSUPPORTED)
        elif equals or flag not in value_flags:
            result.append(flag + equals + value)
        else:
            values = [_take_value(flag, words, value_flags)]
            while flag in _LISTS and words and not words[0].startswith("-"):
                values.append(words.popleft())
            result += (each for value in values for each in (flag, value))
            if _may_hold_model(flag, values):
                doubts.append(_ambiguous(flag))
    if doubts and not has_model and len(words) < 2:
        raise doubts[0]
    return [*result, *words]


def _is_flag(word: str, value_flags: Collection[str]) -> bool:
    return bool(_LONG_FLAG.match(word)) or word.partition("=")[0] in (*_ALIASES, *value_flags)


def _take_value(flag: str, words: deque[str], value_flags: Collection[str]) -> str:
    """Typer would take the next flag as the value, as when a shell variable is not set."""
    if not words or words[0] == "--" or _is_flag(words[0], value_flags):
        raise InvalidRequestError(
            f"{flag} needs a value; write {flag}=VALUE for one that starts with a dash"
        )
    return words.popleft()


def _may_hold_model(flag: str, values: Sequence[str]) -> bool:
    # A model is not NAME=PATH, so it is refused as a module.
    if flag not in _LISTS or flag == "--lora-modules":
        return False
    first, *others = values  # `--api-key $KEY MODEL` leaves one value if KEY is not set.
    is_known = (is_hub_id(first) and "/" in first) or _is_model_folder(first)
    return bool(others) or is_known or looks_like_gguf(first)


def _is_model_folder(word: str) -> bool:
    return os.path.isfile(f"{word}/config.json")  # noqa: PTH113 (Path's raises for a long name)


def _ambiguous(flag: str) -> InvalidRequestError:
    """The error quotes no value, since any of them may be an API key."""
    return InvalidRequestError(
        f"the last word after {flag} may be the model or a value of the flag; name the model "
        f"with --model, or write {flag}=VALUE for each value"
    )
