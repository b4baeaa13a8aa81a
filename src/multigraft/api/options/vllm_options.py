"""Judge one of vLLM's flags or options, by the table in `vllm_flags`."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import NamedTuple

from multigraft.api.options import vllm_flags
from multigraft.api.options.vllm_flags import HARMLESS, HONOURED, REPLACED, TABLE, Verdict
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

logger = logging.getLogger("multigraft")

_ENTRY = re.compile(r"(?:([\w-]+),)?([\w-]+(?:\.\w+)?)(?:(\.\.\.)|=(\S*))?")
# A flag's value is text.
_NOTHING = ("", "none", "null", "false", "{}", "[]")
# Where there is no server, these change nothing.
_SERVERS_LABELS = ("served_model_name", "enable_log_requests", "max_log_len")


class Arity(Enum):
    SWITCH = "switch"
    VALUE = "value"
    LIST = "list"


class Flag(NamedTuple):
    spelling: str
    alias: str | None
    arity: Arity
    neutral: tuple[str, ...]  # values that ask for nothing
    verdict: Verdict
    note: str
    is_of_engine: bool


def option_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def flags_in(row: vllm_flags.Row) -> Iterator[Flag]:
    for entries, is_of_engine in (row.engine, True), (row.server, False):
        for alias, spelling, dots, values in (m.groups() for m in _ENTRY.finditer(entries)):
            arity = Arity.LIST if dots else Arity.SWITCH if values is None else Arity.VALUE
            neutral = tuple(values.split("|")) if values else ()
            yield Flag(spelling, alias, arity, neutral, row.verdict, row.note, is_of_engine)


_ALL = {option_name(flag.spelling): flag for row in TABLE for flag in flags_in(row)}
VARIABLES = {name: flag for name, flag in _ALL.items() if name.startswith("VLLM_")}
FLAGS = {name: flag for name, flag in _ALL.items() if name not in VARIABLES and "." not in name}


def judge(name: str, value: object, shown: str) -> str | None:
    """Refuse a flag that the caller does not act on, or accept it, perhaps with a warning."""
    flag = _ALL[name]
    if flag.verdict is HARMLESS or name in _SERVERS_LABELS or not _asks(value, flag.neutral):
        return None
    if flag.verdict is HONOURED:  # The value may be a key, so it is not quoted.
        raise InvalidRequestError(f"{shown} is not supported here; `multigraft serve` has it")
    if flag.verdict is REPLACED:
        return f"{shown} is not used: {flag.note}."
    keys = _as_mapping(value) if any(each.startswith(f"{name}.") for each in _ALL) else None
    if keys is None:
        raise _refusal(flag, shown, value)
    for key, each in keys.items():
        if f"{name}.{key}" in _ALL:
            judge(f"{name}.{key}", each, f"{shown}'s {key}")
        elif _asks(each, ()):
            raise _refusal(flag, f"{shown}'s {key}", each)
    return None


def check_options(options: Mapping[str, object]) -> None:
    """Judge options of `LLM` that are in `FLAGS`, and that an engine does not act on."""
    for name, value in options.items():
        if warning := judge(name, value, name):
            _warn(warning)


@cache  # Options are checked again each time that they are copied.
def _warn(warning: str) -> None:
    logger.warning("%s", warning)


def _asks(value: object, neutral: tuple[str, ...]) -> bool:
    return bool(value) and str(value).strip().lower() not in (*_NOTHING, *neutral)


def _as_mapping(value: object) -> Mapping[str, object] | None:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, Mapping) else None


def _refusal(flag: Flag, shown: str, value: object) -> InvalidRequestError:
    if flag.arity is Arity.SWITCH:
        return InvalidRequestError(f"{shown} is not supported: {flag.note}")
    expected = " or ".join(flag.neutral) or "None"
    return checks.refuse(shown, value, f"{expected}, as no other is supported: {flag.note}")


class Unsupported(NamedTuple):
    """A keyword of one of vLLM's methods."""

    instead: str
    harmless: tuple[object, ...] = ()  # values that ask for nothing, as None and empty ones do


NO_PROCESSORS = Unsupported(vllm_flags.NO_PROCESSORS)


def refuse_unsupported(given: Mapping[str, object], table: Mapping[str, Unsupported]) -> None:
    for name, value in given.items():
        if name in table and value and value not in (kind := table[name]).harmless:
            expected = " or ".join(map(repr, kind.harmless or [None]))
            raise checks.refuse(
                name, value, f"{expected}, as no other is supported: {kind.instead}"
            )
