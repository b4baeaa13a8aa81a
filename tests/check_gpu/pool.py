"""Run tests in several processes until a deadline. A process that dies or hangs is replaced."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from typing import NamedTuple

HANG_SECONDS = 200  # since a test started, or last compiled a kernel


class Result(NamedTuple):
    outcome: str  # passed, failed, skipped or not run
    text: str = ""


def start(command, log, errors=subprocess.STDOUT):
    """In a process group of its own, so that `stop` also ends its children."""
    with log.open("w") as file:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=errors, process_group=0
        )


def stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in the driver may never end.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


class _Process:
    def __init__(self, arguments, home, results):
        self._events, self._log = home.with_suffix(".events"), home.with_suffix(".log")
        self._events.touch()
        self._results, self._num_read = results, 0
        self.test, self.since, self.has_run, self.has_finished = None, 0.0, False, False
        options = [f"--events={self._events}", f"--basetemp={home}", "--tb=short", "--quiet"]
        plugins = ["-p", f"{__package__}.worker", "-p", "no:cacheprovider"]
        self.process = start(
            [sys.executable, "-m", "pytest", *plugins, *options, *arguments], self._log
        )

    def read(self, now):
        lines = self._events.read_text().split("\n")[self._num_read : -1]
        self._num_read += len(lines)
        for event, name, text in map(json.loads, lines):
            if event == "collected":
                self._results.setdefault(name, Result("not run"))
            elif event == "started":
                self.test, self.since, self.has_run = name, now, True
            elif event == "compiled":
                self.since = now
            elif event == "finished":
                self.has_finished = True
            else:
                self._results[name], self.test = Result(event, text), None

    def fail(self, reason):
        """The log ends with the stack that Python prints at a fatal signal."""
        log = self._log.read_text(errors="replace")
        _, fatal, stack = log.partition("Fatal Python error")
        lines = (fatal + stack).splitlines()[:25] or log.splitlines()[-25:]
        self._results[self.test or "pytest"] = Result("failed", "\n".join([*lines, reason]))


def run_tests(arguments, folder, jobs, deadline, clock=time.monotonic):
    """Each test's `Result`, by its name. `arguments` are pytest's."""
    results, homes = {}, (folder / f"process{number}" for number in itertools.count())
    running = [_Process(arguments, next(homes), results) for _ in range(jobs)]
    try:
        while running and clock() < deadline:
            time.sleep(0.05)
            for each in running[:]:
                status, now = each.process.poll(), clock()
                each.read(now)
                has_hung = each.test and now - each.since > HANG_SECONDS
                if status is None and not has_hung and not each.has_finished:
                    continue
                if status is None and has_hung:
                    each.process.send_signal(signal.SIGABRT)  # for its stack
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        each.process.wait(5)
                    each.fail(f"The test made no progress for {HANG_SECONDS} s.")
                elif each.test or not (each.has_run or each.has_finished):
                    each.fail(f"The process ended with status {status}.")
                stop(each.process)
                running.remove(each)
                if each.has_run and not each.has_finished:
                    running.append(_Process(arguments, next(homes), results))
    finally:
        for each in running:
            stop(each.process)
    for each in running:
        each.read(clock())
        if each.test:
            results[each.test] = Result(
                "not run", f"stopped, {clock() - each.since:.0f} s after its last progress"
            )
    return results
