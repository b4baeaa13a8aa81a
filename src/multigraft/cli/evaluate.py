"""`multigraft eval`"""

import json
import re
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from multigraft.api.options.flag_values import json_object
from multigraft.cli.generate import MaxTokens
from multigraft.cli.options import Options, with_engine_flags
from multigraft.cli.terminal import error_line
from multigraft.entrypoints.progress import Bar
from multigraft.errors import InvalidRequestError

_LOG_SECONDS = 30  # between reports of progress, where there is no terminal
_OF_ANSWERS = ("exact_match", "valid_json")


def _column(holding: str) -> object:
    return typer.Option(metavar="NAME", help=f"The column with {holding}.")


@with_engine_flags
def evaluate(
    *,
    data: Annotated[Path, typer.Argument(help="JSON Lines or CSV, with reference answers.")],
    adapter: Annotated[
        list[str] | None, typer.Option(help="A folder, a hub id or a URL. Repeat it for more.")
    ] = None,
    adapter_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder or URL with checkpoints.")
    ] = None,
    generate: Annotated[
        bool, typer.Option("--generate", help="Also answer, for exact_match and valid_json.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Scores (answer, reference); higher is better. Repeat it for more.",
        ),
    ] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(metavar="FIGURE", help="By default loss, or accuracy for classifiers."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page.")
    ] = None,
    messages_column: Annotated[str | None, _column("the chats")] = None,
    prompt_column: Annotated[str | None, _column("the prompts")] = None,
    completion_column: Annotated[str | None, _column("the reference answers")] = None,
    label_column: Annotated[str | None, _column("a classifier's labels")] = None,
    system: Annotated[
        str | None, typer.Option(help="A system message, for examples that have none.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="Variables for the chat template.")
    ] = None,
    max_tokens: MaxTokens = None,
    options: Options,
) -> None:
    """Rank the base and each adapter on the same examples, and exit with 1 if one fails."""
    # These imports are here, so that the other commands do not wait for them.
    from multigraft.evaluation.evaluate import evaluate
    from multigraft.evaluation.ranking import rank
    from multigraft.evaluation.report import page, words
    from multigraft.evaluation.report.table import table

    _check_rank_by(rank_by, metric or [])
    if report:
        page.check_path(report := report.expanduser(), data.expanduser())
    variables = chat_template_kwargs and json_object("--chat-template-kwargs", chat_template_kwargs)
    seconds = 0.2 if sys.stderr.isatty() else _LOG_SECONDS
    with redirect_stdout(sys.stderr):  # A user's metric may print.
        evaluation = evaluate(
            data,
            adapter or [],
            adapter_dir=adapter_dir,
            messages_column=messages_column,
            prompt_column=prompt_column,
            completion_column=completion_column,
            label_column=label_column,
            system=system,
            raw=raw,
            chat_template_kwargs=variables or None,
            generate=generate or rank_by in _OF_ANSWERS,
            max_tokens=max_tokens,
            metrics=metric or [],
            use_tqdm=partial(Bar, smoothing=0, mininterval=seconds, miniters=1),
            **options,
        )
    results = evaluation.results
    errors = [f"error: {words.name(each)}: {why}" for each in results for why in words.errors(each)]
    try:
        ranking = rank(results, rank_by)
    except InvalidRequestError as error:  # The other figures took long, and are still of use.
        ranking = rank(results)
        errors.append(error_line(error))
    if as_json:
        print(json.dumps(ranking.as_dicts(), indent=2, allow_nan=False), flush=True)
    else:
        print(table(evaluation, ranking), flush=True)
    for line in [*(words.notes(evaluation, ranking) if as_json else []), *errors]:
        print(line, file=sys.stderr)
    if report:
        page.write(evaluation, ranking, report)
    raise typer.Exit(1 if errors else 0)


def _check_rank_by(name: str | None, metrics: list[str]) -> None:
    known = ["loss", *_OF_ANSWERS, "accuracy", "f1", *(each.rpartition(":")[2] for each in metrics)]
    # The second function of a name is called name_2.
    if name is not None and name not in known and re.sub(r"_\d+$", "", name) not in known:
        raise InvalidRequestError(
            f"--rank-by is {name!r}; expected {', '.join(known)}, or the function of a --metric"
        )
