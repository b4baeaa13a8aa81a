"""Install multigraft as a user would, and run it outside the checkout, without PyTorch.

    python -m tests.install [wheel] [git]

`wheel` is built from the source package, which is made from the working tree. `git` installs the
last commit. Each compiles the native code.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.server.running import serving

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 500_000_000
ALONE = {"PYTHONPATH": ""}
QUESTION = "What is the capital of France?"
ANSWER = "SELECT capital FROM countries WHERE name = 'France';"


def run(*command):
    done = subprocess.run(command, env=os.environ | ALONE, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode()


def tracked(folder="."):
    """Git's files under `folder`, by their paths from there."""
    return {*run("git", "-C", ROOT / folder, "ls-files").splitlines()}


def build_wheel(work):
    run(sys.executable, "-m", "build", "--outdir", work / "dist", ROOT)
    [source], [wheel] = work.glob("dist/*.tar.gz"), work.glob("dist/*.whl")
    with tarfile.open(source) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert not (odd := names ^ {*tracked(), "PKG-INFO"}), f"git or the sdist lacks {odd}"
    with zipfile.ZipFile(wheel) as archive:
        names = {each.filename for each in archive.infolist() if not each.is_dir()}
    [native] = [name for name in names if name.endswith(".so")]
    metadata = {name for name in names if ".dist-info/" in name}
    assert any(name.endswith("/LICENSE") for name in metadata)
    assert not (odd := names ^ {*tracked("src"), native, *metadata}), (
        f"src or the wheel lacks {odd}"
    )
    return wheel


def install(source, work):
    run(sys.executable, "-m", "venv", environment := work / "environment")
    run(environment / "bin/pip", "install", "--quiet", source)
    assert not [*environment.glob("lib/*/site-packages/torch")]
    [script] = environment.glob("lib/*/site-packages/multigraft/cli/bin/vllm")
    assert os.access(script, os.X_OK)
    size = int(run("du", "-sk", environment).split()[0]) * 1024
    assert size < MAX_BYTES, f"the environment takes {size:,} bytes"
    return environment / "bin/multigraft", size


def check_generate(program):
    flags = "--adapter", "adapters/sql", "--temperature", "0"
    assert "SELECT" in run(program, "generate", QUESTION, *flags)


def check_serve(program):
    with serving("--adapter-dir", "adapters", command=(program, "serve"), env=ALONE) as server:
        messages = [{"role": "user", "content": QUESTION}]
        chat = server.client().chat.completions.create(
            model="sql", messages=messages, temperature=0, max_tokens=32
        )
        assert "SELECT" in chat.choices[0].message.content
        page = ROOT / "src/multigraft/server/page"
        assert server.http.get("/").content == (page / "index.html").read_bytes()
        for name in tracked(page):
            assert server.http.get(f"/page/{name}").content == (page / name).read_bytes(), name


def check_eval(program):
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    Path("data.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    flags = "--adapter-dir", "adapters", "--json", "--report", "report.html"
    ranking = [row["adapter"] for row in json.loads(run(program, "eval", "data.jsonl", *flags))]
    assert ranking[0] == "sql" and {*ranking} == {None, "json", "pirate", "sql"}, ranking
    assert "pirate" in Path("report.html").read_text()


SOURCES = {"wheel": build_wheel, "git": lambda work: f"git+{ROOT.as_uri()}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help="wheel or git (default: both)")
    kinds = parser.parse_args().kinds or [*SOURCES]
    if unknown := {*kinds} - {*SOURCES}:
        parser.error(f"unknown kind: {', '.join(unknown)}")
    for kind in kinds:
        with TemporaryDirectory() as folder, chdir(work := Path(folder)):
            program, size = install(SOURCES[kind](work), work)
            shutil.copytree(ROOT / "examples/adapters", "adapters")
            for check in check_generate, check_serve, check_eval:
                check(program)
        print(f"{kind}: generate, serve and eval ran without PyTorch, in {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
