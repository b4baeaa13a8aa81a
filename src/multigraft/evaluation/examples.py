"""Turn the rows of a data set, in the forms that trainers take, into prompts and references."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.cells import (
    Message,
    as_chat,
    from_assistant,
    is_empty,
    read_completion,
    read_history,
    read_label,
    read_messages,
    read_objects,
    read_prompt,
    read_text,
    reference_of,
)
from multigraft.tables.reader import read_table
from multigraft.tables.table import Row, Table, of_objects
from multigraft.utils import checks

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

# Where a table has several of these, the first counts.
_CHATS = ("messages", "conversations")
_PROMPTS = ("prompt", "instruction", "text", "input")
_COMPLETIONS = ("completion", "output", "response")
_LABELS = ("label", "labels")


@dataclass(frozen=True)
class Example:
    place: str  # such as "line 7 of data.csv"
    prompt: str | list[Message]  # a plain text, or the chat before the reference
    reference: str  # the text of the right answer, or the label
    answer: Message  # the reference as the assistant's message, with any tool calls
    system: str | None
    tools: list[dict[str, Any]] | None
    is_label: bool
    row: Mapping[str, Any]

    def cell(self, heading: str) -> Any:
        """As with any heading, letter case and surrounding spaces do not count."""
        found = (value for key, value in self.row.items() if str(key).strip().lower() == heading)
        return next(found, None)

    @property
    def messages(self) -> list[Message]:
        chat = as_chat(self.prompt)
        if self.system and chat[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *chat]
        return chat


class _Columns(NamedTuple):
    """The keys of those that the table has."""

    chat: str | None
    prompt: str | None
    input: str | None  # Alpaca's, which follows the instruction
    history: str | None  # LLaMA-Factory's pairs of a question and its answer
    completion: str | None
    label: str | None
    system: str | None
    tools: str | None
    is_named: bool  # whether the caller chose the reference's column, over a chat's last message


def read_examples(
    data: Data,
    *,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    label_column: str | None = None,
) -> list[Example]:
    """Read a file, a list of dicts or a `datasets.Dataset`. One error names all the bad rows."""
    named = (messages_column, prompt_column, completion_column, label_column)
    if isinstance(data, str | os.PathLike):
        headings = [*filter(None, named), *_CHATS, *_PROMPTS, *_COMPLETIONS, *_LABELS]
        table = read_table(Path(data).expanduser(), headings)
    else:
        table = _from_python(data)
    return table.parse(partial(_example, table, _find_columns(table, *named)))


def _from_python(data: Any) -> Table:
    if not checks.is_collection(data) or hasattr(type(data), "columns"):
        raise InvalidRequestError(
            f"data is a {type(data).__name__}; expected a file's path, a list of dicts, "
            "or one split of a data set"
        )
    rows = [
        Row(index, row)
        if isinstance(row, Mapping)
        else Row(index, {}, str(checks.refuse("the row", row, "a dict")))
        for index, row in enumerate(data)
    ]
    if not rows:
        raise InvalidRequestError("data has no rows; expected at least one example")
    if not (table := of_objects("data", rows, unit="row")).columns:
        table.parse(lambda row: row)
    return table


def _find_columns(
    table: Table, chat: str | None, prompt: str | None, completion: str | None, label: str | None
) -> _Columns:
    def find(name: str | None, usual: tuple[str, ...]) -> str | None:
        if name and table.find(name) is None:
            raise table.lacks(f"column {name!r}", "name one of those")
        return table.find(name) if name else table.find(*usual)

    if (chat and prompt) or (completion and label):
        both = "messages and a prompt" if chat and prompt else "a completion and a label"
        raise InvalidRequestError(f"columns are named for both {both}; name one of them")
    chat_key = find(chat, () if prompt else _CHATS)
    prompt_key = find(prompt, () if chat else _PROMPTS)
    completion_key = find(completion, () if label else _COMPLETIONS)
    label_key = None if completion_key else find(label, _LABELS)
    if chat_key is None and (prompt_key is None or (completion_key or label_key) is None):
        raise table.lacks(
            "pair of columns for a prompt and its answer",
            "expected messages, prompt and completion, instruction and output, or text and label, "
            "or name others with --prompt-column and --completion-column or --label-column",
        )
    is_alpaca = not prompt and prompt_key is not None and prompt_key == table.find("instruction")
    return _Columns(
        chat=chat_key,
        prompt=prompt_key,
        input=table.find("input", "context") if is_alpaca else None,
        history=table.find("history") if is_alpaca else None,
        completion=completion_key,
        label=label_key,
        system=table.find("system"),
        tools=table.find("tools"),
        is_named=bool(completion or label),
    )


def _example(table: Table, columns: _Columns, row: Row) -> Example:
    def filled(key: str | None) -> str:
        return key if key and not is_empty(row.cells.get(key)) else ""

    cells = row.cells
    prompt: str | list[Message]
    is_chat = bool(filled(columns.chat)) or not filled(columns.prompt)
    if columns.chat and is_chat:
        prompt = read_messages(columns.chat, cells.get(columns.chat))
    else:
        prompt = read_prompt(cells, columns.prompt or "", filled(columns.input))
    if key := filled(columns.history):
        prompt = [*read_history(key, cells[key]), *as_chat(prompt)]
    is_whole = is_chat and as_chat(prompt)[-1]["role"] == "assistant" and not columns.is_named
    is_label = columns.label is not None and not is_whole
    if columns.label and is_label:
        ending = [from_assistant(read_label(columns.label, cells.get(columns.label)))]
    elif columns.completion and not is_whole:
        ending = read_completion(columns.completion, cells.get(columns.completion))
    else:
        ending = []
    if isinstance(prompt, str) and len(ending) == 1:
        answer = ending[0]
    else:
        chat = [*as_chat(prompt), *ending]
        prompt, answer = chat[:-1], chat[-1]
    reference = reference_of(answer)
    if not prompt:
        raise InvalidRequestError("the assistant's message is the only one; put a prompt before it")
    system = read_text(key, cells[key]) if (key := filled(columns.system)) else None
    tools = read_objects(key, cells[key], "tools") if (key := filled(columns.tools)) else None
    place = f"line {row.line} of {table.name}" if table.unit == "line" else f"data[{row.line}]"
    return Example(place, prompt, reference, answer, system, tools or None, is_label, cells)
