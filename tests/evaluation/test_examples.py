"""The forms in which trainers keep their data."""

import csv
import json

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.examples import read_examples

SYSTEM = {"role": "system", "content": "S"}
USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(params=["list", "jsonl", "csv"])
def given(request, tmp_path):
    def given(rows):
        if request.param == "list":
            return rows
        with (path := tmp_path / f"data.{request.param}").open("w", newline="") as file:
            if request.param == "jsonl":
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                writer = csv.writer(file, delimiter=";")
                writer.writerow(rows[0])
                for row in rows:
                    writer.writerow(
                        v if isinstance(v, str) else json.dumps(v) for v in row.values()
                    )
        return path

    return given


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, USER, ANSWER], "prompt": "no", "label": "no"}, [SYSTEM, USER]),
        ({"messages": [USER, ANSWER, USER, ANSWER]}, [USER, ANSWER, USER]),
        ({"conversations": SHAREGPT, "system": "S"}, [SYSTEM, USER]),
        ({"Prompt": "Q", " Completion": "A", "label": "no"}, [USER]),
        ({"prompt": [SYSTEM, USER], "completion": [ANSWER]}, [SYSTEM, USER]),
        ({"prompt": [USER], "completion": "A"}, [USER]),
        ({"instruction": "Q", "input": "", "output": "A", "text": "no"}, [USER]),
        ({"instruction": "Q", "input": "I", "output": "A"}, [USER | {"content": "Q\n\nI"}]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, [USER, ANSWER, USER]),
    ],
)
def test_each_form_gives_its_chat_and_its_reference(given, row, messages):
    [example] = read_examples(given([row]))
    assert (example.messages, example.answer, example.reference) == (messages, ANSWER, "A")
    assert not example.is_label


def test_labels(given):
    examples = read_examples(given([{"text": "Q", "label": each} for each in (0, " good")]))
    found = [(each.prompt, each.reference, each.is_label) for each in examples]
    assert found == [("Q", "0", True), ("Q", "good", True)]


def test_named_columns_come_before_the_usual_ones(given):
    data = given([{"messages": [USER, ANSWER], "My Question": "q", "gold": " a", "output": "no"}])
    [example] = read_examples(data, prompt_column="my_question", completion_column="GOLD")
    assert (example.prompt, example.reference) == ("q", " a")
    [example] = read_examples(data, label_column="gold")
    assert (example.prompt, example.reference, example.is_label) == ([USER, ANSWER], "a", True)
    with pytest.raises(InvalidRequestError, match="no column 'other', only 'messages', 'My Q"):
        read_examples(data, prompt_column="other")


def test_a_reference_may_be_a_tool_call(given):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    row = {"messages": [USER | {"tool_calls": None}, call], "tools": TOOLS}
    [example] = read_examples(given([row]))
    assert (example.prompt, example.answer, example.tools) == ([USER], call, TOOLS)


def test_one_error_names_every_bad_row(tmp_path):
    chats = [[USER, ANSWER], [USER], [ANSWER], [], "[{'role': 'user'}]", [{"content": "Q"}], None]
    chats += [[USER, ANSWER | {"content": " "}], [USER | {"content": "\ud800"}, ANSWER]]
    lines = [json.dumps({"messages": chat}) for chat in chats]
    (path := tmp_path / "data.jsonl").write_text("\n".join([*lines, "", "{"]))
    with pytest.raises(InvalidRequestError, match="has 9 bad rows") as caught:
        read_examples(path)
    for part in (
        "line 2: the last message's role is 'user'",
        "line 3: the assistant's message is the only one",
        "lines 4, 7: messages is empty",
        "line 5: messages is not valid JSON",
        "line 6: messages[0].role is None",
        "line 8: the last message is empty",
        "line 9: messages[0].content has half of a surrogate pair",
        "line 11: it is not valid JSON",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        ({"train": []}, "one split"),
        (["Q"], "At row 0: the row is 'Q'"),
        ([{"text": "Q"}], "no pair of columns.*only 'text'"),
        ([{"text": "Q", "label": [[0, 1]]}], "At row 0: label is"),
        ([{"prompt": "Q", "completion": each} for each in ("A", float("nan"))], "row 1: comp"),
        ("missing.csv", "cannot be read"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_examples(data)
