"""An input and its output: which lines are answered, and whether the rest may join them."""

import json
import reprlib
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.jobs import lines, records
from multigraft.jobs.cutoff import cut_at
from multigraft.jobs.identity import BY_TEMPLATE, IMAGE_PROCESSOR, Identity
from multigraft.jobs.index import IndexEntry, LineIndex
from multigraft.jobs.input import InputFile, Source
from multigraft.jobs.lines import CustomId, Line
from multigraft.jobs.output import OutputFile
from multigraft.jobs.records import Digests, Record
from multigraft.server.pooling.paths import POOLING_PATHS

_GO_ON = "the same command then goes on"


class StaleAnswerError(InvalidRequestError):
    """The output has an answer that the input no longer asks for."""

    def __init__(self, message: str, custom_id: CustomId | None) -> None:
        super().__init__(message)
        self.custom_id = custom_id


class BatchJob:
    """A job that `open_job` has opened. Use it from one thread only."""

    def __init__(
        self, source: Source, output: OutputFile, index: LineIndex, identity: Identity
    ) -> None:
        self.index, self.identity = index, identity
        self._source, self._output = source, output
        self._models: dict[str, str | None] = {}  # the digest under which each name has answered
        self._context: int | None = None  # the engine's, once that has started
        self._shortest_cut = identity.longest_context  # of the contexts that have cut an answer

    @property
    def needs_engine(self) -> bool:
        num_lines, num_answered, _ = self.index.counts()
        return num_answered < num_lines or self._shortest_cut < self.identity.longest_context

    def set_context(self, max_model_len: int) -> None:
        """Drop the answers that a shorter context has cut, so that they are redone."""
        self._context = max_model_len
        if self._shortest_cut < max_model_len:
            self.resume(retry_failed=False)

    def resume(self, retry_failed: bool) -> None:
        """Take over the answers in the output. A refusal leaves the file as it was."""
        end, has_stale = self._read_answers(retry_failed)
        for name, digest in self._models.items():
            if self.identity.adapter(name) != digest:
                raise self._changed(f"the adapter {reprlib.repr(name)} has changed or is gone")
        self._output.cut(end)
        if has_stale:
            self._output.rewrite(self.index.answers)
            self._read_answers(retry_failed)

    def read(self, entry: IndexEntry) -> Line:
        line = self._source.read(entry.number, entry.start, entry.size)
        if line and line.digest != entry.digest:
            line = _unless_repeated(line, self.index)
        if line and line.digest == entry.digest:
            return line
        raise self._source.changed()

    def succeed(self, line: Line, body: object, models: Digests) -> None:
        self._pin(models)
        pooler = {"pooler": self.identity.pooler} if line.url in POOLING_PATHS else {}
        images = self.identity.with_images(models) if line.has_images else {}
        metadata = {
            "setup": {**self.identity.setup, **pooler, **images},
            "models": models,
            "max_model_len": self._context,
            # Other lines do not depend on it, so it can be added for the lines that needed it.
            "tool_call_parser": self._tool_call_parser(line) if line.body.get("tools") else None,
        }
        self._write(line, records.success(line, body, metadata), failed=False)

    def fail(self, line: Line, message: str, response: tuple[int, object] | None = None) -> None:
        self._write(line, records.failure(line, message, response), failed=True)

    def answers(self, only_failures: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the output's lines in the input's order."""
        for count, span in enumerate(self.index.answers(only_failures)):
            if not count:
                self._output.check_unchanged()
            yield json.loads(self._output.read(span))

    def first_failure(self) -> str | None:
        failure = next(self.answers(only_failures=True), None)
        return str(failure["error"].get("message")) if failure else None

    def finish(self) -> None:
        """Put the answers in the input's order. Nothing can be read or added after this."""
        end = 0
        for start, size in self.index.answers():
            if start != end:
                self._output.rewrite(self.index.answers)
                break
            end += size
        else:
            self._output.sync()
        self._source.check_unchanged()

    def _write(self, line: Line, data: bytes, failed: bool) -> None:
        self._source.check_unchanged(trusts_times=True)
        self.index.mark(line.number, self._output.append(data), failed)

    def _read_answers(self, retry_failed: bool) -> tuple[int, bool]:
        """Where the last whole line ends, and whether any line must go."""
        end, has_stale = 0, False
        self.index.forget_answers()
        for number, span, record in self._output.records():
            end = sum(span)
            if record.failed_line is None:
                if self._is_cut(entry := self._input_entry(number, record), record):
                    has_stale = True
                else:
                    self.index.mark(entry.number, span, failed=False)
            elif not retry_failed and self._still_holds(record.failed_line, record):
                self.index.mark(record.failed_line, span, failed=True)
            else:
                has_stale = True
        return end, has_stale

    def _input_entry(self, number: int, record: Record) -> IndexEntry:
        """The input line of a success, which must be what this run would have made."""
        self._check_setup(record)
        models = record.models
        if "pooler" not in record.setup:  # The first release wrote no line that pools.
            models = {name: self.identity.migrated(name, old) for name, old in models.items()}
        self._pin(models)
        entry = self.index.with_id(record.custom_id)
        if entry is None:
            problem = f"{self._source.name} has no such line"
        elif entry.digest != record.request:
            problem = f"line {entry.number} of {self._source.name} has changed since"
        elif entry.answer_start is not None:
            problem = "so does an earlier one"
        else:
            return entry
        raise StaleAnswerError(
            f"line {number} of {self._output.name} answers the custom_id {record.custom_id!r}, "
            f"and {problem}; delete that answer, or name another output",
            record.custom_id,
        )

    def _tool_call_parser(self, line: Line) -> str | None:
        """A call that is forced, or not allowed, owes nothing to the template's parser."""
        parser, choice = self.identity.tool_call_parser, line.body.get("tool_choice")
        kind = choice.get("type") if isinstance(choice, dict) else choice
        is_auto = kind in (None, "auto", "allowed_tools")
        return parser if is_auto or parser != BY_TEMPLATE else None

    def _check_setup(self, record: Record) -> None:
        setup, parser = self.identity.setup, self.identity.tool_call_parser
        if "pooler" in record.setup:
            setup = {**setup, "pooler": self.identity.pooler}
        if IMAGE_PROCESSOR in record.setup:
            setup = {**setup, **self.identity.with_images(record.models)}
        # An output of the first release has no digest of a vocabulary such as tekken.json.
        for name in sorted((setup.keys() - {"vocabulary"}) | record.setup.keys()):
            before, now = (each.get(name, "the default") for each in (record.setup, setup))
            if before != now and (name != "model" or before != self.identity.model_without_tower):
                raise self._changed(f"the {name} has changed from {before} to {now}")
        if record.tool_call_parser not in (None, parser):
            raise self._changed(
                f"the tool_call_parser has changed from {record.tool_call_parser} to {parser}"
            )
        if record.max_model_len and not self.identity.computes_as_at(record.max_model_len):
            raise self._changed(
                f"the max_model_len, which picks this model's RoPE scaling, has changed from "
                f"{record.max_model_len} to {self.identity.longest_context}"
            )

    def _is_cut(self, entry: IndexEntry, record: Record) -> bool:
        """Whether a context shorter than the engine's cut the answer; False before it runs."""
        if (record.max_model_len or 0) >= self.identity.longest_context:
            return False
        if (context := cut_at(self.read(entry), record)) is None:
            return False
        self._shortest_cut = min(self._shortest_cut, context)
        return context < (self._context or 0)

    def _still_holds(self, number: int, record: Record) -> bool:
        """Whether a failure's input line is as it was, and where it was."""
        if record.custom_id is None:
            entry = self.index.with_number(number)
        else:
            entry = self.index.with_id(record.custom_id)
        return entry is not None and (
            (entry.number, entry.digest, entry.answer_start) == (number, record.request, None)
        )

    def _pin(self, models: Digests) -> None:
        for name, digest in models.items():
            if self._models.setdefault(name, digest) != digest:
                raise self._changed(f"the adapter {reprlib.repr(name)} has changed")

    def _changed(self, change: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{change} since {self._output.name} was begun; put it back, or name another output"
        )


def _unless_repeated(line: Line, index: LineIndex) -> Line:
    first = index.with_id(line.custom_id)
    if first is None or first.number == line.number:
        return line
    problem = f"line {first.number} already has the custom_id {line.custom_id!r}; change it"
    return lines.bad_line(line.number, None, problem)


@contextmanager
def open_job(
    source: Path | Source, target: Path, identity: Identity, retry_failed: bool
) -> Iterator[BatchJob]:
    try:
        with os_errors(target), ExitStack() as stack:
            if isinstance(source, Path):
                file: Source = stack.enter_context(closing(InputFile(source)))
                if target.exists() and target.samefile(source):
                    raise InvalidRequestError(f"{target} is the input; name another output")
            else:
                file = source
            index = stack.enter_context(closing(LineIndex()))
            for start, size, line in file.scan():  # A refused input leaves no output behind.
                index.add(start, size, _unless_repeated(line, index))
            job = BatchJob(file, stack.enter_context(closing(OutputFile(target))), index, identity)
            job.resume(retry_failed)
            yield job
    except sqlite3.OperationalError as error:
        raise MultigraftError(
            f"the temporary index of lines failed ({error}); set TMPDIR to a folder with room, "
            f"and {_GO_ON}"
        ) from error


@contextmanager
def os_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or target
        raise MultigraftError(f"{place}: {error.strerror}; mend that, and {_GO_ON}") from error
