"""A pytest plugin that puts the sanitized build in the place of the native module."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

NAME = "multigraft.backends.cpu._native"
[PATH] = (Path(__file__).parents[2] / "build/sanitize").glob("_native*.so")

del os.environ["LD_PRELOAD"]  # Child processes do not load this build.
assert NAME not in sys.modules
sys.modules[NAME] = module_from_spec(spec_from_file_location(NAME, PATH))
sys.modules[NAME].__spec__.loader.exec_module(sys.modules[NAME])


def pytest_sessionstart():
    from multigraft.backends.cpu import backend

    assert backend._native.__file__ == str(PATH)
