"""TLS inside a connection, so that the limits on connections hold from the first byte.

asyncio's own TLS tells a protocol nothing until the handshake is over, takes 256 KiB for each
socket, and keeps a closed one open until the client agrees.
"""

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from multigraft.errors import InvalidRequestError
from multigraft.server.http.settings import TlsSettings

logger = logging.getLogger("multigraft")

_POLL_SECONDS = 0.5
_RECORD_BYTES = 1 << 14


class Certificates:
    """Holds the context for new connections. Those that are open keep their own."""

    def __init__(self, settings: TlsSettings) -> None:
        self.settings = settings
        self._contents = self._read()
        self.context = _load(settings)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self._refresh)

    def _refresh(self) -> None:
        before, self._contents = self._contents, self._read()
        if self._contents == before:
            return
        try:
            self.context = _load(self.settings)
        except InvalidRequestError as error:  # as between the writes of a key and its certificate
            logger.warning("The certificates in use are kept, since %s.", error)
        else:
            logger.info("The certificates were read again.")

    def _read(self) -> dict[str, bytes]:
        contents, settings = {}, self.settings
        for path in filter(None, (settings.certfile, settings.keyfile, settings.ca_certs)):
            with suppress(OSError):
                contents[path] = Path(path).read_bytes()
        return contents


class TlsTransport:
    """Encrypts what is written to a socket's transport, and leaves flow control to that."""

    def __init__(self, transport: asyncio.Transport, context: ssl.SSLContext) -> None:
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def get_extra_info(self, name: str, default: object = None) -> object:
        is_context = name == "sslcontext"
        return self._tls.context if is_context else self._transport.get_extra_info(name, default)

    def decrypt(self, data: bytes) -> bytes:
        """Reading also does the handshake. A failure, or the client's goodbye, closes."""
        self._incoming.write(data)
        records = []
        with suppress(ssl.SSLError):
            try:
                while record := self._tls.read(_RECORD_BYTES):
                    records.append(record)
            except ssl.SSLWantReadError:
                self._flush()
                return b"".join(records)
        self.close()
        return b""

    def write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent and not self._transport.is_closing():
            unsent = unsent[self._tls.write(unsent) :]
        self._flush()

    def close(self) -> None:
        if not self._transport.is_closing():
            with suppress(ssl.SSLError):  # TLS needs no wait for the client's own close_notify.
                self._tls.unwrap()
            self._flush()
            self._transport.close()

    def _flush(self) -> None:
        self._transport.write(self._outgoing.read())


def _load(settings: TlsSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION  # so that a write never has to wait for a read
    context.verify_mode = ssl.VerifyMode(settings.cert_reqs)
    with _blaming("--ssl-certfile", settings.certfile, "certificates in PEM"):
        # Loading a chain with its key does not tell which of the two files is bad.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(settings.certfile)
    flag = "--ssl-keyfile" if settings.keyfile else "without --ssl-keyfile, --ssl-certfile"
    expected = "the certificate's private key, in PEM and with no passphrase"
    with _blaming(flag, settings.keyfile or settings.certfile, expected):
        context.load_cert_chain(settings.certfile, settings.keyfile, _refuse_passphrase)
    if settings.ca_certs:
        with _blaming("--ssl-ca-certs", settings.ca_certs, "certificates in PEM"):
            context.load_verify_locations(settings.ca_certs)
    if settings.ciphers:
        with _blaming("--ssl-ciphers", settings.ciphers, "OpenSSL's names of ciphers for TLS 1.2"):
            context.set_ciphers(settings.ciphers)
    return context


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would ask on the terminal, and wait."""
    raise OSError(0, "it is encrypted")


@contextmanager
def _blaming(flag: str, value: str, expected: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_openssl = isinstance(error, ssl.SSLError)
        reason = (getattr(error, "reason", None) or "not valid") if is_openssl else error.strerror
        raise InvalidRequestError(
            f"{flag} {value!r} cannot be used ({str(reason).replace('_', ' ').lower()}); "
            f"expected {expected}"
        ) from None
