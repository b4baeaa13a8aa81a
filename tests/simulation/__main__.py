"""python -m tests.simulation [--first SEED] [--count N]: run seeds on every core."""

import argparse
import multiprocessing
import signal
import sys
import time
import traceback
from collections import Counter

from tests.simulation.simulator import simulate

_CHUNK = 100
_SPIN_SECONDS = 20  # of processor time for one seed


def _spins(*_):
    raise TimeoutError("it spins inside one step")


def run_seeds(seeds):
    """Returns what happened, and the report of the first failure if there is one."""
    seen = Counter()
    signal.signal(signal.SIGVTALRM, _spins)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_VIRTUAL, _SPIN_SECONDS)
        try:
            seen.update(simulate(seed))
        except Exception as error:
            return seen, "".join(traceback.format_exception(error))
    return seen, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    chunks = [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]
    total, began = Counter(), time.monotonic()
    with multiprocessing.get_context("fork").Pool() as pool:
        for seen, failure in pool.imap(run_seeds, chunks):
            if failure:
                sys.exit(failure)
            total.update(seen)
    for event, count in sorted(total.items()):
        print(f"{count:>12,}  {event}")
    print(f"{len(seeds):,} seeds passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
