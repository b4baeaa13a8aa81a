"""The report in Markdown, with nothing in it that names the user or the machine."""

import os
import re
import socket
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

OUTCOMES = "passed", "failed", "skipped", "not run"
_TRACEBACK_LINES, _LINE_LENGTH = 30, 200
_TRACEBACK_CHARACTERS = 40_000  # in all, since an issue on GitHub holds 65,536
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY", re.IGNORECASE)


def anonymous(text):
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "<secret>")
    text = re.sub(r"""[^\s"'(]*/(site|dist)-packages/""", "", text)
    places = {Path.cwd(): ".", Path.home(): "~", Path(tempfile.gettempdir()): "<tmp>"}
    places |= {Path(prefix): "<python>" for prefix in (sys.prefix, sys.base_prefix)}
    # pytest also gives a path relative to the working folder.
    names = {str(path): label for path, label in places.items() if path != path.parent}
    names |= {os.path.relpath(path): label for path, label in names.items()}
    for name in sorted(filter(lambda name: name.strip("./"), names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w/]){re.escape(name)}(?![\w-])", names[name], text)
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        text = re.sub(rf"(?<![\w/-]){re.escape(name)}(?![\w-])", "<host>", text)
    return text


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def quoted(text):
    """A code block of the text's first and last lines."""
    lines = [line[:_LINE_LENGTH] for line in anonymous(text).splitlines() if line.strip(" ^~")]
    if len(lines) > _TRACEBACK_LINES:
        lines[6 : 6 - _TRACEBACK_LINES] = ["..."]
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}\n{body}\n{fence}"


def _counts(results):
    files = defaultdict(Counter)
    for name, result in sorted(results.items()):
        files[name.partition("::")[0].removeprefix("tests/backends/")][result.outcome] += 1
    files["all"] = Counter(result.outcome for result in results.values())
    rows = ([name, *(counts[each] for each in OUTCOMES)] for name, counts in files.items())
    return table(("file", *OUTCOMES), rows)


def _names(names):
    """The cases of one test share its name."""
    cases = defaultdict(list)
    for name in names:
        test, _, case = name.removeprefix("tests/backends/").partition("[")
        cases[test] += [case[:-1]] * bool(case)
    for test, own in cases.items():
        shown = ", ".join(own[:3]) + (f" and {len(own) - 3} more" if own[3:] else "")
        yield f"- `{test}[{shown}]`" if own else f"- `{test}`"


def _failures(results):
    """One fault often fails many tests, so those with the same error share a traceback."""
    errors, room = defaultdict(list), _TRACEBACK_CHARACTERS
    for name, result in results.items():
        if result.outcome == "failed":
            error = re.search(r".*\n.*\n(^E .*\n?)+", result.text, re.MULTILINE)
            errors[error[0] if error else name].append(name)
    for number, (error, names) in enumerate(errors.items(), 1):
        text = quoted(results[names[0]].text)
        if len(text) > room:
            text = quoted(error.strip().splitlines()[-1])
        room -= len(text)
        yield from (f"### Failure {number}", "\n".join(_names(names)), text)


def tests_section(results):
    parts = ["## Tests", _counts(results), *_failures(results)]
    if reasons := Counter(each.text for each in results.values() if each.outcome == "skipped"):
        lines = (f"- {count}: {anonymous(reason)}" for reason, count in reasons.items())
        parts += ["### Skipped", "\n".join(lines)]
    late = {name: each.text for name, each in results.items() if each.outcome == "not run"}
    if late:
        stopped = (f"- `{name}`: {text}" for name, text in late.items() if text)
        waiting = _names(name for name, text in late.items() if not text)
        parts += ["### Not run by the deadline", "\n".join([*stopped, *waiting])]
    return "\n\n".join(parts)
