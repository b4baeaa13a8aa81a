"""Run the CUDA back end's tests and a short benchmark, and write a report for a bug.

It installs and downloads nothing. The status is 0 if all passed, 1 if anything failed, and 2 if
the time ran out first.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.check_gpu import pool, report

ROOT = Path(__file__).parents[2]
NEEDED = "torch", "triton", "transformers", "ml_dtypes", "pytest"
TESTS = ["tests/backends", "--ignore=tests/backends/cuda/test_compilation.py"]
TESTS_SHARE = 0.62  # of the time. The benchmark gets all that they leave.
REHEARSAL = (
    "**A rehearsal, with no GPU.** Triton interpreted the kernels of a sample of the tests, and of "
    "a toy benchmark whose figures mean nothing."
)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python3 -m tests.check_gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.75, help="the deadline for everything")
    parser.add_argument("--jobs", type=int, help="test processes; by default as many as fit")
    parser.add_argument("-k", metavar="EXPRESSION", help="only these tests, and no benchmark")
    parser.add_argument("--output", type=Path, default=ROOT / "build/check-gpu.md")
    parser.add_argument("--rehearse", action="store_true", help="under Triton's interpreter")
    return parser.parse_args()


def prepare_environment(rehearse):
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    sys.path.insert(0, paths[0])
    os.chdir(ROOT)
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": str(int(rehearse)),
    }
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def obstacle():
    if missing := [name for name in NEEDED if not find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}"
    from multigraft.backends.cuda import start

    return start.obstacle(1)


def run_benchmark(folder, rehearse, deadline):
    """Its text holds each figure that was measured, even if it did not end."""
    command = [sys.executable, "-u", "benchmarks/gpu.py", "--repeat=1", *["--toy"] * rehearse]
    with (folder / "errors").open("w") as errors:
        process = pool.start(command, folder / "figures", errors)
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        status = None
    finally:
        pool.stop(process)
    figures = (folder / "figures").read_text(errors="replace").strip()
    if status is None:
        return pool.Result("not run", f"{figures}\n\nThe deadline stopped it.")
    if status:
        errors = (folder / "errors").read_text(errors="replace")
        text = report.quoted(f"{errors}\nThe process ended with status {status}.")
        return pool.Result("failed", f"{figures}\n\n{text}")
    return pool.Result("passed", figures)


def verdict(outcomes):
    if "failed" in outcomes:
        return 1, "**Failed.**"
    if "not run" in outcomes or "passed" not in outcomes:
        return 2, "**Incomplete:** nothing failed, but not all ran. `--minutes` allows more time."
    return 0, "**Passed.**"


def main():
    began, args = time.monotonic(), parse_arguments()
    output, seconds = args.output.resolve(), 60 * args.minutes
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    prepare_environment(args.rehearse)
    if reason := obstacle():
        sys.exit(f"No GPU can be checked: {reason}.")
    from tests.check_gpu import machine

    # As an exception, the signal ends the children too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    facts, jobs = machine.describe(), args.jobs or machine.num_jobs()
    arguments = [*TESTS, "-k", f"cuda and ({args.k})" if args.k else "cuda"]
    arguments += ["--first-of-each-file"] * (args.rehearse and not args.k)
    with TemporaryDirectory(prefix="check-gpu-", ignore_cleanup_errors=True) as name:
        share = 1 if args.k else TESTS_SHARE
        print(f"Testing in {jobs} processes, for up to {share * seconds:.0f} s.", file=sys.stderr)
        results = pool.run_tests(arguments, Path(name), jobs, began + share * seconds)
        facts["tests"] = f"{time.monotonic() - began:.0f} s in {jobs} processes"
        outcomes = {result.outcome for result in results.values()} or {"not run"}
        sections = [report.tests_section(results)]
        if not args.k:
            print("Measuring.", file=sys.stderr)
            benchmark = run_benchmark(Path(name), args.rehearse, began + seconds)
            outcomes.add(benchmark.outcome)
            sections[:0] = "## Benchmark", benchmark.text.strip()
    facts["in all"] = f"{time.monotonic() - began:.0f} s"
    status, summary = verdict(outcomes)
    parts = ["# multigraft's GPU check", *[REHEARSAL] * args.rehearse, summary]
    text = "\n\n".join([*parts, report.table(("", ""), facts.items()), *sections]) + "\n"
    output.write_text(text, errors="replace")
    print(text)
    print(f"{summary} The report is in {output}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
