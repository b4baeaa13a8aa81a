"""Opens the server's socket, on a port or at a path."""

import errno
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from multigraft.errors import InvalidRequestError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    is_dual = host == "::" and socket.has_dualstack_ipv6()  # A chart's probes may use IPv4.
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=is_dual
        )
    except OSError as error:
        raise InvalidRequestError(
            f"cannot listen on {host} port {port} ({error.strerror}); change --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


@contextmanager
def listen_at(path: str) -> Iterator[socket.socket]:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with listener:
            try:
                _remove_if_stale(path)
                listener.bind(path)
                listener.listen(BACKLOG)
            except OSError as error:
                raise InvalidRequestError(
                    f"cannot listen at {path!r} ({_reason(path, error)}); change --uds"
                ) from error
            yield listener
    finally:
        with suppress(OSError):  # A successor may have taken the path while this server drained.
            _remove_if_stale(path)


def _remove_if_stale(path: str) -> None:
    if (file := Path(path)).is_socket() and not file.is_symlink():
        with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
            probe.setblocking(False)  # A live server's backlog may be full.
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                file.unlink()


def _reason(path: str, error: OSError) -> str:
    if error.errno != errno.EADDRINUSE:
        return error.strerror or str(error)
    is_socket = stat.S_ISSOCK(Path(path).lstat().st_mode)
    return "another server listens there" if is_socket else "another kind of file is there"
