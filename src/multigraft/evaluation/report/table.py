"""A ranking as text for a terminal."""

import unicodedata

from multigraft.evaluation.ranking import Ranking
from multigraft.evaluation.report import words
from multigraft.evaluation.results import Evaluation
from multigraft.utils.escaping import escape


def table(evaluation: Evaluation, ranking: Ranking) -> str:
    rows = ranking.rows
    # Each column has a heading, cells, and whether they are numbers.
    columns = [
        ("#", [str(row.rank or "") for row in rows], True),
        ("adapter", [words.name(row.result) for row in rows], False),
        ("step", ["" if row.result.step is None else str(row.result.step) for row in rows], True),
        *(
            (escape(name), [words.figure(row.figures.get(name)) for row in rows], True)
            for name in ranking.metrics
        ),
        ("vs best", [words.figure(row.difference, "+") for row in rows], True),
        ("95% interval", [*map(words.interval, rows)], True),
        ("verdict", [*map(words.verdict, rows)], False),
    ]
    padded = [_padded([head, *cells], right) for head, cells, right in columns if any(cells)]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    lines += ["", words.conclusion(evaluation, ranking), *words.notes(evaluation, ranking)]
    return "\n".join(lines)


def _padded(cells: list[str], is_right: bool) -> list[str]:
    width = max(map(_width, cells))
    gaps = (" " * (width - _width(cell)) for cell in cells)
    return [gap + cell if is_right else cell + gap for gap, cell in zip(gaps, cells, strict=True)]


def _width(text: str) -> int:
    spacing = (each for each in text if not unicodedata.combining(each))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in spacing)
