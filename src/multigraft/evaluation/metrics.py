"""The metrics of a generated answer: ours, and the caller's own."""

import importlib
import inspect
import json
import math
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.examples import Example
from multigraft.evaluation.results import Metric, Result
from multigraft.utils import checks

Function = Callable[..., Any] | str
Functions = Function | Iterable[Function] | Mapping[str, Function]
Scorer = Callable[[str, str, Mapping[str, Any]], Any]  # of an answer, its reference and its row


def load_metrics(given: Functions) -> dict[str, Scorer]:
    """Ours come first. A name that is taken gets a number."""
    scorers: dict[str, Scorer] = {
        "exact_match": lambda answer, reference, _: answer == reference,
        "valid_json": lambda answer, *_: _is_json(answer),
    }
    named: Iterable[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        named = [(checks.text("a metric's name", name), each) for name, each in given.items()]
    else:
        listed = checks.items("metrics", given) if checks.is_collection(given) else [given]
        named = [(None, each) for each in listed]
    for own_name, each in named:
        function = _imported(each) if isinstance(each, str) else each
        if not callable(function):
            raise checks.refuse("a metric", each, "a function, or module:function")
        name = each.rpartition(":")[2] if isinstance(each, str) else _name_of(function)
        name = own_name or name
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        free = next(one for one in numbered if one not in (*scorers, "loss"))
        scorers[free] = _scorer(name, function)
    return scorers


def add_metrics(
    result: Result,
    scorers: Mapping[str, Scorer],
    answers: Sequence[str],
    references: Sequence[str],
    examples: Sequence[Example],
) -> None:
    """A metric that fails on one example has no figure, since a mean of the rest would mislead."""
    for name, scorer in scorers.items():
        values = []
        for answer, reference, example in zip(answers, references, examples, strict=True):
            try:
                values.append(_number(scorer(answer, reference, example.row)))
            except (Exception, SystemExit) as error:
                result.metric_errors[name] = f"{example.place}: {type(error).__name__}: {error}"
                break
        else:
            result.metrics[name] = Metric(np.array(values))


def _is_json(text: str) -> bool:
    try:  # Python's own parser takes NaN and Infinity, and refuses a very long integer.
        json.loads(text, parse_constant=int, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _number(value: Any) -> float:
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"it returned {value!r:.80}; expected a finite number or a bool")
    return float(value)


def _name_of(function: object) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def _scorer(name: str, function: Callable[..., Any]) -> Scorer:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Native functions may have none.
        return lambda answer, reference, _: function(answer, reference)

    def takes(*arguments: None, **keywords: None) -> bool:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            return False
        return True

    if "row" in signature.parameters and takes(None, None, row=None):
        return lambda answer, reference, row: function(answer, reference, row=row)
    if takes(None, None):
        return lambda answer, reference, _: function(answer, reference)
    if takes(None, None, None):
        return function
    raise InvalidRequestError(
        f"the metric {name} takes {signature}; expected (answer, reference) or "
        "(answer, reference, row)"
    )


def _imported(text: str) -> object:
    """The working directory is on the path only meanwhile, so that it hides no later import."""
    module, _, name = text.rpartition(":")
    if not (module and name):
        raise checks.refuse("a metric", text, "module:function, as in my_metrics:overlap")
    is_file = module.endswith(".py")
    sys.path.insert(0, folder := str(Path(module).absolute().parent if is_file else Path.cwd()))
    importlib.invalidate_caches()
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise InvalidRequestError(
            f"the metric {text} cannot be imported from {folder}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(folder)
    first, *rest = name.split(".")
    try:
        return reduce(getattr, rest, names[first])
    except (KeyError, AttributeError):
        where = names.get("__file__") or module
        raise InvalidRequestError(f"the metric {text} is missing: {where} has no {name}") from None
