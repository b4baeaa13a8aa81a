"""The flags that say how a model writes tool calls and reasoning."""

from typing import Annotated

import typer

from multigraft.text.formats import CALL_FORMATS, REASONING_FORMATS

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
