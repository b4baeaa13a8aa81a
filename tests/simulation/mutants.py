"""python -m tests.simulation.mutants: plant each bug in a copy of the source, and see it caught.

Arguments choose the bugs whose names have one of them.
"""

import multiprocessing
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory

import multigraft  # so that each child finds the libraries imported
from tests.simulation.bugs import BUGS
from tests.simulation.draft_bugs import DRAFT_BUGS
from tests.simulation.image_bugs import IMAGE_BUGS
from tests.simulation.policy_bugs import POLICY_BUGS
from tests.simulation.prompt_bugs import PROMPT_BUGS

ALL_BUGS = [*BUGS, *POLICY_BUGS, *DRAFT_BUGS, *PROMPT_BUGS, *IMAGE_BUGS]
NUM_SEEDS = 1800  # The tests run the same, so they would catch each bug too.


def first_failure(bug):
    """Call this in a fresh process: a copy of the package takes the package's place."""
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(Path(multigraft.__file__).parent, Path(folder, "multigraft"))
        if bug:
            (copy / bug.path).write_text(bug.plant((copy / bug.path).read_text()))
        for name in list(sys.modules):
            if name.split(".")[0] == "multigraft" and name != "multigraft.backends.cpu._native":
                del sys.modules[name]
        sys.path.insert(0, folder)
        sys.meta_path.insert(0, PathFinder)  # ahead of an editable install's finder
        from tests.simulation.simulator import simulate

        for seed in range(NUM_SEEDS):
            try:
                simulate(seed)
            except (NameError, AttributeError, TypeError):
                raise  # The bug no longer fits the code around it.
            except Exception as error:
                return f"seed {seed}: {error!r}"
    return None


def main():
    bugs = [bug for bug in ALL_BUGS if any(part in bug.name for part in sys.argv[1:] or [""])]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        failures = pool.imap(first_failure, [None, *bugs])
        if failure := next(failures):
            sys.exit(f"The source fails with no bug planted, at {failure}")
        num_caught = 0
        for bug, failure in zip(bugs, failures, strict=True):
            print(f"caught    {bug.name}\n{'':10}{failure}" if failure else f"SURVIVED  {bug.name}")
            num_caught += bool(failure)
    print(f"{num_caught} of {len(bugs)} bugs caught")
    sys.exit(num_caught < len(bugs))


if __name__ == "__main__":
    main()
