"""Rows that know their line, under named columns."""

import reprlib
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from multigraft.errors import InvalidRequestError

T = TypeVar("T")

_MAX_PROBLEMS, _MAX_LISTED = 10, 50  # in one message


class Row(NamedTuple):
    line: int  # on which it starts; in a list from Python, its index
    cells: Mapping[str, Any]  # by their columns' keys
    problem: str | None = None  # why it could not be read


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]  # headings by key; the two differ where headings repeat
    rows: list[Row]
    separator: str = ","
    encoding: str = "utf-8-sig"
    unit: str = "line"  # what `Row.line` counts

    def find(self, *names: str) -> str | None:
        """The key of the first of these columns that is there, in any letter case."""
        for name in names:
            keys = [key for key, each in self.columns.items() if folded(each) == folded(name)]
            if len(keys) > 1:
                raise InvalidRequestError(
                    f"{self.name} has {len(keys)} columns named {name!r}; rename all but one"
                )
            if keys:
                return keys[0]
        return None

    def lacks(self, wanted: str, remedy: str) -> InvalidRequestError:
        found = listed([*map(reprlib.repr, self.columns.values())])
        return InvalidRequestError(f"{self.name} has no {wanted}, only {found}; {remedy}")

    def parse(self, read: Callable[[Row], T]) -> list[T]:
        """Read every row, or raise one error that names all the bad ones."""
        results, problems = [], dict[str, list[int]]()
        for row in self.rows:
            try:
                if row.problem:
                    raise InvalidRequestError(row.problem)
                results.append(read(row))
            except InvalidRequestError as error:
                problems.setdefault(str(error), []).append(row.line)
        if problems:
            raise self._refusal(problems)
        return results

    def _refusal(self, problems: dict[str, list[int]]) -> InvalidRequestError:
        found, count = [*problems.items()], sum(map(len, problems.values()))
        if others := sorted(line for _, lines in found[_MAX_PROBLEMS:] for line in lines):
            found[_MAX_PROBLEMS:] = [("other problems", others)]
        parts = (
            f"{self.unit}{'s' * (len(lines) > 1)} {listed(lines)}: {problem}"
            for problem, lines in found
        )
        rows = "a bad row" if count == 1 else f"{count:,} bad rows"
        return InvalidRequestError(f"{self.name} has {rows}. At {'. At '.join(parts)}")


def of_objects(name: str, rows: list[Row], unit: str = "line") -> Table:
    """A table whose columns are the keys of its rows."""
    return Table(name, {key: str(key) for row in rows for key in row.cells}, rows, unit=unit)


def folded(heading: str) -> str:
    """What is left of a heading when letter case and the way of spacing its words are ignored."""
    text = unicodedata.normalize("NFKC", heading).casefold()
    return " ".join(text.replace("_", " ").replace("\ufeff", "").replace("\u200b", "").split())


def listed(values: Collection[object]) -> str:
    rest = f" and {len(values) - _MAX_LISTED:,} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(map(str, [*values][:_MAX_LISTED])) + rest
