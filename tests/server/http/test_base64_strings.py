"""JSON whose base64 is taken out parses to what it would have, and is no longer large."""

import base64
import json
import random

import pytest

from multigraft.server.http import base64_strings
from multigraft.server.http.base64_strings import split_base64

DATA = random.Random(0).randbytes(20_000)
URL = "data:image/png;base64," + base64.b64encode(DATA).decode()


@pytest.fixture(autouse=True, params=[7, 1001, 1 << 19])
def piece_bytes(request, monkeypatch):
    monkeypatch.setattr(base64_strings, "_PIECE_BYTES", request.param)


@pytest.mark.parametrize("escapes", [{}, {"/": "\\/"}, {"+": "\\u002B", "=": "\\u003d"}])
def test_images_leave_however_they_are_escaped(escapes):
    images = [{"url": URL}, {"data": base64.encodebytes(DATA).decode()}]
    value = {"text": "é" * 200, "top_p": 0.5, "images": images}
    text = json.dumps(value, indent=1).translate(str.maketrans(escapes))
    rest, taken = split_base64(text.encode(), 2000)
    assert len(taken.strings) == 2 and len(rest) < 2000
    assert taken.loads(rest) == value


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": URL},
        {"text": json.dumps({"url": URL})},
        *({"url": URL + end} for end in ('"', "\\", "\\/", "\\n", "é", "\t", "%")),
    ],
    ids=range(9),
)
def test_any_other_string_stays_and_counts(value):
    data = json.dumps(value).encode()
    rest, taken = split_base64(data, len(data))
    assert rest == data and taken.loads(rest) == value
    assert split_base64(data, len(data) - 1) is None


@pytest.mark.parametrize("text", ['{"url": "URL', '{"url": "URL\n"}', '{"a": "b "url": "URL""}'])
def test_broken_json_stays_broken(text):
    rest, taken = split_base64(text.replace("URL", URL).encode(), 1 << 20)
    with pytest.raises(json.JSONDecodeError):
        taken.loads(rest)
