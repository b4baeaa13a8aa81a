"""`multigraft eval`."""

import json
import sys

import pytest

import multigraft
from multigraft.cli.main import main

METRICS = """
def length(answer, reference):
    print("noise")
    return len(answer)

def broken(answer, reference):
    raise ValueError("\\x1b[2J")
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    rows = [f"What is {n} and {n}?,It is {2 * n}." for n in range(8)]
    (tmp_path / "data.csv").write_text("\n".join(["q,a", *rows]))
    (tmp_path / "own.py").write_text(METRICS)

    def run(*arguments):
        columns = ["--prompt-column", "q", "--completion-column", "a", "--num-threads", "1"]
        monkeypatch.setattr(sys, "argv", ["multigraft", "eval", "data.csv", *columns, *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


def test_json_and_the_report_are_those_of_python(run, tiny_model, make_adapter, tmp_path):
    for step in 5, 10:
        make_adapter(tiny_model, seed=step, path=f"run/checkpoint-{step}")
    code, out, _ = run("--adapter-dir", "run", "--json", "--report", "command.html")
    columns = {"prompt_column": "q", "completion_column": "a"}
    evaluation = multigraft.evaluate("data.csv", adapter_dir="run", **columns, num_threads=1)
    evaluation.write_report("python.html")
    assert (code, json.loads(out)) == (0, evaluation.ranking())
    assert {row["adapter"] for row in json.loads(out)} == {None, "checkpoint-5", "checkpoint-10"}
    page = (tmp_path / "command.html").read_bytes()
    assert page == (tmp_path / "python.html").read_bytes()
    assert b"<polyline" in page and bytes(tmp_path) not in page


def test_failures_lose_no_other_figure(run, tiny_model, make_adapter):
    make_adapter(tiny_model, path="run/fine")
    (make_adapter(tiny_model, path="run/\x1b[2J") / "adapter_model.safetensors").write_text("cut")
    metrics = "--metric", "own.py:length", "--metric", "own.py:broken", "--rank-by", "broken"
    code, out, err = run("--adapter-dir", "run", *metrics, "--max-tokens", "2", "--json")
    *scored, failed = json.loads(out)
    assert (code, failed["adapter"], failed["loss"]) == (1, "\x1b[2J", None)
    assert all(row["length"] > 0 and row["ranked_by"] == "loss" for row in scored)
    assert "\x1b" not in out + err and r"error: \x1b[2J: " in err
    assert "fine: the metric broken failed: line 2" in err and "no result has the figure" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--report", "link.html"], "would replace the data"),
        (["--report", "missing/report.html"], "No such file or directory"),
        (["--report", "."], "is not a file"),
        (["--rank-by", "los"], "expected loss, exact_match"),
        (["--report", "own.py", "--metric", "nothing"], "module:function"),
        (["--report", "new.html", "--metric", "nothing"], "module:function"),
    ],
)
def test_refusals_come_before_the_work_and_change_no_file(run, tmp_path, flags, words):
    (tmp_path / "link.html").symlink_to("data.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message, out, _ = run("--model", "./no-model", *flags)
    assert words in message and not out
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
