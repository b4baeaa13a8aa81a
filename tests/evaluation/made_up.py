"""Evaluations with chosen figures, which need no model."""

from dataclasses import replace

import numpy as np

from multigraft.evaluation.examples import read_examples
from multigraft.evaluation.results import Evaluation, Metric, Result

HOSTILE = '</title></svg></p><img src=x onerror=alert(1)>"><script>alert(1)</script>&amp;{{ 7 }}'


def scored(adapter, losses, tokens=None, **fields):
    weights = None if tokens is None else np.asarray(tokens, float)
    return Result(
        adapter, metrics={"loss": Metric(np.asarray(losses, float), weights, True)}, **fields
    )


def evaluation_of(results, text="Question"):
    size = max((len(m.values) for each in results for m in each.metrics.values()), default=1)
    rows = [{"prompt": f"{text} {n}?", "completion": f"{text} {n}!"} for n in range(size)]
    return Evaluation("model", read_examples(rows), results)


def training(num_runs, num_steps, size=20, text="run"):
    """The base, and runs whose loss falls to its lowest at step 300."""
    random = np.random.default_rng(0)
    results = [scored(None, 3 + random.random(size), answers=[text] * size)]
    for run, step in np.ndindex(num_runs, num_steps):
        losses = 0.3 + 0.1 * run + 0.1 * abs(step - 2) + 0.1 * random.random(size)
        fields = {"step": 100 * (step + 1), "run": f"/runs/{text}-{run}", "answers": [text] * size}
        results.append(scored(f"{text}-{run}/checkpoint-{fields['step']}", losses, **fields))
    return evaluation_of(results)


def hostile(text):
    """An evaluation with `text` in every place that a user can fill."""
    evaluation = training(1, 3, text=text)
    chat = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
    fields = {"place": text, "prompt": chat[:2], "answer": chat[2]}
    evaluation.examples = [replace(example, **fields) for example in evaluation.examples]
    evaluation.model, evaluation.notes = text, [text]
    for result in evaluation.results:
        result.metrics[text], result.metric_errors = result.metrics["loss"], {text: text}
    evaluation.results.append(Result(text, error=text))
    return evaluation
