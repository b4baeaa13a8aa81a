"""Files as people save them give the clean rows, or a message that names the cause."""

import codecs
import csv
import json

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.tables import reader
from multigraft.tables.writer import csv_bytes

CLEAN = 'prompt,answer\n"a, ""b""; c\nd",é\nx,-1\n'
ROWS = [('a, "b"; c\nd', "é"), ("x", "-1")]
OBJECTS = [{"prompt": prompt, "answer": answer} for prompt, answer in ROWS]
JSON_LINES = "".join(json.dumps(each) + "\n" for each in OBJECTS)


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"a{separator} ", "a, ")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv"):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return reader.read_table(path, ["prompt"])

    return read


def cells(table, *names):
    keys = [*map(table.find, names)]
    return table.parse(lambda row: tuple(map(row.cells.get, keys)))


SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "Unicode text": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "big endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "sep line": "\ufeffsep=:\r\n" + separated(":"),
    "headings": CLEAN.replace("prompt,answer", " PROMPT\u00a0,Answer "),
    "spaces": '"prompt", "answer"\n"a, ""b""; c\nd", é\nx, -1\n',
    "empty rows": "\n,\n" + CLEAN.replace("é\n", "é\n\n , \n") + ",\n",
    "empty columns": 'prompt,answer,,\n"a, ""b""; c\nd",é,,\nx,-1,,,,\n',
    "title": "Our tests;\n" + separated(";"),
    "title with commas": "Tests, by Ann, 2024\n\n" + CLEAN,
    "title with another separator": "Tests; by Ann; 2024; final\n" + CLEAN,
    "title with commas over semicolons": "Tests, by Ann, 2024, final\n" + separated(";"),
    "title that is a heading": "Prompt\n" + CLEAN,
    "joined": CLEAN.replace("x,", "\ufeffprompt,answer\nx,"),
    "JSON Lines": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "joined JSON Lines": JSON_LINES.replace("\n{", "\n\ufeff{"),
    "array": json.dumps(OBJECTS),
    "indented array": json.dumps(OBJECTS, indent=4),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
}


@pytest.mark.parametrize("form", SAVED)
def test_it_gives_the_clean_rows(read, form):
    table = read(SAVED[form])
    assert (cells(table, "prompt", "answer"), len(table.columns)) == (ROWS, 2)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (CLEAN, [2, 4]),
        ("sep=,\rTitle\r\r" + CLEAN, [5, 7]),
        ('\n{"prompt": "a\u2028b"}\n\n{"prompt": ""}', [2, 4]),
        (json.dumps(OBJECTS, indent=1), [2, 6]),
    ],
)
def test_a_row_knows_its_first_line(read, content, lines):
    assert [row.line for row in read(content).rows] == lines


def test_under_one_heading_a_separator_is_text(read):
    table = read('prompt\nHello, you; there\n"a,\nb"\n5" nails\tplease\n')
    assert cells(table, "prompt") == [("Hello, you; there",), ("a,\nb",), ('5" nails\tplease',)]


def test_a_first_prompt_that_holds_a_heading_leaves_the_lone_heading_above_it(read):
    table = read("prompt\nWhich is best: a story; prompt; a poem\nHello\n")
    assert cells(table, "prompt") == [("Which is best: a story; prompt; a poem",), ("Hello",)]


def test_a_line_within_a_cell_is_not_taken_for_the_header(read):
    table = read('id,query,topic\n1,"Turn this into JSON:\n| prompt | b |\n| 1 | 2 |",math\n')
    assert [*table.columns] == ["id", "query", "topic"]


def test_spaces_within_cells_are_kept_and_short_rows_are_read(read):
    assert cells(read("prompt,b\n a , b\nc\n"), "prompt", "b") == [(" a ", " b"), ("c", None)]


def test_a_row_that_holds_a_heading_is_not_taken_for_the_header(read):
    assert [*read("q,kind\nx,prompt\ny,other\n").columns] == ["q", "kind"]


def test_columns_with_the_same_heading_or_none_are_kept(read):
    table = read(",prompt,n,N,n,\n0,a,1,2,3,note\n")
    assert [*table.columns.values()] == ["", "prompt", "n", "N", "n", ""]
    assert [*table.rows[0].cells.values()] == ["0", "a", "1", "2", "3", "note"]
    with pytest.raises(InvalidRequestError, match="3 columns named 'n'"):
        table.find("n")


def test_a_long_cell_leaves_the_limit_of_csv_as_it_was(read):
    limit = csv.field_size_limit()
    assert cells(read("prompt\n" + "x" * (limit + 1)), "prompt") == [("x" * (limit + 1),)]
    assert csv.field_size_limit() == limit


REFUSED = {
    "line 3 has the byte 0xe9; save it as .CSV UTF-8": "prompt\ra\ré".encode("cp1252"),
    "line 1 has the byte 0x00": "prompt\na".encode("utf-16-le"),
    "not text in UTF-8: line 2": "prompt\nab".encode("utf-16")[:-1],
    r"is a workbook \(.xlsx": b"PK\x03\x04\x14\x00",
    "is a Parquet file": b"PAR1\x15\x04",
    "has no rows": "prompt,answer\n,\n",
    "has no rows; expected": "",
    "2 bad rows. At lines 2, 4: it has 3 cells, and the header has 2": (
        "prompt,answer\na, b,c\nd,e\nf, g,h\n"
    ),
    "At line 3: a cell starts with a quote": 'prompt,answer\na,b\n"c,d\ne,f\n',
    "At line 2: a cell starts with a quote": 'prompt,answer\n"a,b\n"c",d\n',
    "At line 1: a cell starts with a quote": 'prompt,"answer\na,b\n',
    "limit of 16,384 columns": "prompt" + ",x" * 16_384 + "\na\n",
    "At line 2: it is not valid JSON.*At line 3: the row is 7": '{"prompt": 1}\n{"a":\n7\n',
    "At line 2: its JSON nests too deeply": '{"prompt": 1}\n' + "[" * 100_000,
    "At line 3: it is not valid JSON": '[{"prompt": 1},\n{"prompt":\n}]',
    "At line 2: the file does not end where its array does": '[{"prompt": 1},\n',
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(read, message):
    with pytest.raises(InvalidRequestError, match=message):
        cells(read(REFUSED[message]), "prompt")


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 8)
    assert read("prompt\na").rows
    with pytest.raises(InvalidRequestError, match="over the limit"):
        read("prompt\nab")


FORMULAS = ["=1+1", "+1", "-x", "@a", "\tb", "\n=c", " =d", "-1+2", "-1-cmd|' /C a'!A0", "'=e"]
PLAIN = ["-5", "-1.5e-3", "-1.234,5", "-5%", "'-5", "a=b", "'quoted'", ""]


@pytest.mark.parametrize(("separator", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_formula_is_written_as_text_and_read_back_as_it_was(read, separator, encoding):
    rows = [["prompt", "=A1\nB"], *([cell, "x"] for cell in FORMULAS + PLAIN)]
    data = csv_bytes(rows, separator, encoding)
    header, *written = csv.reader(data.decode(encoding).splitlines(True), delimiter=separator)
    assert header == ["prompt", "'=A1\nB"]
    assert [row[0] for row in written] == ["'" + cell for cell in FORMULAS] + PLAIN
    table = read(data)
    assert [[*table.columns], *([*row.cells.values()] for row in table.rows)] == rows
    assert csv_bytes([["\rf"]], ",", "utf-8") == b'"\'\rf"\r\n'


def test_what_is_no_text_is_spelled_out(read):
    table = read(csv_bytes([["prompt"], ["\0=1+1"], ["\ud800"]], ",", "utf-8-sig"))
    assert cells(table, "prompt") == [(r"\x00=1+1",), (r"\ud800",)]


def test_an_apostrophe_in_any_other_file_is_text(read):
    assert cells(read("\ufeffprompt,n\n'-' means?,1\n"), "prompt") == [("'-' means?",)]
