"""Write CSV that a spreadsheet opens with no cell run as a formula."""

import csv
import io
import re
from collections.abc import Iterable

# Spreadsheets may trim a cell first, and those for East Asia take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?%?", re.A)


def csv_bytes(rows: Iterable[Iterable[str]], separator: str, encoding: str) -> bytes:
    text = "".join(csv_line(cells, separator) for cells in rows)
    # JSON can hold a lone surrogate, and a NUL, which some readers refuse and others skip.
    return text.replace("\0", r"\x00").encode(encoding, errors="backslashreplace")


def csv_line(cells: Iterable[str], separator: str) -> str:
    """Every cell is quoted, since a spreadsheet may split at more than this separator."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerow(map(_escaped, cells))
    return text.getvalue()


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_apostrophe(cell) else cell


def _escaped(cell: str) -> str:
    return f"'{cell}" if _needs_apostrophe(cell) else cell


def _needs_apostrophe(cell: str) -> bool:
    """A cell that only looks escaped gets one too, so that reading gives it back as it was."""
    rest = cell.lstrip("'")
    return bool(_FORMULA.match(rest)) and not _NEGATIVE_NUMBER.fullmatch(rest)
