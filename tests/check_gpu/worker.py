"""A pytest plugin. The processes that share a folder run each test once between them.

Each writes its events as lines of JSON, so that what it did is known after it has crashed.
"""

import hashlib
import json
import os
import resource
import sys
from collections import Counter
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--events", type=Path, help="a file in the folder that the processes share")
    parser.addoption("--first-of-each-file", action="store_true", help="run no other test")


def pytest_configure(config):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump of gigabytes would take the time.
    config.pluginmanager.register(Worker(config.getoption("events")))


def by_value(items):
    """Breadth first: each file's first test, and each test's first case, come before any second.

    That also keeps the processes from compiling the same kernels at the same time.
    """
    functions, cases, ranks = {}, Counter(), {}
    for item in items:
        known = functions.setdefault(item.path, {})
        function = known.setdefault(item.originalname, len(known))
        case = item.path, function, _target(item)
        ranks[item], cases[case] = (cases[case], function), cases[case] + 1
    return sorted(items, key=ranks.get)


def _target(item):
    return item.callspec.params.get("target") if hasattr(item, "callspec") else None


def _device_is_lost():
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # for the other processes
        except RuntimeError as error:
            return str(error)
    return None


class Worker:
    def __init__(self, events):
        self._events, self._reports = events, []

    def _tell(self, event, name="", text=""):
        with self._events.open("a") as file:
            file.write(json.dumps([event, name, text]) + "\n")

    def _claim(self, item):
        try:
            (self._events.parent / hashlib.sha256(item.nodeid.encode()).hexdigest()).mkdir()
        except FileExistsError:
            return False
        return True

    def _tell_outcome(self, name, reports):
        for report in reports:
            if report.failed:
                stderr = "\n".join(report.capstderr.splitlines()[-5:])
                return self._tell("failed", name, f"{report.longreprtext}\n{stderr}".strip())
        for report in reports:
            if report.skipped:
                reason = getattr(report, "wasxfail", None) or report.longrepr[2]
                return self._tell("skipped", name, reason.removeprefix("Skipped: "))
        return self._tell("passed", name)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._tell_outcome(report.nodeid, [report])

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if triton := sys.modules.get("triton"):  # A test that compiles many kernels has not hung.
            triton.knobs.compilation.listener = lambda **_: self._tell("compiled")
        items = by_value(session.items)
        if session.config.getoption("first_of_each_file"):
            items = [*{item.path: item for item in reversed(items)}.values()]
        for item in items:
            self._tell("collected", item.nodeid)
        for item in filter(self._claim, items):
            self._tell("started", item.nodeid)
            self._reports.clear()
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            fault = _device_is_lost()
            if fault and not any(report.failed for report in self._reports):
                self._tell("failed", item.nodeid, f"The test left the GPU unusable: {fault}")
            else:
                self._tell_outcome(item.nodeid, self._reports)
            if fault:
                os._exit(1)  # Every later test would fail in this process.
        self._tell("finished")
        return True
