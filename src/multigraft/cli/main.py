"""The `multigraft` command."""

import logging
import sys

import typer

from multigraft.cli.generate import chat, generate
from multigraft.cli.terminal import printable
from multigraft.errors import MultigraftError


def main() -> None:
    app = typer.Typer(
        help="One language model with any number of LoRA adapters, all in one batch.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (generate, chat):
        app.command()(command)
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="multigraft")
    except MultigraftError as error:
        sys.exit(f"error: {printable(' '.join(str(error).split()))}")
