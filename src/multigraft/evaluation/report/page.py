"""The report: one page that loads nothing and has no script."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.ranking import Ranking
from multigraft.evaluation.report import chart, words
from multigraft.evaluation.report.contrasts import contrasts
from multigraft.evaluation.results import Evaluation
from multigraft.utils.escaping import escape

_MAX_ROWS = 200  # of those with a rank, and of those without


def check_path(path: Path, data: Path) -> None:
    """Refuse, before the work, a path to which the report could not or must not be written."""
    with _writing(path):
        if not path.exists():
            real = Path(os.path.realpath(path))
            real.touch(exist_ok=False)
            real.unlink()
        elif os.path.exists(data) and path.samefile(data):  # noqa: PTH110
            raise InvalidRequestError(f"the report {path} would replace the data; name another")
        elif not path.is_file():
            raise InvalidRequestError(f"the report {path} is not a file; name one, as report.html")
        else:
            path.open("a").close()


def write(evaluation: Evaluation, ranking: Ranking, path: Path) -> None:
    page = render(evaluation, ranking)
    with _writing(path):
        path.write_text(page, encoding="utf-8")


def render(evaluation: Evaluation, ranking: Ranking) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clip": _clip, "message": _message}
    ranked = ranking.ranked
    rows = [*ranked[:_MAX_ROWS], *ranking.rows[len(ranked) :][:_MAX_ROWS]]
    rows[_MAX_ROWS:_MAX_ROWS] = (row for row in ranked[_MAX_ROWS:] if row.result.adapter is None)
    charts = (chart.by_step(ranking, name) for name in dict.fromkeys([ranking.by, "loss"]))
    return environment.get_template("page.html").render(
        evaluation=evaluation,
        ranking=ranking,
        rows=rows,
        differences=chart.differences(rows),
        charts=[*filter(None, charts)],
        contrasts=contrasts(evaluation, ranking),
        words=words,
    )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequestError(
            f"the report cannot be written to {path}: {error.strerror}; name another file"
        ) from error


def _clip(text: str, limit: int = 200) -> str:
    """Keep both ends of a long text, and spell out what UTF-8 cannot hold or a page would hide."""
    if (extra := len(text) - limit) > 40:
        text = f"{text[: limit // 2]} [… {extra:,} characters …] {text[-limit // 2 :]}"
    return escape(text.replace("\r\n", "\n"), is_prose=True)


def _message(message: Mapping[str, Any]) -> str:
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else [*map(_part, content)]
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return "\n".join([*parts, *(json.dumps(x, ensure_ascii=False, default=str) for x in calls)])


def _part(part: object) -> str:
    return str(part.get("text", f"[{part.get('type')}]") if isinstance(part, Mapping) else part)
