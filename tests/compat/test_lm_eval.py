"""lm-evaluation-harness scores an adapter alike with `--model vllm` and with `--model hf`."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.compat.programs import OFFLINE, RUN, run

PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
DOCUMENTS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "a small town", "Rome"]},
    {"question": "Who keeps the ship's gold?", "choices": ["the captain", "nobody", "a parrot"]},
    {"question": "Zwölf plus eins, ¿cuánto es?", "choices": ["13", "dreizehn 🙂", "I do not know"]},
]
ASKED = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "{{choices[0]}}"}
TASKS = {
    "loglikelihood": ASKED,
    "multiple_choice": ASKED | {"doc_to_choice": "choices", "doc_to_target": 0, "num_fewshot": 1},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}} {{choices[0]}}"},
    "generate_until": ASKED
    | {"generation_kwargs": {"until": ["\n\n", "."], "max_gen_toks": 12, "do_sample": False}},
}


def write_tasks(folder):
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for kind, task in TASKS.items():
        task = {"task": f"own_{kind}", "output_type": kind, "test_split": "test"} | source | task
        (folder / f"{kind}.yaml").write_text(json.dumps(task))


def evaluate(folder, command, backend, model_args, flags):
    """Each task's scores, and its samples' prompts and answers, as flat lists."""
    output = folder / backend
    done = run(
        *("--model", backend, "--model_args", f"dtype=float32,{model_args}", *flags),
        *("--include_path", folder, "--tasks", ",".join(f"own_{kind}" for kind in TASKS)),
        *("--device", "cpu", "--log_samples", "--output_path", output),
        command=command,
        env=OFFLINE | {"PATH": PATH, "HF_DATASETS_CACHE": str(folder / "cache")},
    )
    assert done.returncode == 0, done.stderr
    [results] = output.rglob("results_*.json")
    found = {}
    for task, scores in json.loads(results.read_text())["results"].items():
        [log] = output.rglob(f"samples_{task}_2*.jsonl")
        samples = [json.loads(line) for line in log.read_text().splitlines()]
        assert len(samples) == len(DOCUMENTS)
        found[task] = [*flat([scores, [[each["arguments"], each["resps"]] for each in samples]])]
    assert len(found) == len(TASKS)
    return found


def flat(value):
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from flat(each)
    else:
        try:
            yield float(value)  # The log has its numbers as text.
        except (TypeError, ValueError):
            yield value


def compare(folder, model, adapter, options="", flags=()):
    write_tasks(folder)
    base = f"pretrained={model}{options}"
    ours = evaluate(folder, (*RUN, "lm_eval"), "vllm", f"{base},lora_local_path={adapter}", flags)
    theirs = evaluate(
        folder, (sys.executable, "-m", "lm_eval"), "hf", f"{base},peft={adapter}", flags
    )
    for task in theirs:
        wanted = [pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for x in theirs[task]]
        assert ours[task] == wanted, task
    return ours, theirs


@pytest.mark.parametrize(
    ("options", "flags"),
    [(",add_bos_token=True", []), ("", ["--apply_chat_template"])],
    ids=["plain", "chat"],
)
def test_scores_and_samples_equal_those_of_transformers(
    mistral, adapters, tmp_path, options, flags
):
    compare(tmp_path, mistral, adapters / "usual", options, flags)
