"""The order, the intervals and the verdicts."""

import json
import tracemalloc

import numpy as np
import pytest

from multigraft.errors import InvalidRequestError
from multigraft.evaluation import bootstrap
from multigraft.evaluation.ranking import rank
from multigraft.evaluation.results import MacroF1, Metric, Result
from tests.evaluation.made_up import evaluation_of, scored


def column(results, key, by=None):
    return [row[key] for row in rank(results, by).as_dicts()]


def f1(expected, predicted):
    labels = np.eye(3, dtype=bool)
    values = np.equal(expected, predicted).astype(float)
    return MacroF1(values, expected=labels[expected], predicted=labels[predicted])


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(bootstrap, "_NUM_RESAMPLES", 200)


@pytest.mark.parametrize(
    ("alpha", "degrees", "t"),
    [(0.05, 5, 2.5706), (0.05, 30, 2.0423), (0.001, 10, 4.5869), (0.05, 10**7, 1.96)],
)
def test_students_t(alpha, degrees, t):
    assert bootstrap.t_quantile(alpha, degrees) == pytest.approx(t, abs=2e-4)


def weighted_losses(random):
    """Long answers lose 0.5 and short ones gain it, so an unweighted mean would give 0."""
    tokens = random.choice([1.0, 9.0], 60)
    shared = random.exponential(3, 60)
    change = np.where(tokens > 1, 0.5, -0.5) + random.normal(0, 0.5, 60)
    return Metric(shared, tokens), Metric(shared + change, tokens), 0.4


def few_losses(random):
    return Metric(np.zeros(6)), Metric(random.normal(1, 1, 6)), 1


def accuracies(random):
    return *(Metric((random.random(80) < share) * 1.0) for share in (0.8, 0.6)), -0.2


def f1_scores(random):
    """Half of the rarest label goes to the commonest, for F1s of 10/11, 1 and 2/3."""
    expected = random.choice(3, 100, p=[0.5, 0.3, 0.2])
    predicted = np.where((expected == 2) & (random.random(100) < 0.5), 0, expected)
    return f1(expected, expected), f1(expected, predicted), (10 / 11 + 1 + 2 / 3) / 3 - 1


@pytest.mark.parametrize("draw", [weighted_losses, few_losses, accuracies, f1_scores])
def test_the_interval_covers_the_true_difference(quick, draw):
    random, num_covered = np.random.default_rng(1), 0
    for _ in range(400):
        one, other, truth = draw(random)
        [margin] = bootstrap.margins(one, [other], 1)
        num_covered += abs(other.value - one.value - truth) <= margin
    assert 0.92 <= num_covered / 400 <= 0.98


def test_equal_checkpoints_are_seldom_called_worse_than_the_luckiest(quick):
    random, verdicts = np.random.default_rng(2), []
    for _ in range(30):
        results = [scored(str(n), random.normal(5, 1, 40)) for n in range(20)]
        verdicts += column(results, "verdict")
    assert verdicts.count("worse") / len(verdicts) < 0.05


def test_pairing_finds_a_small_steady_gap_and_the_seed_is_fixed():
    random = np.random.default_rng(3)
    losses, noise = random.exponential(2, 50), random.normal(0, 0.01, 50)
    results = [
        Result("broken", error="no weights"),
        scored(None, losses + 0.02 + noise),
        scored("close", losses + 0.001 + noise - noise.mean()),
        scored("top", losses),
    ]
    rows = rank(results).as_dicts()
    assert [(row["adapter"], row["rank"], row["verdict"]) for row in rows] == [
        ("top", 1, "best"),
        ("close", 2, "indistinguishable"),
        (None, 3, "worse"),
        ("broken", None, "failed"),
    ]
    margin = 2.312 * noise.std(ddof=1) / 50**0.5  # the paired t interval, at 2.5%
    assert np.subtract(rows[1]["interval"], 0.001) == pytest.approx([-margin, margin], rel=0.05)
    assert (rows[3]["loss"], rows[3]["error"]) == (None, "no weights")
    assert rank(results[::-1]).as_dicts() == rows
    assert "on 50 examples, but cannot be told apart from close." in evaluation_of(results).table()


@pytest.mark.parametrize(
    ("size", "num_differing", "verdict"),
    [(1, 1, "too_few"), (2, 2, "too_few"), (500, 5, "too_few"), (6, 6, "worse"), (9, 0, "same")],
)
def test_few_examples_prove_nothing(size, num_differing, verdict):
    results = [scored("a", np.ones(size)), scored("b", 1 + (np.arange(size) < num_differing))]
    _, row = rank(results).as_dicts()
    assert (row["verdict"], row["rank"]) == (verdict, 2 if num_differing else 1)
    assert (row["interval"] is not None) == (verdict == "worse")
    assert ("cannot be told apart" in evaluation_of(results).table()) == (verdict != "worse")


def test_equal_figures_share_a_rank_and_the_loss_orders_them():
    results = [scored(name, [loss] * 8) for name, loss in zip("abc", [2, 1, 0], strict=True)]
    for result, matches in zip(results, [[0, 1] * 4, [1, 0] * 4, [0] * 8], strict=True):
        result.metrics["exact_match"] = Metric(np.array(matches, float))
    assert column(results, "adapter", "exact_match") == ["b", "a", "c"]
    assert column(results, "rank", "exact_match") == [1, 1, 3]
    assert "b shares the highest exact_match" in evaluation_of(results).table("exact_match")
    with pytest.raises(InvalidRequestError, match="they have loss, exact_match"):
        rank(results, "f1")


def test_classifiers_are_ranked_by_accuracy_and_wrong_labels_differ_in_f1():
    def classifier(name, predicted):
        scores = f1([0, 0, 1, 2], predicted)
        return Result(name, metrics={"accuracy": Metric(scores.values), "f1": scores})

    results = [classifier("a", [0, 1, 1, 0]), classifier("b", [0, 1, 1, 1])]
    assert column(results, "ranked_by") == ["accuracy"] * 2
    assert column(results, "verdict") == ["best", "same"]
    assert column(results, "verdict", "f1") == ["best", "too_few"]


def test_an_interval_between_shares_ends_at_one():
    hits = {"a": np.ones(10), "b": np.eye(10)[0]}
    results = [Result(name, metrics={"accuracy": Metric(each)}) for name, each in hits.items()]
    assert column(results, "interval")[1] == [-1, pytest.approx(-0.9 + 2.262 / 10, abs=0.01)]


def test_losses_on_other_tokens_get_no_verdict():
    results = [scored("a", [1] * 9, tokenization=0), scored("b", [2] * 9, tokenization=1)]
    assert column(results, "verdict") == ["best", "other_tokens"]
    assert column(results, "interval") == [None, None]


def test_json_is_strict_and_a_metric_replaces_no_key():
    results = [scored("nan", [np.nan]), scored("inf", [np.inf]), scored("fine", [1])]
    results[2].metrics["error"] = Metric(np.array([0.5]))
    first, *rest = json.loads(json.dumps(rank(results).as_dicts(), allow_nan=False))
    assert (first["adapter"], first["error"], first["error_metric"]) == ("fine", None, 0.5)
    assert [(row["loss"], row["verdict"]) for row in rest] == [(None, "unranked")] * 2


def test_memory_does_not_grow_with_the_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "_NUM_RESAMPLES", 100)  # All at once would take 240 MB.
    one, other = map(Metric, np.random.default_rng(4).random((2, 100_000)))
    tracemalloc.start()
    bootstrap.margins(one, [other], 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 60e6
