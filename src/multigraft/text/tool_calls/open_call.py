"""Turns the call that a reader is in the middle of into events."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from multigraft.text.tool_calls.events import Arguments, CallEnd, CallStart, Event


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_JSON = json.JSONDecoder(parse_int=len, parse_constant=_refuse)  # `int` refuses 5,000 digits.


def is_json(text: str) -> bool:
    try:
        _JSON.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


class OpenCall:
    """A call to an unknown tool gives no events, so a reader can pass over it as over any other.

    A last brace is held back until the call is confirmed, so that a client never runs a bad one.
    """

    def __init__(
        self,
        schemas: Mapping[str, Mapping[str, Any]],
        strict: Collection[str],
        emit: Callable[[Event], None],
    ) -> None:
        self._schemas, self._strict, self._emit = schemas, strict, emit
        self._name, self._held = "", ""
        self._pieces: list[str] = []

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schemas.get(self._name, {})

    @property
    def is_strict(self) -> bool:
        return self._name in self._strict

    def start(self, name: str) -> None:
        if name in self._schemas:
            self._name = name
            self._emit(CallStart(name))

    def write(self, text: str) -> None:
        if self._name and text:
            self._pieces.append(text)
            sent = self._held + text.removesuffix("}")
            self._held = "}" if text.endswith("}") else ""
            self._emit(Arguments(sent))

    def write_in_string(self, text: str) -> None:
        self.write(json.dumps(text, ensure_ascii=False)[1:-1])

    def end(self, is_sound: bool) -> bool:
        """Whether there was a call, and it is complete."""
        if not self._name:
            return False
        if is_complete := is_sound and is_json("".join(self._pieces)):
            self._emit(Arguments(self._held))
        self._emit(CallEnd(is_complete))
        self._name, self._held, self._pieces = "", "", []
        return is_complete
