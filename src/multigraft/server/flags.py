"""The server's flags. The parameters of `read_settings` are their only declaration.

`multigraft serve`, `multigraft batch` and Ray Serve's config files all read that signature.
"""

import inspect
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from multigraft.errors import InvalidRequestError
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.server.client import key_digest
from multigraft.server.openai.flags import CHAT_FLAGS, CHAT_HTTP_FLAGS, read_chat_options
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.traces.flags import read_otlp
from multigraft.text.chat.template_file import read_template
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS, OutputFormats
from multigraft.utils import checks

# A batch job has no clients, so it lacks these flags.
HTTP_ONLY_FLAGS = (
    *("log_format", "enable_log_requests", "max_log_len", "otlp_traces_endpoint"),
    *("api_key", "tenants", "allowed_hosts", "allow_adapter_updates"),
    *("response_store_bytes", "response_store_seconds"),
    *("generate_route", "max_num_queued_reqs", "max_upload_bytes", "max_adapter_versions"),
    *CHAT_HTTP_FLAGS,
)


def _existing(given: str | None) -> str | None:
    """Only a command checks this, since a config file is read on another machine than its own."""
    if given is not None and not is_url(path := path_or_url(given)) and not os.path.isdir(path):  # noqa: PTH112
        raise BadParameter(f"{path!r} is not a folder, or does not exist")
    return given


def read_settings(
    *,
    api_key: Annotated[
        list[str] | None, Option(help="Keys, of which a client must send one; or set VLLM_API_KEY.")
    ] = None,
    tenants: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A YAML file of tenants, with their keys, adapters and shares."
        ),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        Option(help="Names that a request's Host may have, beside localhost and addresses."),
    ] = None,
    served_model_name: Annotated[list[str] | None, Option(help="Names for the base model.")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja file, or its text.")] = None,
    enable_auto_tool_choice: Annotated[
        bool,
        Option("--enable-auto-tool-choice", help="Always on; taken for vLLM's sake."),
    ] = False,
    tool_call_parser: Annotated[
        str | None, Option(help=f"Overrides the chat template's: {', '.join(CALL_FORMATS)}.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, Option(help=f"How the model marks reasoning: {', '.join(REASONING_FORMATS)}.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, Option(help="Each NAME=PATH, or vLLM's JSON.")
    ] = None,
    adapter_dir: Annotated[
        str | None,
        Option(
            metavar="DIR",
            callback=_existing,
            envvar="VLLM_LORA_RESOLVER_CACHE_DIR",
            help="A folder or URL. Each adapter in it is a model.",
        ),
    ] = None,
    allow_adapter_updates: Annotated[
        bool,
        Option(
            "--allow-adapter-updates/--no-allow-adapter-updates",
            envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
            help="Let clients load any folder, hub id or URL, unload, push and roll back.",
        ),
    ] = False,
    max_upload_bytes: Annotated[
        int, Option(min=1, help="The largest body of a push.")
    ] = ServerSettings.max_upload_bytes,
    max_adapter_versions: Annotated[
        int, Option(min=2, help="The most pushed versions that are kept of a name.")
    ] = ServerSettings.max_adapter_versions,
    generate_route: Annotated[
        bool, Option("--generate-route", help="Also serve vLLM's old /generate.")
    ] = False,
    max_num_queued_reqs: Annotated[
        int, Option(min=1, help="The most samples that wait or run.")
    ] = ServerSettings.max_num_queued_reqs,
    response_store_bytes: Annotated[
        int | None,
        Option(
            min=0, help="Memory for previous_response_id: by default up to 256 MiB; 0 for none."
        ),
    ] = None,
    response_store_seconds: Annotated[
        int, Option(min=1, help="How long a stored response is kept after its last use.")
    ] = ServerSettings.response_store_seconds,
    log_format: Annotated[str, Option(help="text, or json for an object on each line.")] = "text",
    enable_log_requests: Annotated[
        bool, Option(help="Log prompts, and errors' messages that may quote them.")
    ] = False,
    max_log_len: Annotated[
        int, Option(min=0, help="The most characters of a prompt that are logged.")
    ] = ServerSettings.max_log_len,
    otlp_traces_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send a span for each request to this collector.")
    ] = None,
    **others: Any,
) -> ServerSettings:
    """Check the flags' values, which a config file may give with any type."""
    if chat_template is not None:
        chat_template = read_template("--chat-template", str(chat_template))
    if api_key and tenants is not None:
        raise InvalidRequestError(
            "--tenants holds every key, so it cannot go with --api-key or VLLM_API_KEY; "
            "move that key into the file"
        )
    checks.flag("--enable-auto-tool-choice", enable_auto_tool_choice)
    max_log_len = checks.integer("--max-log-len", max_log_len, 0)
    if response_store_bytes is not None:
        response_store_bytes = checks.integer("--response-store-bytes", response_store_bytes, 0)
    store_seconds = checks.integer("--response-store-seconds", response_store_seconds, 1)
    return ServerSettings(
        response_store_bytes=response_store_bytes,
        response_store_seconds=store_seconds,
        names=[*dict.fromkeys(checks.texts("--served-model-name", served_model_name or []))],
        key_digests=[key_digest(key.encode(errors="surrogateescape")) for key in api_key or []],
        tenants_file=None if tenants is None else _tenants_file(tenants),
        allowed_hosts=[*map(_host, checks.texts("--allowed-hosts", allowed_hosts or []))],
        chat_template=chat_template,
        chat=read_chat_options(**others),
        formats=_formats(tool_call_parser, reasoning_parser),
        adapters=_modules(lora_modules or []),
        adapter_dir=_adapter_dir(str(adapter_dir)) if adapter_dir else None,
        allows_updates=checks.flag("--allow-adapter-updates", allow_adapter_updates),
        max_upload_bytes=checks.integer("--max-upload-bytes", max_upload_bytes, 1),
        max_adapter_versions=checks.integer("--max-adapter-versions", max_adapter_versions, 2),
        has_generate_route=checks.flag("--generate-route", generate_route),
        log_format=checks.choice("--log-format", log_format, ("text", "json")),
        logs_prompts=checks.flag("--enable-log-requests", enable_log_requests) and max_log_len > 0,
        max_log_len=max_log_len,
        otlp=None if otlp_traces_endpoint is None else read_otlp(otlp_traces_endpoint),
        max_num_queued_reqs=checks.integer("--max-num-queued-reqs", max_num_queued_reqs, 1),
    )


_OWN_FLAGS = {k: v for k, v in inspect.signature(read_settings).parameters.items() if k != "others"}
SERVER_FLAGS = {**_OWN_FLAGS, **CHAT_FLAGS}


def read_keys(given: object) -> list[str]:
    """Return the given API keys, else the one in the environment. No error quotes a key."""
    name = "--api-key"
    if given is None or given == []:  # Typer's `envvar` would make a key of each word.
        name, given = "VLLM_API_KEY", os.environ.get("VLLM_API_KEY", [])
    keys: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(key, str) and key.strip() for key in keys):
        raise InvalidRequestError(
            f"{name} is empty or is not text; give it a key, or remove it to serve without one"
        )
    return [key.strip() for key in keys]  # HTTP strips a header's value too.


def _adapter_dir(given: str) -> Path | str:
    return location if is_url(location := path_or_url(given)) else Path(location).absolute()


def _tenants_file(given: object) -> Path:
    """Links stay unresolved, so that the server follows a swap."""
    if not isinstance(given, str | Path) or not given:  # The error must not quote inline tenants.
        raise InvalidRequestError("--tenants is empty or is not a path; give it a YAML file")
    return Path(given).expanduser().absolute()


def _host(pattern: str) -> str:
    if not re.fullmatch(r"[\w.*-]+", pattern, re.ASCII):
        expected = "a name such as llm.example.com or *.example.com, with no scheme or port"
        raise checks.refuse("--allowed-hosts", pattern, expected)
    return pattern.lower().removesuffix(".")


def _modules(modules: Sequence[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for module in checks.texts("--lora-modules", modules):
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


def _formats(call_parser: str | None, reasoning_parser: str | None) -> OutputFormats:
    calls = reasoning = None
    if call_parser:
        calls = CALL_FORMATS[checks.choice("--tool-call-parser", call_parser, CALL_FORMATS)]
    if reasoning_parser:
        name = checks.choice("--reasoning-parser", reasoning_parser, REASONING_FORMATS)
        reasoning = REASONING_FORMATS[name]
    return OutputFormats(calls, reasoning)
