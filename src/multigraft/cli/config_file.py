"""vLLM's `--config`: a YAML file whose keys are flags."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from multigraft.errors import InvalidRequestError

_MAX_BYTES = 2**20
_SECRETS = ("--api-key", "--tenants")
# YAML would read 0123 as 83, and 1.10 as 1.1.
_TEXTS = (*_SECRETS, "--revision", "--tokenizer-revision", "--served-model-name")

Value = bool | str | list[str]


def read_config_file(path: str, resolve: Callable[[str], str | None]) -> dict[str, Value]:
    """The values by flag, as a command line would spell them. No error quotes the file's text.

    `resolve` gives a flag's full name, or None for one that is unknown.
    """
    import yaml  # Few commands have such a file.

    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        given = yaml.safe_load(data) if len(data) <= _MAX_BYTES else data
    except OSError as error:
        raise _error(path, f"cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}" if mark else ""
        raise _error(path, f"is not valid YAML in UTF-8{where}") from None
    if len(data) > _MAX_BYTES:
        raise _error(path, f"has over {_MAX_BYTES:,} bytes")
    if not isinstance(given := {} if given is None else given, dict):
        raise _error(path, "does not map flags to values, as in `port: 8000`")
    flags, written = dict[str, Value](), yaml.load(data, yaml.BaseLoader)
    for key, value in given.items():
        name, dot, rest = str(key).lstrip("-").partition(".")
        known = resolve(f"--{name}")
        flag = (known or f"--{name}") + dot + rest
        if flag in _SECRETS and not _is_secret(value):
            # A template whose secret was not set must not open the server.
            raise _error(path, f"has no value for {key}; give it one, or remove the line")
        if flag in _TEXTS and value is not None:
            value = written.get(key, value)
        if isinstance(value, bool) and not dot:
            flags[flag] = value
        elif isinstance(value, list) and not dot:
            flags[flag] = [*map(_text, value)]
        elif value is not None or not known:  # A mistyped key is an error, even with no value.
            flags[flag] = _text(value)
    return flags


def _is_secret(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(type(each) in (str, int) for each in values)


def _text(value: Any) -> str:
    is_json = value is None or isinstance(value, dict | list | bool)
    return json.dumps(value, default=str) if is_json else str(value)


def _error(path: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"--config {path} {problem}")
