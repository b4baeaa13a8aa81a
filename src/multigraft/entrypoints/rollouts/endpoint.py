"""Where a server is, and how to connect to it: by HTTP, by HTTPS or at a Unix socket."""

import os
from typing import TYPE_CHECKING

from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

if TYPE_CHECKING:
    from ssl import SSLContext

    import httpx2

_UNIX = "unix:"


class Endpoint:
    def __init__(self, server: object) -> None:
        schemes = ("http://", "https://", _UNIX)
        if not isinstance(server, str) or not server.lower().startswith(schemes):
            raise checks.refuse(
                "server", server, "a URL such as http://localhost:8000, or unix:PATH"
            )
        self._is_tls = server.lower().startswith("https")
        self._uds = server[len(_UNIX) :] if server.lower().startswith(_UNIX) else None
        is_url = self._uds is None
        self.url = server.rstrip("/").removesuffix("/v1") if is_url else "http://localhost"

    def open(self) -> "httpx2.Client":
        import httpx2

        verify = _tls_context() if self._is_tls else False  # Loading certificates is slow.
        if self._uds is None:
            return httpx2.Client(verify=verify)
        return httpx2.Client(transport=httpx2.HTTPTransport(verify=verify, uds=self._uds))

    def advice(self) -> str:
        for_tls = "; SSL_CERT_FILE names a private CA, and SSL_CLIENT_CERT a client's certificate"
        return "check the URL, and that it runs" + (for_tls if self._is_tls else "")


def _tls_context() -> "SSLContext":
    import httpx2

    variable = "SSL_CERT_FILE"
    try:
        context = httpx2.create_ssl_context()
        if path := os.environ.get(variable := "SSL_CLIENT_CERT"):
            context.load_cert_chain(path)
    except OSError as error:
        raise InvalidRequestError(
            f"{variable} cannot be used ({error.strerror}); set it to a PEM file, which for a "
            "client holds its certificate and its key"
        ) from None
    return context
