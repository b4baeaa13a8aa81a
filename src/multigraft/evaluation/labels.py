"""A classifier's labels in the data, and its accuracy and F1."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.examples import Example
from multigraft.evaluation.results import MacroF1, Metric
from multigraft.model.pooling.pooler import Pooler

Flags = NDArray[np.bool_]  # a row for each example, and a column for each label

_ID = re.compile(r"([0-9]{1,9})(?:\.0*)?")  # pandas writes 1.0 in a column that has gaps.
_BITS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def expected_labels(examples: Sequence[Example], pooler: Pooler) -> Flags:
    """Labels are names or ids. Several are a list of those, or a 0 or 1 for each label."""
    if not pooler.predicts_labels:
        raise InvalidRequestError("it gives a score and no label, so it has no accuracy or F1")
    names = [name.strip() for name in pooler.labels]
    is_multiple = pooler.activation == "sigmoid"
    cells = [each.reference.strip() for each in examples]
    rows = [_split(cell) if cell not in names else [cell] for cell in cells]
    if is_multiple and all(
        len(row) == len(names) and all(each.lower() in _BITS for each in row) for row in rows
    ):
        return np.array([[_BITS[each.lower()] for each in row] for row in rows])
    given = {each for row in rows for each in row}
    by_id = {each: int(found[1]) for each in given if (found := _ID.fullmatch(each))}
    by_id = {each: index for each, index in by_id.items() if index < len(names)}
    folded = {name.casefold(): index for index, name in enumerate(names)}
    by_name = {each: folded[key] for each in given if (key := _plain(each).casefold()) in folded}
    by_name |= {name: index for index, name in enumerate(names) if name in given}
    # Names may be numbers too, such as stars from 1 to 5, so the whole column decides.
    known = by_id if len(by_name) < len(by_id) == len(given) else by_id | by_name
    flags = np.zeros((len(rows), len(names)), np.bool_)
    for example, row, flagged in zip(examples, rows, flags, strict=True):
        if not known.keys() >= {*row} or not (is_multiple or len(row) == 1):
            raise InvalidRequestError(
                f"{example.place}: the label is {example.reference!r:.80}; expected an id from 0 "
                f"to {len(names) - 1}, or one of {', '.join(names):.300}"
            )
        flagged[[known[each] for each in row]] = True
    return flags


def label_metrics(expected: Flags, predicted: Flags) -> dict[str, Metric]:
    """An example is accurate if all of its labels are."""
    hits, totals = (expected & predicted).sum(axis=1), expected.sum(axis=1) + predicted.sum(axis=1)
    each = np.divide(2 * hits, totals, out=np.ones(len(hits)), where=totals > 0)
    return {
        "accuracy": Metric((expected == predicted).all(axis=1).astype(np.float64)),
        "f1": MacroF1(each, expected=expected, predicted=predicted),
    }


def _plain(label: str) -> str:
    return found[1] if (found := _ID.fullmatch(label)) else label


def _split(cell: str) -> list[str]:
    """A list in JSON or as Python prints it, or labels between commas, semicolons or bars."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(cell), list):
            return [str(each).strip() for each in listed]
    parts = re.split("[,;|]", cell.removeprefix("[").removesuffix("]"))
    return [label for part in parts if (label := part.strip().strip("'"))]
