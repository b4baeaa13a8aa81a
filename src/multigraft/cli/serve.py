"""`multigraft serve`"""

import json
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from multigraft import checks
from multigraft.cli.options import Options, open_llm, with_engine_flags
from multigraft.errors import InvalidRequestError
from multigraft.server.settings import Settings

logger = logging.getLogger("multigraft")

Names = list[str] | None


@with_engine_flags
def serve(
    options: Options,
    model_tag: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub id or a folder.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        Names, typer.Option(envvar="VLLM_API_KEY", help="Keys, of which a client must send one.")
    ] = None,
    served_model_name: Annotated[Names, typer.Option(help="Names for the base model.")] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, or its text.")] = None,
    lora_modules: Annotated[Names, typer.Option(help="Each NAME=PATH, or vLLM's JSON.")] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Each subfolder is a model."),
    ] = None,
    allow_adapter_updates: Annotated[
        bool,
        typer.Option(
            "--allow-adapter-updates",
            envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
            help="Let clients load any folder or hub id, and unload.",
        ),
    ] = False,
    max_num_queued_reqs: Annotated[
        int, typer.Option(min=1, help="The most prompts that wait or run.")
    ] = Settings.max_num_queued_reqs,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that requests get to finish after SIGTERM.")
    ] = 20,
) -> None:
    """Serve OpenAI's API."""
    # Here, so that the other commands do not wait for FastAPI.
    from multigraft.server.app import build_app
    from multigraft.server.run import Server, listen
    from multigraft.server.service import Service

    settings = Settings(
        names=checks.texts("--served-model-name", served_model_name or []),
        api_keys=checks.texts("--api-key", api_key or []),
        chat_template=chat_template and read_template(chat_template),
        adapters=parse_modules(lora_modules or []),
        adapter_dir=adapter_dir and adapter_dir.absolute(),
        allows_updates=allow_adapter_updates,
        max_num_queued_reqs=max_num_queued_reqs,
    )
    options |= {"model": model_tag} if model_tag else {}
    with listen(host, port) as listener, open_llm(options, example_adapters(settings)) as llm:
        service = Service(llm.engine, settings)
        server = Server(build_app(service), shutdown_timeout, service.refuse_more, llm.close)
        logger.setLevel(logging.INFO)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        logger.info("Serving %s at %s", llm.engine.config.model, url)
        server.run_until_signal(listener)


def example_adapters(settings: Settings) -> list[str]:
    """Those whose recorded base is the model, if none is given."""
    configs = settings.adapter_dir.glob("[!.]*/adapter_config.json") if settings.adapter_dir else []
    first = min(configs, default=None)
    return [*settings.adapters.values(), *([str(first.parent)] if first else [])]


def parse_modules(modules: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for module in modules:
        name, _, source = module.partition("=")
        if module.lstrip().startswith("{"):
            try:
                name, source = (json.loads(module)[key] for key in ("name", "path"))
            except (ValueError, KeyError):
                source = ""
        if not all(isinstance(each, str) and each for each in (name, source)):
            raise checks.refuse("--lora-modules", module, 'NAME=PATH or {"name": ..., "path": ...}')
        if sources.setdefault(name, source) != source:
            raise InvalidRequestError(f"--lora-modules gives the name {name!r} twice")
    return sources


def read_template(given: str) -> str:
    if "{" in given and not os.path.exists(given):  # noqa: PTH110 (Path's raises for long text)
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"--chat-template {given} cannot be read: {error}") from error
