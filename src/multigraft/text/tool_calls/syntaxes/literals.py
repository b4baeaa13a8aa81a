"""Reads calls whose values are Python's literals or Gemma's, and writes them as JSON.

Python's are `[f(a='x', b=True)]`, and Gemma's `call:f{a:<|"|>x<|"|>,b:true}`. Both take JSON too.
"""

import json
import re
import sys

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.formats import CallFormat
from multigraft.text.tool_calls.open_call import OpenCall
from multigraft.text.tool_calls.syntaxes.lists import NAME, read_list

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
WORD = re.compile(r"[\w.+-]*")

_MAX_DEPTH = 64  # Each level is a generator that every token passes through.
_KEY = re.compile(r"""[^=:,(){}\[\]<>"'\n]*""")
_QUOTES = ('"""', "'''", '"', "'")
_WITHIN_STRING = re.compile(r"""[^"'\\]*""")
_ESCAPES = dict(zip("abfnrtv0\"'\\/", "\a\b\f\n\r\t\v\0\"'\\/", strict=True)) | {"\n": ""}
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")


def read_python(cursor: Cursor, call: OpenCall, _: CallFormat, is_marked: bool) -> Read[bool]:
    def read_one() -> Read[bool]:
        name = yield from cursor.run(NAME)
        if not (yield from cursor.literal("(")):
            return False
        call.start(name)
        return (yield from Literals(cursor, call).items(")", "="))

    if (yield from cursor.literal("[")):
        return (yield from read_list(cursor, call, read_one))
    while is_marked and (yield from read_one()):  # OLMo 3 gives each call a line.
        yield from cursor.run()
        if (yield from cursor.peek()) in ("<", ""):
            return True
        if not call.end(True):
            break
        cursor.taken()
    return False


def read_gemma(cursor: Cursor, call: OpenCall, call_format: CallFormat, _: bool) -> Read[bool]:
    name = (yield from cursor.run(NAME)) if (yield from cursor.literal("call:")) else ""
    if not name or not (yield from cursor.literal("{")):
        return False
    call.start(name)
    return (yield from Literals(cursor, call, call_format.quote).items("}", ":"))


def read_raw_string(cursor: Cursor, call: OpenCall, ends: tuple[str, ...]) -> Read[bool]:
    call.write('"')
    yield from cursor.copying(cursor.until(ends), call.write_in_string)
    call.write('"')
    return bool((yield from cursor.one_of(ends)))


class Literals:
    """`OpenCall.end` checks what this writes, so a word that is no number need not stop it."""

    def __init__(self, cursor: Cursor, call: OpenCall, quote: str = "") -> None:
        self._cursor, self._call, self._quote = cursor, call, quote
        self._quotes = (quote, *_QUOTES) if quote else _QUOTES

    def value(self, depth: int = 0) -> Read[bool]:
        cursor = self._cursor
        if quote := (yield from cursor.one_of(self._quotes)):
            return (yield from self._string(quote))
        if depth < _MAX_DEPTH and (bracket := (yield from cursor.one_of("{[("))):
            closing = "}])"["{[(".index(bracket)]
            return (yield from self.items(closing, ":" if bracket == "{" else "", depth + 1))
        word = yield from cursor.run(WORD)
        self._call.write(CONSTANTS.get(word, word))
        return bool(word)

    def items(self, closing: str, after_key: str, depth: int = 0) -> Read[bool]:
        """The members of an object, or without `after_key` the items of an array."""
        cursor, write, comma, has_comma = self._cursor, self._call.write, "", True
        write("{" if after_key else "[")
        yield from cursor.run()
        while not (yield from cursor.literal(closing)):
            write(comma)
            if not has_comma or (after_key and not (yield from self._key(after_key))):
                return False
            if not (yield from self.value(depth)):
                return False
            yield from cursor.run()
            comma, has_comma = ", ", (yield from cursor.literal(","))
            yield from cursor.run()
        write("}" if after_key else "]")
        return True

    def _key(self, after_key: str) -> Read[bool]:
        cursor = self._cursor
        if quote := (yield from cursor.one_of(self._quotes)):
            is_sound = yield from self._string(quote)
        else:
            key = (yield from cursor.run(_KEY)).rstrip()
            self._call.write(json.dumps(key, ensure_ascii=False))
            is_sound = bool(key)
        self._call.write(": ")
        yield from cursor.run()
        is_sound = is_sound and (yield from cursor.literal(after_key))
        yield from cursor.run()
        return is_sound

    def _string(self, quote: str) -> Read[bool]:
        cursor, call = self._cursor, self._call
        if quote == self._quote:
            return (yield from read_raw_string(cursor, call, (quote,)))
        call.write('"')
        while (yield from cursor.peek()):
            if (yield from cursor.literal(quote)):
                # LFM2.5's template escapes nothing, so a quote ends a string only where one can.
                space = yield from cursor.run()
                if (yield from cursor.peek()) in ",:)]}":
                    call.write('"')
                    return True
                call.write_in_string(quote + space)
            elif (yield from cursor.literal("\\")):
                yield from self._escape()
            else:
                call.write_in_string((yield from cursor.one_of("\"'")))
            yield from cursor.copying(cursor.run(_WITHIN_STRING), call.write_in_string)
        return False

    def _escape(self) -> Read[None]:
        cursor, call = self._cursor, self._call
        if letter := (yield from cursor.one_of(_ESCAPES)):
            call.write_in_string(_ESCAPES[letter])
            return
        letter, digits = (yield from cursor.one_of(_NUM_DIGITS)), ""
        while len(digits) < _NUM_DIGITS.get(letter, 0) and (
            digit := (yield from cursor.one_of(_HEX_DIGITS))
        ):
            digits += digit
        if len(digits) == _NUM_DIGITS.get(letter) and int(digits, 16) <= sys.maxunicode:
            call.write(json.dumps(chr(int(digits, 16)))[1:-1])  # Half of a pair stays an escape.
        else:
            call.write_in_string("\\" + letter + digits)
