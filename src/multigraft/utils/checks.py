"""Checks on single values from users. Each returns the plain value, or names the field."""

import math
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from multigraft.errors import InvalidRequestError

_TOO_LARGE = 2**1023  # for a float


def refuse(name: str, value: object, expected: str) -> InvalidRequestError:
    huge = isinstance(value, int) and value.bit_length() > 128  # repr would raise
    found = "a huge integer" if huge else reprlib.repr(value)
    return InvalidRequestError(f"{name} is {found}; expected {expected}")


def integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        unbounded = high == 2**63 - 1 and not (isinstance(value, int) and value > high)
        limits = f"of {low} or more" if unbounded else f"from {low} to {high}"
        raise refuse(name, value, f"an integer {limits}")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value != math.inf and int(value) < _TOO_LARGE):
        limits = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise refuse(name, value, f"a finite number {limits}")
    return float(value)


def positive(name: str, value: object, high: float = math.inf) -> float:
    if (result := number(name, value, 0, high)) == 0:
        raise refuse(name, value, "a number above 0")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | int) or value not in (0, 1):
        raise refuse(name, value, "True or False")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not (decoded := os.fsdecode(value)):
        raise refuse(name, value, "a string that is not empty")
    return decoded


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise refuse(name, value, f"one of {', '.join(choices)}")
    return value.lower()


def is_collection(value: object) -> bool:
    """Whether `value` stands for several values. A text or a mapping stands for one."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def items(name: str, values: Any, *, is_ordered: bool = True) -> list[Any]:
    """The values of a list, an array, a table's column or an iterator."""
    if type(values) is list:
        return values.copy()
    if hasattr(type(values), "columns"):  # Iterating over a table gives its columns or their names.
        raise InvalidRequestError(
            f"{name} is a {type(values).__name__}; expected a list, such as one of its columns"
        )
    if is_ordered and isinstance(values, set | frozenset):
        raise refuse(name, values, "a list, since a set has no order")
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not is_collection(listed):
        raise refuse(name, listed, "a list")
    if hasattr(values, "isna"):  # pandas stores None as NaN or NA.
        return [None if is_na else each for each, is_na in zip(listed, values.isna(), strict=True)]
    return list(listed)


def texts(name: str, values: object) -> list[str]:
    found = [values] if isinstance(values, str) else items(name, values, is_ordered=False)
    for index, value in enumerate(found):
        if not isinstance(value, str) or not value:
            raise refuse(f"{name}[{index}]", value, "a string that is not empty")
    return found


def token_ids(name: str, values: object, vocab_size: int = 2**31) -> list[int]:
    return [
        value
        if type(value) is int and 0 <= value < vocab_size
        else integer(f"the token id {name}[{index}]", value, 0, vocab_size - 1)
        for index, value in enumerate(items(name, values, is_ordered=False))
    ]
