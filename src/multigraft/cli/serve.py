"""`multigraft serve`"""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from multigraft.api.engine_config import EngineConfig
from multigraft.cli.named_adapters import Adapters, choose_models
from multigraft.cli.options import Options, with_engine_flags, with_flags
from multigraft.cli.served_app import RayAddress, Replicas, open_app
from multigraft.entrypoints.base_model import chosen_model
from multigraft.errors import AdapterError
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.lora.source.finder import Finder
from multigraft.model.files.hub import Hub
from multigraft.server.flags import SERVER_FLAGS, read_keys, read_settings
from multigraft.server.http.auth import listening_on
from multigraft.server.http.flags import HTTP_FLAGS, LISTENER_FLAGS, read_http, read_listener
from multigraft.server.settings import ServerSettings

logger = logging.getLogger("multigraft")


@with_engine_flags
@with_flags("server_flags", SERVER_FLAGS.values())
@with_flags("http_flags", HTTP_FLAGS.values())
@with_flags("listener_flags", LISTENER_FLAGS.values())
def serve(
    *,
    context: typer.Context,
    model_tag: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A hub id, a folder or a GGUF file; or an adapter's folder."
        ),
    ] = None,
    adapter: Adapters = None,
    host: Annotated[
        str, typer.Option(envvar="MULTIGRAFT_HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    server_flags: Options,
    listener_flags: Options,
    http_flags: Options,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that requests get to finish after SIGTERM.")
    ] = 20,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    options: Options,
) -> None:
    """Serve OpenAI's API."""
    gc.disable()  # until the server runs: imports make no garbage, and searching for it is slow
    # This import is here, so that the other commands do not wait for FastAPI.
    from multigraft.server.http.edge import check_origins
    from multigraft.server.http.transport import stderr
    from multigraft.server.http.transport.listener import listen, listen_at
    from multigraft.server.http.transport.run import Server
    from multigraft.server.http.transport.tls import Certificates
    from multigraft.server.telemetry.logs.format import as_json_lines, configure_log
    from multigraft.server.tenants.file import read_tenants

    if os.environ.get("VLLM_ENABLE_RESPONSES_API_STORE", "").strip() == "0":
        server_flags.setdefault("response_store_bytes", 0)
    server_flags["api_key"] = read_keys(server_flags.get("api_key"))
    settings = replace(read_settings(**server_flags), http=read_http(**http_flags))
    listening = read_listener(**listener_flags)
    if not (uds := listening.uds):  # No browser reaches a Unix socket, so its Host needs no check.
        settings = listening_on(settings, host)
    if settings.log_format == "json":
        stderr.unblock(as_json_lines)
    configure_log(settings, sys.stderr)
    check_origins(settings)
    certificates = Certificates(listening.tls) if listening.tls else None
    for warning in context.obj:
        logger.warning("%s", warning)
    if settings.tenants_file:
        read_tenants(settings.tenants_file)  # A mistake shows before the model has loaded.
    settings, options = choose_models(settings, options, model_tag, adapter or [])
    with (
        listen_at(uds) if uds else listen(host, port) as listener,
        chosen_model(options, example_adapters(settings, options)) as options,
        open_app(
            options,
            settings,
            replicas,
            ray_address,
            str(Path(uds).absolute() if uds else listener.getsockname()),
        ) as served,
    ):
        server = Server(
            served.app,
            served.drain,
            shutdown_timeout,
            served.exit_seconds,
            listening.max_head_bytes,
            certificates,
        )
        address = f"[{host}]" if ":" in host else host
        scheme = "https" if certificates else "http"
        url = f"unix:{uds}" if uds else f"{scheme}://{address}:{listener.getsockname()[1]}"
        logger.info("Serving %s at %s", options["model"], url)
        server.run_until_signal(listener)


def example_adapters(settings: ServerSettings, options: Options) -> Iterator[str]:
    """Yield the adapters whose recorded base model is served when the user names no model."""
    yield from settings.adapters.values()
    if settings.adapter_dir:
        config = EngineConfig(**options)
        finder = Finder(config, Hub(config.download_dir, config.hf_token))
        for source in open_adapter_dir(settings.adapter_dir, config).examples():
            with suppress(AdapterError):  # A bad adapter fails only its own requests.
                if finder.base(source):
                    yield source
