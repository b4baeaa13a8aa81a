"""What the terminal's table and the page both say about a ranking."""

from multigraft.evaluation.bootstrap import fewest_differing
from multigraft.evaluation.ranking import Ranking, Row
from multigraft.evaluation.results import Evaluation, Result
from multigraft.utils.escaping import escape, one_line

_VERDICTS = {
    "best": "best",
    "same": "same on every example",
    "indistinguishable": "cannot be told apart",
    "worse": "worse",
    "other_tokens": "scored on other tokens",
    "unranked": "not ranked",
    "failed": "failed",
}
_UNDECIDED = ("same", "indistinguishable", "too_few")


def name(result: Result) -> str:
    return "(base)" if result.adapter is None else escape(result.adapter)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    is_plain = value == 0 or 1e-4 <= abs(value) < 1e6
    return format(value, sign + (".4f" if is_plain else ".1e"))


def interval(row: Row) -> str:
    return " to ".join(figure(end, "+") for end in row.interval or ())


def verdict(row: Row) -> str:
    if row.verdict == "too_few":
        return f"cannot be told apart: differs on {count(row.num_differing or 0, 'example')}"
    return _VERDICTS[row.verdict]


def is_undecided(row: Row) -> bool:
    return row.verdict in _UNDECIDED


def conclusion(evaluation: Evaluation, ranking: Ranking) -> str:
    if not ranking.ranked:
        return "Nothing could be scored."
    num_missing = len(ranking.rows) - len(ranking.ranked)
    missing = f" {num_missing:,} could not be ranked." if num_missing else ""
    return _of_the_best(evaluation, ranking) + missing


def _of_the_best(evaluation: Evaluation, ranking: Ranking) -> str:
    best, *others = ranking.ranked
    who = "The base model" if best.result.adapter is None else name(best.result)
    by, examples = escape(ranking.by), count(len(evaluation.examples), "example")
    if not others:
        return f"{who} is the only one with a figure for {by}, on {examples}."
    end = "lowest" if best.result.metrics[ranking.by].lower_is_better else "highest"
    has = "shares" if others[0].rank == 1 else "has"
    start = f"{who} {has} the {end} {by} on {examples}"
    if close := [*filter(is_undecided, others)]:
        which = name(close[0].result) if len(close) == 1 else f"{len(close):,} others"
        return f"{start}, but cannot be told apart from {which}."
    if any(row.verdict == "other_tokens" for row in others):
        return f"{start}, but not all were scored on the same tokens."
    return f"{start}, and {'the other' if len(others) == 1 else 'every other'} is worse."


def notes(evaluation: Evaluation, ranking: Ranking) -> list[str]:
    found = [*map(one_line, evaluation.notes)]
    if any(row.verdict == "too_few" for row in ranking.rows):
        needed = fewest_differing(len(ranking.ranked) - 1)
        found.append(
            f"An interval needs {needed} examples on which the two differ. With fewer, one could "
            "win them all by chance."
        )
    if num_cut_off := sum(result.num_cut_off or 0 for result in evaluation.results):
        found.append(f"The token limit (--max-tokens) cut {count(num_cut_off, 'answer')} short.")
    return found


def errors(result: Result) -> list[str]:
    own = [f"the metric {metric} failed: {why}" for metric, why in result.metric_errors.items()]
    return [*map(one_line, [result.error] if result.error else own)]
