"""The parts of an assistant's answer, as a parser finds them. Every chat protocol writes these."""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

# Mistral's templates refuse any other id, and the rest take any.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def _new_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str
    id: str = field(default_factory=_new_id, compare=False)


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the open call's JSON object."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The arguments of a call that is cut off or broken never parse. Its text follows as `Text`."""

    is_complete: bool = True


Event = Text | Reasoning | CallStart | Arguments | CallEnd


def joined(events: Iterable[Event]) -> list[Event]:
    """The events of a whole answer: without incomplete calls, and with neighbours as one."""
    kept, start = list[Event](), 0
    for event in events:
        if isinstance(event, CallStart):
            start = len(kept)
        kept.append(event)
        if isinstance(event, CallEnd) and not event.is_complete:
            del kept[start:]
    return merged(kept)


def merged(events: Iterable[Event]) -> list[Event]:
    """The events without empty pieces, and with neighbours of one kind as one."""
    result = list[Event]()
    for _, group in groupby((e for e in events if getattr(e, "text", True)), type):
        run = [*group]
        pieces = [each for each in run if isinstance(each, Text | Reasoning | Arguments)]
        result += [type(pieces[0])("".join(each.text for each in pieces))] if pieces else run
    return result
