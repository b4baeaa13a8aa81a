"""Turn a command line as vLLM takes it into one that typer does."""

import difflib
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.flag_values import join_dotted_flags, json_object
from multigraft.api.options.vllm_flags import REFUSED
from multigraft.api.options.vllm_options import FLAGS, VARIABLES, Arity, judge, option_name
from multigraft.cli.config_file import Value, read_config_file
from multigraft.errors import InvalidRequestError
from multigraft.model.files.hub import is_hub_id
from multigraft.model.gguf.source import looks_like_gguf

_VLLM = {flag.spelling: flag.arity for flag in FLAGS.values()}
_VLLM |= {f"--no-{flag[2:]}": arity for flag, arity in _VLLM.items() if arity is Arity.SWITCH}
_ALIASES = {flag.alias: flag.spelling for flag in FLAGS.values() if flag.alias}
_ALIASES |= {"-i": "--input-file", "-o": "--output-file", "-h": "--help"}
_LONG_FLAG = re.compile(r"--[A-Za-z][\w.+-]*(=|$)")
_JOINED = re.compile(r"(--[A-Za-z][\w.+-]*)[\s:]")
_LEVEL = re.compile(r"-O([0-3])")
_REPEATED = ("--adapter", "--image", "--metric")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class CommandLine(NamedTuple):
    words: list[str]
    warnings: list[str]


class _Given(NamedTuple):
    flag: str  # in full, without `no-`; empty for an argument
    value: Value


def normalize(arguments: Sequence[str], own: Mapping[str, Arity]) -> CommandLine:
    """`arguments` follow the command's name, and `own` are that command's flags."""
    reader = _Reader(own)
    given, rest = reader.read(arguments)
    has_model = len(rest) > 1 or any(flag in ("", "--model") for flag, _ in given)
    paths = {str(path) for flag, path in given if flag == "--config"}
    if len(paths) > 1:
        raise InvalidRequestError("--config is given twice; put all the flags in one file")
    in_file = [each for path in paths for each in reader.read_file(path)]
    # The command line replaces the file's values, and never adds to a list of them.
    replaced = {flag for flag, _ in given}
    if "--api-key" in replaced and sum(not flag for flag, _ in given) > 1:
        raise InvalidRequestError(  # Typer would quote the extra word, which may be a key.
            "the line has more than one MODEL; for several keys, write --api-key=A --api-key=B"
        )
    if has_model and "--port" in own:  # The arguments of the other commands are not models.
        replaced.add("--model")
    in_file = [each for each in in_file if each.flag not in replaced]
    if not has_model and all(flag != "--model" for flag, _ in in_file) and reader.doubts:
        raise _ambiguous(reader.doubts[0])
    line = CommandLine([], [])
    for flag, value in (*in_file, *given):
        _translate(flag, value, own, line)
    line.words.extend(rest)
    return line


def refuse_variables() -> None:
    """Stop for one of vLLM's environment variables that would change answers or safety."""
    for name, variable in VARIABLES.items():
        if variable.verdict is REFUSED:
            judge(name, os.environ.get(name), name)


class _Reader:
    """Splits words into flags and their values, as argparse does."""

    def __init__(self, own: Mapping[str, Arity]) -> None:
        self._own, self._arities = own, {**own, **_VLLM}
        self.doubts = list[str]()  # flags whose last value may be the model

    def read(self, arguments: Sequence[str]) -> tuple[list[_Given], list[str]]:
        """The second part starts with `--`."""
        words = deque(join_dotted_flags(arguments, self._full_name))
        given = list[_Given]()
        while words and words[0] != "--":
            word = words.popleft()
            if word.startswith("--help="):  # vLLM searches its help so.
                word = "--help"
            if level := _LEVEL.fullmatch(word):
                word = f"-O={level[1]}"
            if joined := _JOINED.match(word):  # Typer would quote the value, which may be a key.
                raise InvalidRequestError(
                    f"{joined[1]} and its value are one argument; split them, "
                    f"or write {joined[1]}=VALUE"
                )
            given.append(self._flag(word, words) if self._is_flag(word) else _Given("", word))
        return given, [*words]

    def read_file(self, path: str) -> list[_Given]:
        words = list[str]()
        for flag, value in read_config_file(path, self._full_name).items():
            arity = self._arities.get(flag)
            if isinstance(value, list) and (arity is Arity.LIST or flag in _REPEATED):
                words += (f"{flag}={each}" for each in value)
            elif isinstance(value, list):
                words.append(f"{flag}={value[0] if len(value) == 1 else json.dumps(value)}")
            elif arity in (Arity.SWITCH, None) or not isinstance(value, bool):
                words.append(f"{flag}={value}")
            elif value and flag != "--hf-token":  # For that flag, true means the saved token.
                raise InvalidRequestError(f"--config {path}: {flag} needs a value")
        try:
            given, _ = self.read(words)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"--config {path}: {error}") from None
        if any(flag in ("", "--config") for flag, _ in given):
            raise InvalidRequestError(f"--config {path} has a key that is no flag, or is `config`")
        return given

    def _flag(self, word: str, words: deque[str]) -> _Given:
        name, equals, value = word.partition("=")
        if not (flag := self._full_name(name)):
            raise self._unknown(name)
        if (arity := self._arities[flag]) is Arity.SWITCH:
            if (is_on := _TRUTH.get(value.lower()) if equals else True) is None:
                raise InvalidRequestError(f"{flag} takes no value but true or false")
            is_negative = flag.startswith("--no-")
            return _Given(f"--{flag[5:]}" if is_negative else flag, is_on != is_negative)
        if equals:
            return _Given(flag, value)
        # Typer would take the next flag as the value, as when a shell variable is not set.
        if not words or words[0] == "--" or self._is_flag(words[0]):
            raise InvalidRequestError(
                f"{flag} needs a value; write {flag}=VALUE for one that starts with a dash"
            )
        values = [words.popleft()]
        while arity is Arity.LIST and words and _is_item(flag, words[0]):
            values.append(words.popleft())
        if arity is Arity.LIST and _may_hold_model(flag, values):
            self.doubts.append(flag)
        return _Given(flag, values if arity is Arity.LIST else values[0])

    def _is_flag(self, word: str) -> bool:
        is_short = word.partition("=")[0] in _ALIASES or _LEVEL.fullmatch(word)
        return bool(is_short or _LONG_FLAG.match(word))

    def _full_name(self, name: str) -> str | None:
        if (name := _ALIASES.get(name, name).replace("_", "-")) in self._arities:
            return name
        found = self._completions(name)
        return found[0] if len(found) == 1 else None

    def _completions(self, start: str) -> list[str]:
        """vLLM's flags come first, so that none of ours makes its abbreviations ambiguous."""
        groups = (
            [flag for flag in flags if flag.startswith(start)] for flags in (_VLLM, self._own)
        )
        return next(filter(None, groups), []) if start.startswith("--") else []

    def _unknown(self, name: str) -> InvalidRequestError:
        if found := self._completions(spelled := name.replace("_", "-")):
            return InvalidRequestError(f"{name} may be any of {', '.join(sorted(found))}")
        [nearest] = difflib.get_close_matches(spelled, self._arities, n=1, cutoff=0)
        return InvalidRequestError(f"{name} is not a flag; the nearest is {nearest}")


def _translate(flag: str, value: Value, own: Mapping[str, Arity], line: CommandLine) -> None:
    """Add typer's words for one flag to the line, or the warning for a flag that has none."""
    name = option_name(flag)
    if flag == "--structured-outputs-config":
        keys = json_object(flag, value)
        if parser := keys.pop("reasoning_parser", None):
            _translate("--reasoning-parser", str(parser), own, line)
        value = json.dumps(keys)
    if not flag:
        line.words.append(str(value))
    elif flag == "--data-parallel-size" and "--replicas" in own and value not in ("1", "None"):
        line.words.append(f"--replicas={value}")
    elif flag == "--config" or (value == "None" and getattr(EngineConfig, name, 0) is None):
        return
    elif flag not in own:
        line.warnings.extend(filter(None, [judge(name, value, flag)]))
    elif not isinstance(value, bool):
        line.words.extend(f"{flag}={each}" for each in _values(flag, value))
    elif value or f"--no-{flag[2:]}" in own:
        line.words.append(flag if value else f"--no-{flag[2:]}")
    else:  # This flag is off unless it is given, and the last word on it counts.
        line.words[:] = (word for word in line.words if word != flag)


def _values(flag: str, value: str | list[str]) -> Iterator[str]:
    for each in [value] if isinstance(value, str) else value:
        modules = [each]
        if flag == "--lora-modules" and each.startswith("["):
            with suppress(ValueError, RecursionError):
                modules = [*map(json.dumps, json.loads(each))]
        yield from modules


def _is_item(flag: str, word: str) -> bool:
    return word.isdecimal() if flag.endswith(("-sizes", "-nodes")) else not word.startswith("-")


def _may_hold_model(flag: str, values: Sequence[str]) -> bool:
    # A model is not NAME=PATH, so it is refused as a module.
    if flag == "--lora-modules" or not _is_item(flag, "model"):
        return False
    first, *others = values  # `--api-key $KEY MODEL` leaves one value if KEY is not set.
    is_known = (is_hub_id(first) and "/" in first) or _is_model_folder(first)
    return bool(others) or is_known or looks_like_gguf(first)


def _is_model_folder(word: str) -> bool:
    return os.path.isfile(f"{word}/config.json")  # noqa: PTH113 (Path's raises for a long name)


def _ambiguous(flag: str) -> InvalidRequestError:
    """The error quotes no value, since any of them may be an API key."""
    return InvalidRequestError(
        f"the last word after {flag} may be the model or a value of the flag; name the model "
        f"with --model, or write {flag}=VALUE for each value"
    )
