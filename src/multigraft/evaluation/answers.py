"""Generated answers: what of them is compared, and where they are kept."""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from multigraft.evaluation.examples import Example
from multigraft.text.chat.messages import template_messages
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tool_calls.events import Arguments, CallStart, Text, joined
from multigraft.text.tool_calls.formats import OutputFormats
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.templates import calls_of, reasoning_of
from multigraft.text.tool_calls.tools import check_tools

_TAIL_TOKENS = 16  # hold the marker with which a prompt opens the reasoning


class AnswerReader:
    """Leaves out the reasoning, and writes each tool call as a line of JSON."""

    def __init__(self, tokenizer: Tokenizer, example: Example) -> None:
        template = tokenizer.template_source(None, example.tools)
        self._reasoning = reasoning_of(template, tokenizer.token_bytes.added)
        self._tokenizer, self._example = tokenizer, example
        has_calls = bool(example.answer.get("tool_calls"))
        self.formats = OutputFormats(calls_of(template) if has_calls else None, self._reasoning)
        self.may_reason = self._reasoning.closing in template

    def answer(self, text: str, prompt: Sequence[int]) -> str:
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:])
        return self._read(text, tail.rstrip().endswith(self._reasoning.opening))

    def reference(self) -> str:
        """Data for a template that opens the reasoning itself has only the closing marker."""
        [message] = template_messages([self._example.answer])
        text, reasoning = message.get("content", ""), self._reasoning
        is_reasoning = reasoning.closing in text and reasoning.opening not in text
        calls = (each["function"] for each in message.get("tool_calls", ()))
        lines = [_call(each.get("name"), each["arguments"]) for each in calls]
        return "\n".join([self._read(text, is_reasoning), *lines]).strip()

    def _read(self, text: str, is_reasoning: bool) -> str:
        tools = self._example.tools if self.formats.calls else None
        listed = [{"type": "function", "function": e.get("function", e)} for e in tools or ()]
        schemas = check_tools(listed, None, True).schemas
        events = joined(OutputParser(self.formats, schemas, is_reasoning).push(text, True))
        content = "".join(each.text for each in events if isinstance(each, Text))
        names = [each.name for each in events if isinstance(each, CallStart)]
        arguments = [json.loads(each.text) for each in events if isinstance(each, Arguments)]
        return "\n".join([content.strip(), *map(_call, names, arguments)]).strip()


def _call(name: object, arguments: object) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, sort_keys=True)


class AnswerFile:
    """One temporary file for all checkpoints. It lasts as long as any of their answers."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, texts: Iterable[str]) -> Sequence[str]:
        ends = array("q", [self.file.tell()])
        for text in texts:
            ends.append(ends[-1] + self.file.write(text.encode(errors="surrogatepass")))
        self.file.flush()
        return _Answers(self, ends)


class _Answers(Sequence[str]):
    def __init__(self, store: AnswerFile, ends: Sequence[int]) -> None:
        self._store, self._ends = store, ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[each] for each in chosen]
        start, end = self._ends[chosen : chosen + 2]
        data = os.pread(self._store.file.fileno(), end - start, start)
        return data.decode(errors="surrogatepass")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)
