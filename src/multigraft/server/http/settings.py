"""The checked values of the flags in `flags.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_HEAD_BYTES = 64 << 10


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    root_path: str = ""  # with a slash at its start, and none at its end
    allowed_origins: Sequence[str] = ()  # Without any, CORS is off.
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allows_credentials: bool = False
    sends_request_ids: bool = False
    has_schema: bool = True
    max_header_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class TlsSettings:
    certfile: str
    keyfile: str | None = None  # If None, `certfile` holds the key too.
    ca_certs: str | None = None
    cert_reqs: int = 0
    ciphers: str | None = None
    refreshes: bool = False


@dataclass(frozen=True, kw_only=True)
class ListenerSettings:
    uds: str | None = None
    tls: TlsSettings | None = None
    max_head_bytes: int = MAX_HEAD_BYTES
