"""Reading the input."""

import json
import tracemalloc
from contextlib import closing

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.jobs.input import InputFile
from multigraft.jobs.lines import MAX_LINE_BYTES, parse
from tests.jobs.rig import request

ONE, TWO = (json.dumps(request(name), ensure_ascii=False) for name in ("é\u2028", "two"))


def scanned(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    with closing(InputFile(tmp_path / "in")) as file:
        return [line for *_, line in file.scan()]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{ONE}\r\n{TWO}\r\n",
        f"\ufeff\n \t\n{ONE} \n\r\n{TWO}",
        f"{ONE}\n\ufeff{TWO}\n\n",
        json.dumps(json.loads(ONE), separators=(",", ":")) + f"\n {TWO}",
    ],
    ids=["windows", "empty rows", "joined files", "escaped"],
)
def test_how_a_file_is_saved_changes_nothing(tmp_path, text):
    plain = scanned(tmp_path, f"{ONE}\n{TWO}\n".encode())
    assert [line.custom_id for line in plain] == ["é\u2028", "two"]
    assert [line[1:] for line in scanned(tmp_path, text.encode())] == [line[1:] for line in plain]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_wide_encoding_is_refused_whole(tmp_path, encoding):
    with pytest.raises(InvalidRequestError, match=f"is in {encoding}; save it in UTF-8"):
        scanned(tmp_path, TWO.encode(encoding))


@pytest.mark.parametrize(
    ("given", "custom_id", "said"),
    [
        (TWO[:-1].encode(), None, "not valid JSON"),
        (b'{"custom_id": "caf\xe9"}', None, "byte 0xe9"),
        (b"[" * 100_000, None, "nests too deeply"),
        (b"1" * 5000, None, "thousands of digits"),
        (b"[]", None, "expected an object"),
        ({"custom_id": None}, None, "custom_id is None"),
        ({"custom_id": True}, None, "custom_id is True; expected an integer, or a string"),
        ({"custom_id": ""}, None, "custom_id is ''"),
        ({"url": "/openai/deployments/mine/chat/completions"}, "a", "/v1/chat/completions"),
        ({"custom_id": "x" * 1025}, None, "1,024 characters"),
        ({"method": "GET"}, "a", "method is 'GET'"),
        ({"url": "/v1/load_lora_adapter"}, "a", "/v1/chat/completions"),
        ({"body": "Hi"}, "a", "body is 'Hi'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_says_why(given, custom_id, said):
    line = parse(
        1, given if isinstance(given, bytes) else json.dumps(request("a") | given).encode()
    )
    assert line.custom_id == custom_id
    assert said in line.problem


def test_a_long_line_is_passed_over_without_being_held(tmp_path):
    with (tmp_path / "in").open("w+b") as file:
        file.seek(3 * MAX_LINE_BYTES)
        file.write(f"\n{TWO}".encode())
        file.seek(0)
        file.write(b'{"body": "')
    with closing(InputFile(tmp_path / "in")) as file:
        tracemalloc.start()
        long, good = (line for *_, line in file.scan())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert "over the limit" in long.problem
    assert (good.number, good.custom_id) == (2, "two")
    assert peak < 2.5 * MAX_LINE_BYTES
