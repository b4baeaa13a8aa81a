"""The flags that say how a model writes tool calls and reasoning."""

from typing import Annotated

import typer

from multigraft import checks
from multigraft.errors import InvalidRequestError
from multigraft.text.formats import CALL_FORMATS, REASONING_FORMATS, Formats

EnableAutoToolChoice = Annotated[
    bool,
    typer.Option("--enable-auto-tool-choice", help="Let the model choose whether to call a tool."),
]
ToolCallParser = Annotated[
    str | None, typer.Option(help=f"How the model writes calls: {', '.join(CALL_FORMATS)}.")
]
ReasoningParser = Annotated[
    str | None, typer.Option(help=f"How the model marks reasoning: {', '.join(REASONING_FORMATS)}.")
]


def read_formats(is_auto: bool, call_parser: str | None, reasoning_parser: str | None) -> Formats:
    calls = reasoning = None
    if call_parser:
        calls = CALL_FORMATS[checks.choice("--tool-call-parser", call_parser, CALL_FORMATS)]
    elif is_auto:
        raise InvalidRequestError(
            f"--enable-auto-tool-choice needs --tool-call-parser, one of {', '.join(CALL_FORMATS)}"
        )
    if reasoning_parser:
        name = checks.choice("--reasoning-parser", reasoning_parser, REASONING_FORMATS)
        reasoning = REASONING_FORMATS[name]
    return Formats(calls if is_auto else None, reasoning)
