"""A table of prompts as a job's input, with a request for each row and adapter."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from multigraft.api.sampling_params import SamplingParams
from multigraft.errors import InvalidRequestError
from multigraft.jobs.identity import Identity
from multigraft.jobs.input import has_requests
from multigraft.jobs.lines import CHAT_URL, COMPLETIONS_URL, CustomId, Line, parse
from multigraft.server.errors import to_json
from multigraft.server.pooling.paths import CLASSIFY_PATH
from multigraft.tables.reader import CSV_SUFFIXES, read_table
from multigraft.tables.table import Row, Table, listed
from multigraft.utils import checks

logger = logging.getLogger(__name__)

PROMPT_HEADINGS = ("prompt", "question", "text")
BASE = "base"  # the heading of the answers where there is no adapter

# Formats that cannot be read count too, so that the reader's message names them.
_TABLE_SUFFIXES = (*CSV_SUFFIXES, ".xlsx", ".xls", ".ods", ".parquet")


@dataclass(frozen=True)
class Prompts:
    table: Table
    texts: dict[int, str]  # by their rows' indexes; an empty one is left out


@dataclass(frozen=True)
class Asking:
    """How a prompt is put to a model that writes text."""

    system: str | None = None
    is_raw: bool = False
    max_tokens: int | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        SamplingParams.from_optional(max_tokens=self.max_tokens, temperature=self.temperature)
        if self.is_raw and self.system:
            raise InvalidRequestError("--system needs the chat template; drop it, or --raw")


def is_table_job(source: Path, target: Path) -> bool:
    """The names decide, but a file of requests is one under any name."""
    named = [path for path in (source, target) if path.suffix.lower() in _TABLE_SUFFIXES]
    if not named or not has_requests(source):
        return bool(named)
    if target in named:
        logger.warning("%s has requests, so %s gets JSON Lines and is no table", source, target)
    return False


def read_prompts(path: Path, column: str | None) -> Prompts:
    headings = (column,) if column else PROMPT_HEADINGS
    table = read_table(path, headings)
    if (key := table.find(*headings)) is None:
        raise table.lacks(
            f"column {headings[0]!r}",
            "put that heading above the prompts, or name their column with --prompt-column",
        )
    found = table.parse(partial(_prompt, key))
    if not (texts := {index: text for index, text in enumerate(found) if text.strip()}):
        raise InvalidRequestError(f"the column {key!r} of {path} is empty; fill in the prompts")
    if lines := [row.line for index, row in enumerate(table.rows) if index not in texts]:
        logger.warning("%s has no prompt, and gets no answer, on line %s", path, listed(lines))
    return Prompts(table, texts)


def _prompt(key: str, row: Row) -> str:
    if isinstance(value := row.cells.get(key), bool | list | dict):
        raise checks.refuse(key, value, "a text")
    return "" if value is None else str(value)


class SheetInput:
    """Its lines go row by row, and a line's offset is its position among them."""

    def __init__(self, prompts: Prompts, asking: Asking, identity: Identity) -> None:
        self.prompts, self.name = prompts, prompts.table.name
        self.models: Sequence[str | None] = identity.adapter_names() or [None]
        self.classifiers = {name: identity.classifier(name) for name in self.models}
        self._rows, self._asking = [*prompts.texts], asking
        self._temperature = asking.temperature
        if asking.temperature is None and "temperature" not in identity.generation_defaults:
            self._temperature = 0.0

    def scan(self) -> Iterator[tuple[int, int, Line]]:
        for position in range(len(self._rows) * len(self.models)):
            if line := parse(position + 1, data := self._request(position)):
                yield position, len(data), line

    def read(self, number: int, start: int, size: int) -> Line | None:
        return parse(number, self._request(start))

    def check_unchanged(self, trusts_times: bool = False) -> None:
        """The file was read once, and the output has its rows as they were then."""

    def changed(self) -> InvalidRequestError:
        return InvalidRequestError(f"{self.name} changed during the run")

    def place(self, custom_id: CustomId | None) -> str:
        """Which cell an id stands for, as far as the input still has it."""
        if not (match := re.fullmatch(r"row (\d{1,9}): (.*)", str(custom_id), re.S)):
            return repr(custom_id)
        rows, number = self.prompts.table.rows, int(match[1])
        where = f"line {rows[number - 1].line}" if number <= len(rows) else "a row past the end"
        return f"{where} of {self.name} by {match[2]!r}"

    def _request(self, position: int) -> bytes:
        rank, column = divmod(position, len(self.models))
        row, model = self._rows[rank], self.models[column]
        url, body = self._body(self.prompts.texts[row], bool(self.classifiers[model]))
        body |= {"model": model} if model else {}
        # A row's number is the same however the file is saved, and its line is not.
        return to_json({"custom_id": f"row {row + 1}: {model or BASE}", "url": url, "body": body})

    def _body(self, text: str, classifies: bool) -> tuple[str, dict[str, Any]]:
        if classifies:
            return CLASSIFY_PATH, {"input": text}
        asking = self._asking
        sampling: dict[str, Any] = {"max_tokens": asking.max_tokens}
        sampling |= {} if self._temperature is None else {"temperature": self._temperature}
        if asking.is_raw:
            return COMPLETIONS_URL, {"prompt": text, **sampling}
        opening = [{"role": "system", "content": asking.system}] if asking.system else []
        return CHAT_URL, {"messages": [*opening, {"role": "user", "content": text}], **sampling}
