"""vLLM's flags for the transport. Ray Serve has its own listener, and reads only `HTTP_FLAGS`."""

import inspect
import json
import re
from typing import Annotated

from typer import Option
from typer.models import OptionInfo

from multigraft.errors import InvalidRequestError
from multigraft.server.http.settings import (
    MAX_HEAD_BYTES,
    HttpSettings,
    ListenerSettings,
    TlsSettings,
)
from multigraft.utils import checks

_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.ASCII)
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ROOT_PATH = re.compile(r"(/(?!\.+(/|$))[\w.~:@=+,-]+)*", re.ASCII)


def _option(text: str, metavar: str | None = None) -> OptionInfo:
    option: OptionInfo = Option(help=text, metavar=metavar, rich_help_panel="HTTP")
    return option


def read_http(
    *,
    root_path: Annotated[str | None, _option("A proxy's prefix, such as /llm.", "PATH")] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("Sites whose pages may call the server, or *.")
    ] = None,
    allowed_methods: Annotated[
        list[str] | None, _option("Methods that they may use; by default all.")
    ] = None,
    allowed_headers: Annotated[
        list[str] | None, _option("Headers that they may send; by default all.")
    ] = None,
    allow_credentials: Annotated[
        bool, _option("Let them send cookies and client certificates.")
    ] = False,
    enable_request_id_headers: Annotated[
        bool, _option("Send X-Request-Id with each response.")
    ] = False,
    disable_fastapi_docs: Annotated[bool, _option("Serve no /openapi.json.")] = False,
    h11_max_header_count: Annotated[int | None, _option("The most headers of a request.")] = None,
) -> HttpSettings:
    """Check the flags' values, which a config file may give with any type."""
    if h11_max_header_count is not None:
        checks.integer("--h11-max-header-count", h11_max_header_count, 1)
    return HttpSettings(
        root_path=_root_path(root_path) if root_path else "",
        allowed_origins=[*map(_origin, _words("--allowed-origins", allowed_origins or []))],
        allowed_methods=[*map(str.upper, _tokens("--allowed-methods", allowed_methods))],
        allowed_headers=_tokens("--allowed-headers", allowed_headers),
        allows_credentials=checks.flag("--allow-credentials", allow_credentials),
        sends_request_ids=checks.flag("--enable-request-id-headers", enable_request_id_headers),
        has_schema=not checks.flag("--disable-fastapi-docs", disable_fastapi_docs),
        max_header_count=h11_max_header_count,
    )


def read_listener(
    *,
    uds: Annotated[
        str | None, _option("Listen on this Unix socket, in place of a port.", "PATH")
    ] = None,
    ssl_certfile: Annotated[str | None, _option("Serve HTTPS with this PEM chain.", "FILE")] = None,
    ssl_keyfile: Annotated[str | None, _option("Its private key.", "FILE")] = None,
    ssl_ca_certs: Annotated[str | None, _option("The CAs of clients.", "FILE")] = None,
    ssl_cert_reqs: Annotated[
        int, _option("A client's certificate is ignored (0), optional (1) or required (2).")
    ] = 0,
    ssl_ciphers: Annotated[str | None, _option("OpenSSL's list, for TLS 1.2.")] = None,
    enable_ssl_refresh: Annotated[bool, _option("Reread these files when they change.")] = False,
    h11_max_incomplete_event_size: Annotated[
        int, _option("The most bytes of headers that have not ended.")
    ] = MAX_HEAD_BYTES,
) -> ListenerSettings:
    tls, others = None, (ssl_keyfile, ssl_ca_certs, ssl_cert_reqs, ssl_ciphers, enable_ssl_refresh)
    if checks.integer("--ssl-cert-reqs", ssl_cert_reqs, 0, 2) and not ssl_ca_certs:
        raise InvalidRequestError(
            "--ssl-cert-reqs needs --ssl-ca-certs, the CAs that sign clients' certificates"
        )
    if ssl_certfile is not None:
        tls = TlsSettings(
            certfile=checks.text("--ssl-certfile", ssl_certfile),
            keyfile=ssl_keyfile or None,
            ca_certs=ssl_ca_certs or None,
            cert_reqs=ssl_cert_reqs,
            ciphers=ssl_ciphers,
            refreshes=enable_ssl_refresh,
        )
    elif any(others):
        raise InvalidRequestError(
            "without --ssl-certfile the server would speak plain HTTP; "
            "add it, or remove the other flags for TLS"
        )
    size = checks.integer("--h11-max-incomplete-event-size", h11_max_incomplete_event_size, 1)
    return ListenerSettings(
        uds=None if uds is None else checks.text("--uds", uds), tls=tls, max_head_bytes=size
    )


HTTP_FLAGS = inspect.signature(read_http).parameters
LISTENER_FLAGS = inspect.signature(read_listener).parameters


def _root_path(given: object) -> str:
    path = f"/{checks.text('--root-path', given).strip('/')}".removesuffix("/")
    if not _ROOT_PATH.fullmatch(path):
        raise checks.refuse("--root-path", given, "a path such as /llm, with nothing to escape")
    return path


def _origin(given: str) -> str:
    """Spell an origin as browsers do, since it is compared as text."""
    if not _ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
        expected = "* or an origin such as https://app.example.com, with no path or wildcard"
        raise checks.refuse("--allowed-origins", given, expected)
    return _DEFAULT_PORT.sub(r"\1\2", origin)


def _tokens(flag: str, given: object) -> list[str]:
    words = ["*"] if given is None else _words(flag, given)
    for word in words:
        if not _TOKEN.fullmatch(word):
            raise checks.refuse(flag, word, "* or one name")
    return words


def _words(flag: str, given: object) -> list[str]:
    """vLLM takes such a list as one word of JSON."""
    words = checks.texts(flag, given)
    if len(words) != 1 or not words[0].lstrip().startswith("["):
        return words
    try:
        listed = json.loads(words[0])
    except ValueError:
        raise checks.refuse(flag, words[0], 'a list in JSON, such as ["*"]') from None
    return checks.texts(flag, listed)
