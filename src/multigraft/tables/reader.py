"""Read a file of JSON Lines or CSV, as people and spreadsheets save it."""

import codecs
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from multigraft.errors import InvalidRequestError
from multigraft.tables.csv_rows import read_csv
from multigraft.tables.json_rows import read_json
from multigraft.tables.table import Table, of_objects

MAX_FILE_BYTES = 256 << 20
CSV_SUFFIXES = (".csv", ".tsv")

_SAVE = 'save it as "CSV UTF-8", or as JSON Lines in UTF-8'
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods) or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')


def read_table(path: Path, headings: Collection[str]) -> Table:
    """A CSV file's header is known by one of `headings`. `Table.parse` reports the bad rows."""
    name, data = str(path), _read(path)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    encoding = "utf-16" if is_wide else "utf-8-sig"
    text = _decode(name, data, encoding)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        table = of_objects(name, read_json(text))
    else:
        has_mark = is_wide or data.startswith(codecs.BOM_UTF8)
        table = replace(read_csv(name, text, headings, has_mark), encoding=encoding)
    if not table.rows:
        raise InvalidRequestError(
            f"{name} has no rows; expected CSV with rows under a header, or JSON Lines"
        )
    if not table.columns:
        table.parse(lambda row: row)  # If no row could be read, that is the cause to name.
    return table


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(
            f"{path} cannot be read ({error.strerror}); name a file of CSV or JSON Lines"
        ) from None
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InvalidRequestError(f"{path} is {kind}; {_SAVE}")
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it, or take a sample"
        )
    return data


def _decode(name: str, data: bytes, encoding: str) -> str:
    """Every line ends in LF afterwards, within a cell too."""
    try:
        text = _with_lf(data.decode(encoding))
    except UnicodeDecodeError as error:
        before, byte = error.object[: error.start].decode(encoding), error.object[error.start]
    else:
        if "\0" not in text:
            return text
        before, byte = text.partition("\0")[0], 0
    line = _with_lf(before).count("\n") + 1
    raise InvalidRequestError(
        f"{name} is not text in UTF-8: line {line} has the byte {byte:#04x}; {_SAVE}"
    )


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
