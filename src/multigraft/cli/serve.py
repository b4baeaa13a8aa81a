"""`multigraft serve`"""

import gc
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from multigraft import checks
from multigraft.cli import parser_flags
from multigraft.cli.options import Options, open_llm, with_engine_flags
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.folder import read_config
from multigraft.server.settings import Settings
from multigraft.text.template import read_template
from multigraft.text.tokenizer import Tokenizer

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
        Names, typer.Option(help="Keys, of which a client must send one; or set VLLM_API_KEY.")
    ] = None,
    served_model_name: Annotated[Names, typer.Option(help="Names for the base model.")] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, or its text.")] = None,
    enable_auto_tool_choice: parser_flags.EnableAutoToolChoice = False,
    tool_call_parser: parser_flags.ToolCallParser = None,
    reasoning_parser: parser_flags.ReasoningParser = None,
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
    generate_route: Annotated[
        bool, typer.Option("--generate-route", help="Also serve vLLM's old /generate.")
    ] = False,
    max_num_queued_reqs: Annotated[
        int, typer.Option(min=1, help="The most samples that wait or run.")
    ] = Settings.max_num_queued_reqs,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that requests get to finish after SIGTERM.")
    ] = 20,
) -> None:
    """Serve OpenAI's API."""
    gc.disable()  # until the server runs: imports make no garbage, and searching for it is slow
    # Here, so that the other commands do not wait for FastAPI.
    from multigraft.server.app import build_app
    from multigraft.server.run import Server, listen
    from multigraft.server.service import Service

    settings = Settings(
        names=checks.texts("--served-model-name", served_model_name or []),
        api_keys=read_keys(api_key or []),
        chat_template=None
        if chat_template is None
        else read_template("--chat-template", chat_template),
        formats=parser_flags.read_formats(
            enable_auto_tool_choice, tool_call_parser, reasoning_parser
        ),
        adapters=parse_modules(lora_modules or []),
        adapter_dir=adapter_dir and adapter_dir.absolute(),
        allows_updates=allow_adapter_updates,
        has_generate_route=generate_route,
        max_num_queued_reqs=max_num_queued_reqs,
    )
    options |= {"model": model_tag} if model_tag else {}
    with listen(host, port) as listener, open_llm(options, [*example_adapters(settings)]) as llm:
        if settings.chat_template:
            check_syntax(settings.chat_template, llm.engine.door.tokenizer)
        service = Service(llm.engine, settings)
        server = Server(build_app(service), service.drain, shutdown_timeout)
        logger.setLevel(logging.INFO)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        logger.info("Serving %s at %s", llm.engine.config.model, url)
        server.run_until_signal(listener)


def example_adapters(settings: Settings) -> Iterator[str]:
    """Those whose recorded base is the model, if none is given."""
    yield from settings.adapters.values()
    for folder in sorted(settings.adapter_dir.glob("[!.]*") if settings.adapter_dir else []):
        with suppress(AdapterError):  # A bad one fails only its own requests.
            if read_config(folder).get("base_model_name_or_path"):
                yield str(folder)
                return


def read_keys(given: list[str]) -> list[str]:
    # Not typer's `envvar`, which would make a key of each word.
    keys = given or [*filter(None, [os.environ.get("VLLM_API_KEY")])]
    return checks.texts("--api-key", [key.strip() for key in keys])  # as a header's value is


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


def check_syntax(template: str, tokenizer: Tokenizer) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        tokenizer.render_chat([{"role": "user", "content": "Hi"}], chat_template=template)
    except InvalidRequestError as error:  # A sound template may still refuse this chat.
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise InvalidRequestError(
                f"--chat-template is not valid Jinja, at line {cause.lineno}: {cause.message}"
            ) from error
