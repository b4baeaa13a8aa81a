"""The rows of a CSV file. The header tells the separator, so none is guessed from the data."""

import csv
import io
import logging
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from multigraft.tables.table import Row, Table, folded
from multigraft.tables.writer import csv_line, unescaped

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 20
MAX_COLUMNS = 16_384  # as in Excel

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # No decoded text holds it.
_SEP_LINE = re.compile(r'"?sep=([^\n" ])"?[,;\t]*\n', re.I)
_LIMIT_LOCK = threading.Lock()


class _Header(NamedTuple):
    start: int  # the index of its line
    separator: str
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_csv(name: str, text: str, headings: Collection[str], has_mark: bool) -> Table:
    """`has_mark` says whether the file starts with a byte order mark."""
    hint = _SEP_LINE.match(text)
    lines = io.StringIO("\n" + text[hint.end() :] if hint else text).readlines()
    with _cells_up_to(len(text)):
        header = _find_header(lines, hint[1] if hint else _SEPARATORS, {*map(folded, headings)})
        if header is None:
            return Table(name, {}, [])
        if any(line.strip(f"{_SEPARATORS} \n") for line in lines[: header.start]):
            logger.warning("%s: what is above line %d is taken as a title", name, header.start + 1)
        records = [*_records(lines, header)]
    (line, first), *records = records
    if isinstance(first, str) or len(first) > MAX_COLUMNS:
        problem = f"it is over the limit of {MAX_COLUMNS:,} columns; remove some"
        return Table(name, {}, [Row(line, {}, first if isinstance(first, str) else problem)])
    # Only in the writer's own form is an apostrophe known to be no part of the text.
    own = csv_line([*map(unescaped, first)], header.separator).removesuffix("\r\n")
    is_own = has_mark and len(first) > 1 and text.startswith(f"{own}\n")
    read = unescaped if is_own else str
    names = [read(cell).strip() for cell in first]
    num_named = _width(names)
    # A spreadsheet pads its header to the widest row, so such a column only lacks a heading.
    padded = (cells for _, cells in records if isinstance(cells, list) and len(cells) == len(first))
    columns = _columns(names[: max([num_named, *map(_width, padded)])])
    rows = []
    for line, cells in records:
        if isinstance(cells, str):
            rows.append(Row(line, {}, cells))
        elif len(cells) != len(first) and _width(cells) > num_named:
            problem = (
                f"it has {_width(cells)} cells, and the header has {num_named}; "
                f"put quotes around a cell that holds {header.separator!r}"
            )
            rows.append(Row(line, {}, problem))
        elif _width(cells) and not _repeats(cells, first):
            rows.append(Row(line, dict(zip(columns, map(read, cells), strict=False))))
    return Table(name, columns, rows, header.separator)


def _find_header(lines: list[str], separators: str, headings: set[str]) -> _Header | None:
    """The first line with a known heading, under nothing but a title. Else the first line."""
    filled = (index for index, line in enumerate(lines) if line.strip(f"{_SEPARATORS} \n"))
    found: list[_Header] = []
    for index in islice(filled, MAX_TITLE_LINES + 1):
        splits = (_Header(index, each, _split(lines, index, each)) for each in separators)
        found.append(max(splits, key=lambda each: (_has(each, headings), len(each.cells))))
    for position, header in enumerate(found):
        above, below = found[:position], found[position + 1 : position + 3]
        if header.num_filled == 1 and len(below) == 2:
            wider, row = below
            is_table = wider.num_filled > 1 and len(_split(lines, row.start, wider.separator)) > 1
            if is_table and _has(wider, headings):
                continue  # A title may be a heading's own word.
        is_set_apart = bool(above) and above[-1].start < header.start - 1
        if _has(header, headings) and (is_set_apart or all(_is_title(e, header) for e in above)):
            return header
    return found[0] if found else None


def _is_title(line: _Header, header: _Header) -> bool:
    """It is narrower than the header, or it splits only at a mark that the header lacks."""
    is_foreign = line.separator not in header.separator.join(header.cells)
    is_foreign &= not any("\n" in cell for cell in line.cells)  # The header may be inside one.
    return line.num_filled < max(header.num_filled, 2) or (is_foreign and header.num_filled > 1)


def _has(header: _Header, headings: set[str]) -> bool:
    return not headings.isdisjoint(map(folded, header.cells[:MAX_COLUMNS]))


def _split(lines: list[str], index: int, separator: str, skips_spaces: bool = True) -> list[str]:
    """A heading may be wrapped over a few lines."""
    some = lines[index : index + MAX_TITLE_LINES]
    return next(csv.reader(some, delimiter=separator, skipinitialspace=skips_spaces))


def _records(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """From the header on, each record's first line, and its cells or what is wrong with it."""
    later = _split(lines, header.start, header.separator, skips_spaces=False)[1:]
    reader = csv.reader(
        islice(lines, header.start, None),
        # Under a lone heading a comma is text, whichever separator the file's author uses.
        delimiter=header.separator if later else _NO_SEPARATOR,
        # A space that starts a cell is text, unless the header too has one after each separator.
        skipinitialspace=bool(later) and all(cell.startswith(" ") for cell in later),
        strict=True,
    )
    while (line := header.start + reader.line_num + 1) <= len(lines):
        try:
            yield line, next(reader)
        except csv.Error:
            problem = (
                "a cell starts with a quote and does not end with one; "
                "close it, and double each quote within it"
            )
            yield line, problem


def _columns(names: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        key = name
        while key in columns:
            key = f"{key} ({number})"
        columns[key] = name
    return columns


def _width(cells: list[str]) -> int:
    """The number of cells up to the last one that is not empty."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined have their header again."""
    return len(cells) > 1 and cells[1:] == header[1:] and folded(cells[0]) == folded(header[0])


@contextmanager
def _cells_up_to(num_chars: int) -> Iterator[None]:
    """`csv` has one limit for the whole process, so it is put back."""
    with _LIMIT_LOCK:
        before = csv.field_size_limit(max(num_chars, csv.field_size_limit()))
        try:
            yield
        finally:
            csv.field_size_limit(before)
