"""The `multigraft` command."""

import logging
import sys
from io import TextIOWrapper
from typing import cast

import typer
from typer.core import TyperGroup, TyperOption

from multigraft.cli import run
from multigraft.cli.batch import batch
from multigraft.cli.check import check
from multigraft.cli.generate import chat, generate
from multigraft.cli.rollouts import push, rollback, versions
from multigraft.cli.serve import serve
from multigraft.cli.terminal import error_line
from multigraft.cli.vllm_flags import normalize
from multigraft.errors import MultigraftError
from multigraft.utils.escaping import LogFormatter

_WITHOUT_VLLM_FLAGS = {"run", "push", "versions", "rollback"}


def main() -> None:
    app = typer.Typer(
        help="One language model with any number of LoRA adapters, all in one batch.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (generate, chat, serve, batch, check, push, versions, rollback):
        app.command()(command)
    app.command(context_settings=run.SETTINGS)(run.run)
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler])
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # as standard input is read
    try:
        app(_normalized(app, sys.argv[1:]), prog_name="multigraft")
    except MultigraftError as error:
        sys.exit(error_line(error))


def _normalized(app: typer.Typer, arguments: list[str]) -> list[str]:
    commands = cast(TyperGroup, typer.main.get_command(app)).commands
    if not arguments or arguments[0] not in commands.keys() - _WITHOUT_VLLM_FLAGS:
        return arguments
    name, *rest = arguments
    options = (each for each in commands[name].params if isinstance(each, TyperOption))
    value_flags = {flag for option in options if not option.is_flag for flag in option.opts}
    return [name, *normalize(rest, value_flags)]
