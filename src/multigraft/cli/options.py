"""The flags that several commands share."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

import typer

from multigraft.api.engine_config import EngineConfig
from multigraft.entrypoints.base_model import chosen_model
from multigraft.entrypoints.llm import LLM

_DEFAULT_FOR_IMAGES = "HuggingFaceTB/SmolVLM-256M-Instruct"

Options = dict[str, Any]  # the values of the flags that the user gave, by name
Command = Callable[..., None]


def with_flags(name: str, flags: Collection[inspect.Parameter]) -> Callable[[Command], Command]:
    """Show typer `flags` in place of the command's parameter `name`, which gets their values."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            given = {flag.name: values.pop(flag.name) for flag in flags}
            values[name] = {key: value for key, value in given.items() if value is not None}
            command(**values)

        parameters = [
            each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for each in (flags if own.name == name else [own])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _engine_flag(option: Field[Any]) -> inspect.Parameter:
    kind = (get_args(option.type) or [option.type])[0]
    kind = list[str] if get_origin(kind) is tuple else kind
    parse = option.metadata.get("parse")
    flag = typer.Option(help=option.metadata["help"], parser=parse, metavar=parse and "SIZE")
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


with_engine_flags = with_flags("options", [*map(_engine_flag, fields(EngineConfig))])


def open_llm(options: Options, adapters: Sequence[str], has_images: bool = False) -> LLM:
    if has_images and not adapters:
        options = {"model": _DEFAULT_FOR_IMAGES} | options
    with chosen_model(options, adapters) as chosen:
        return LLM(**chosen)
