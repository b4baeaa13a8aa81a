"""Give a model's name to each adapter that a command line gives only by its place."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from multigraft.cli.options import Options
from multigraft.errors import InvalidRequestError
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.hub import expand_home, is_hub_id
from multigraft.server.settings import ServerSettings

Adapters = Annotated[
    list[str] | None,
    typer.Option(
        help="A folder, a hub id or a URL, served under its own name. Repeat it for more."
    ),
]


def choose_models(
    settings: ServerSettings, options: Options, model_tag: str | None, adapters: Sequence[str]
) -> tuple[ServerSettings, Options]:
    """MODEL and `--adapter-dir` may each be one adapter's folder."""
    named = [(_name(source), source) for source in adapters]
    models = [
        *dict.fromkeys(each for each in (model_tag, options.get("model")) if each is not None)
    ]
    for source in [*filter(_is_adapter, models)]:
        models.remove(source)
        # The names are for what the line serves, and the base must not answer to them.
        named += ((name, source) for name in settings.names or [_name(source)])
        settings = replace(settings, names=())
    if len(models) > 1:
        raise InvalidRequestError("MODEL and --model name different models; give one of them")
    if isinstance(folder := settings.adapter_dir, Path) and _is_adapter(str(folder)):
        named.append((_name(str(folder)), str(folder)))
    sources = dict(settings.adapters)
    for name, source in named:
        if os.path.realpath(sources.setdefault(name, source)) != os.path.realpath(source):
            raise InvalidRequestError(
                f"two adapters would be named {name!r}; give one as --lora-modules NAME=PATH"
            )
    others = {name: value for name, value in options.items() if name != "model"}
    return replace(settings, adapters=sources), others | ({"model": models[0]} if models else {})


def _is_adapter(source: str) -> bool:
    folder = expand_home(source)
    return os.path.lexists(f"{folder}/{CONFIG_FILE}") and not os.path.lexists(f"{folder}/{CONFIG}")


def _name(source: str) -> str:
    if is_hub_id(source) and not os.path.lexists(source):
        return source
    return os.path.basename(os.path.abspath(expand_home(source)))  # noqa: PTH100, PTH119
