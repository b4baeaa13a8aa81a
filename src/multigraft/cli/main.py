"""The `multigraft` command, which also stands in for the `vllm` command."""

import logging
import sys
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated, cast

import typer
from typer.core import TyperGroup, TyperOption

from multigraft.api.options.vllm_options import Arity
from multigraft.cli.batch import batch
from multigraft.cli.check import check
from multigraft.cli.evaluate import evaluate
from multigraft.cli.generate import chat, generate
from multigraft.cli.rollouts import push, rollback, versions
from multigraft.cli.run import run
from multigraft.cli.serve import serve
from multigraft.cli.terminal import error_line
from multigraft.cli.vllm_flags import CommandLine, normalize, refuse_variables
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.utils.escaping import LogFormatter

logger = logging.getLogger("multigraft")

_WITH_VLLM_FLAGS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "batch": batch,
    "check": check,
    "eval": evaluate,
}
_VLLM_COMMANDS = {"serve": "serve", "run-batch": "batch"}
_EPILOG = "--config FILE reads flags from YAML. docs/flags.md lists all of vLLM's flags."


def main() -> None:
    app = build_app()
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler])
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # as standard input is read
    try:
        words, warnings = _normalized(app, sys.argv[1:])
        if words[:1] != ["serve"]:  # A server logs them once it knows its log's format.
            for warning in warnings:
                logger.warning("%s", warning)
        app(words, prog_name="multigraft", obj=warnings)
    except MultigraftError as error:
        sys.exit(error_line(error))


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="One language model with any number of LoRA adapters, all in one batch.",
        callback=_common_flags,
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut long names short.
    )
    for name, command in _WITH_VLLM_FLAGS.items():
        app.command(name, epilog=_EPILOG)(command)
    for other in (push, versions, rollback, run):
        app.command()(other)
    return app


def own_flags(app: typer.Typer, name: str) -> dict[str, Arity]:
    flags = {"--help": Arity.SWITCH}
    for option in cast(TyperGroup, typer.main.get_command(app)).commands[name].params:
        if isinstance(option, TyperOption):
            arity = Arity.SWITCH if option.is_flag else Arity.VALUE
            flags |= dict.fromkeys([*option.opts, *option.secondary_opts], arity)
    return flags | {flag: Arity.LIST for flag in ["--allowed-hosts"] if flag in flags}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("multigraft"))
        raise typer.Exit


def _common_flags(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _normalized(app: typer.Typer, arguments: list[str]) -> CommandLine:
    if arguments[:1] == ["vllm"]:
        arguments = _from_vllm(*arguments[1:])
    if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"], ["--"]):
        return CommandLine(["run", "--", *arguments[1:]], [])  # Every word is the program's own.
    if not arguments or arguments[0] not in _WITH_VLLM_FLAGS:
        return CommandLine(arguments, [])
    name, *rest = arguments
    if name in _VLLM_COMMANDS.values():
        refuse_variables()
    words, warnings = normalize(rest, own_flags(app, name))
    return CommandLine([name, *words], warnings)


def _from_vllm(command: str = "--help", *rest: str) -> list[str]:
    if command in ("-v", "--version"):
        from multigraft.compat.paths import PATHS  # Scripts choose their flags by this version.

        print(PATHS["vllm"]["__version__"])
        sys.exit()
    if command in ("-h", "--help"):
        print("Usage: vllm serve | run-batch [OPTIONS]\n\nmultigraft stands in for vLLM here.")
        sys.exit()
    if command not in _VLLM_COMMANDS:
        raise InvalidRequestError(
            f"`vllm {command}` is not supported by multigraft, which stands in for vLLM here; "
            "serve and run-batch are, and `multigraft chat` and `generate` need no server"
        )
    return [_VLLM_COMMANDS[command], *rest]
