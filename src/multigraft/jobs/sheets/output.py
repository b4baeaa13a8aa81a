"""The table of answers, which is made from the job's own output once that is whole."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, count
from pathlib import Path
from typing import Any

import numpy as np

from multigraft.errors import InvalidRequestError
from multigraft.jobs.identity import Identity
from multigraft.jobs.job import BatchJob, StaleAnswerError, open_job, os_errors
from multigraft.jobs.sheets.input import BASE, PROMPT_HEADINGS, SheetInput
from multigraft.model.pooling.pooler import Pooler
from multigraft.tables.reader import CSV_SUFFIXES
from multigraft.tables.table import folded
from multigraft.tables.writer import csv_bytes
from multigraft.utils.disk import flush

logger = logging.getLogger(__name__)


class SheetOutput:
    """A folder beside the table has the journal, and the digest of each table that was written."""

    def __init__(self, path: Path, source: Path, overwrites: bool) -> None:
        self._name, self._overwrites = str(path), overwrites
        self._is_tsv, self._is_from_tsv = (each.suffix.lower() == ".tsv" for each in (path, source))
        self._path = Path(os.path.realpath(path)) if path.is_symlink() else path
        self._folder = Path(f"{self._path}.job")
        self._digests = self._folder / "written.sha256"
        self.first_failure: str | None = None
        with os_errors(path):
            if path.exists() and path.samefile(source):
                raise InvalidRequestError(f"{path} is the input; name another output")
            if path.suffix.lower() not in CSV_SUFFIXES:
                raise InvalidRequestError(
                    f"the answers to {source} are a table; name an output that ends in .csv or .tsv"
                )
            self._check_replaceable()

    @contextmanager
    def open_job(self, source: SheetInput, identity: Identity, retry: bool) -> Iterator[BatchJob]:
        with os_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
        try:
            with open_job(source, self._folder / "answers.jsonl", identity, retry) as job:
                yield job
        except StaleAnswerError as error:
            raise InvalidRequestError(
                f"{self._folder} has an answer to {source.place(error.custom_id)}, and the "
                "prompts, their flags or the adapters have changed since; put them back, name "
                "another output, or delete that folder to start anew"
            ) from None

    def write(self, source: SheetInput, job: BatchJob) -> None:
        table = source.prompts.table
        separator, encoding = table.separator, table.encoding
        if self._is_tsv:
            separator = "\t"
        elif self._is_from_tsv:  # A spreadsheet would split it at the commas within cells.
            separator, encoding = ",", "utf-8-sig"
        data = csv_bytes(self._rows(source, job.answers()), separator, encoding)
        (draft := self._folder / "draft").write_bytes(data)
        with self._digests.open("a") as file:  # It goes first, so that a kill orphans no table.
            print(hashlib.sha256(data).hexdigest(), file=file)
        flush(draft, self._digests)
        self._check_replaceable()  # It may have been edited during the run.
        if self._path.exists():
            shutil.copymode(self._path, draft)
        draft.replace(self._path)

    def _check_replaceable(self) -> None:
        if not self._path.exists():
            return
        if not self._path.is_file():
            raise InvalidRequestError(f"{self._name} is not a regular file; name one as the output")
        if self._overwrites or not self._path.stat().st_size:
            return
        written = self._digests.read_bytes().split() if self._digests.exists() else []
        with self._path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest().encode() in written:
                return
        cause = "has changed since this job wrote it" if written else "was not written by this job"
        raise InvalidRequestError(
            f"{self._name} {cause}; move it, name another output, or add --overwrite"
        )

    def _rows(self, source: SheetInput, answers: Iterator[dict[str, Any]]) -> Iterator[list[str]]:
        table, num_cut = source.prompts.table, 0
        added = _headings([name or BASE for name in source.models], [*table.columns.values()])
        yield [*table.columns.values(), *added]
        for index, row in enumerate(table.rows):
            cells = [_text(row.cells.get(key)) for key in table.columns]
            for model, heading in zip(source.models, added, strict=True):
                answer = next(answers) if index in source.prompts.texts else None
                if answer is None:
                    cells.append("")
                elif answer["error"]:
                    cause = answer["error"]["message"].partition(": ")[2]  # after the job's line
                    cells.append(f"[failed: {cause}]")
                    failure = f"on line {row.line}, for {heading}: {cause}"
                    self.first_failure = self.first_failure or failure
                elif classifier := source.classifiers[model]:
                    cells.append(_labels(answer["response"]["body"], classifier))
                else:
                    text, is_cut = _answer(answer["response"]["body"])
                    cells.append(text)
                    num_cut += is_cut
            yield cells
        if num_cut:
            logger.warning(
                "--max-tokens or the context cut off %s of the answers", format(num_cut, ",")
            )


def _headings(names: list[str], existing: list[str]) -> list[str]:
    """An output may be the next input, so no heading repeats one, or passes for the prompts'."""
    taken, headings = {*map(folded, [*existing, *PROMPT_HEADINGS])}, []
    for name in names:
        choices = (name if number == 1 else f"{name} ({number})" for number in count(1))
        headings.append(next(each for each in choices if folded(each) not in taken))
        taken.add(folded(headings[-1]))
    return headings


def _labels(body: dict[str, Any], classifier: Pooler) -> str:
    scores = body["data"][0]["probs"]
    if len(scores) == 1 or not classifier.predicts_labels:
        return str(scores[0] if len(scores) == 1 else scores)
    [holds] = classifier.predicted(np.array([scores], np.float32))
    return ", ".join(compress(classifier.labels, holds)) or "[no label]"


def _answer(body: dict[str, Any]) -> tuple[str, bool]:
    """A cell's text, and whether it was cut off."""
    [choice] = body["choices"]
    text = (choice["message"]["content"] if "message" in choice else choice["text"]) or ""
    if choice["finish_reason"] != "length":
        return text, False
    note = f"[cut off at token {body['usage']['completion_tokens']}]"
    return f"{text} {note}" if text else note, True


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
