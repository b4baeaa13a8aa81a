"""A clock for `lora/source/version.py` that moves only while that module sleeps."""

import os
import sched
from pathlib import Path

from multigraft.lora.source import version


def wait_for_whole_saves(monkeypatch):
    """On the real clock: a pause of a test's trainer must not pass for the end of its save."""
    for name in ("_SETTLE_NS", "_MAX_WAIT_NS"):
        monkeypatch.setattr(version, name, 60 * 10**9)


class FakeClock:
    """A file's ctime is on this clock too: it is the time at which the file was written."""

    def __init__(self, root, monkeypatch):
        self._root, self._now_ns, self._written_ns = root, 0, {}
        self._events = sched.scheduler(self.time_ns, lambda _: None)
        self._real_stamp = version.stamp_of
        monkeypatch.setattr(version, "time", self)
        monkeypatch.setattr(version, "stamp_of", self._stamp)

    def time_ns(self):
        return self._now_ns

    monotonic_ns = time_ns

    def after(self, seconds, function, *arguments):
        self._events.enter(seconds * 1e9, 0, function, arguments)

    def sleep(self, seconds):
        for path in self._root.rglob("*"):
            if path.is_file():
                self._stamp(path.parent, path.name)
        self._now_ns += round(seconds * 1e9)
        self._events.run(blocking=False)

    def _stamp(self, parent, name):
        stamp, path = self._real_stamp(parent, name), Path(os.path.realpath(parent / name))
        # The contents tell apart two writes within one tick of the kernel's clock.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
            written_ns = self._written_ns.setdefault((path, stamp, file.read()), self._now_ns)
        return stamp._replace(ctime_ns=written_ns)
