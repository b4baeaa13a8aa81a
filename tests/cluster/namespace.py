"""A network namespace with only loopback, in which every Ray of the tests runs.

As a program, it is the namespace's first process: it brings loopback up, and joins a Unix socket
in a folder to each port, so that a test outside can be a client. It ends when its input closes.
"""

import asyncio
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

PORTS = (8000, 8001)
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
LISTEN, UNCONNECTED = "0A", "07"


@dataclass
class Namespace:
    pid: int
    folder: Path

    def command(self, *words):
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *map(str, words)]

    def processes(self):
        """Each living one's title, by id."""
        own, found = Path(f"/proc/{self.pid}/ns/net").readlink(), {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "ns/net").readlink() == own and int(folder.name) != self.pid:
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found

    def listeners(self):
        """The address and port of every socket that would take a stranger's packet."""
        found = []
        for table in Path(f"/proc/{self.pid}/net").glob("[tu][cd]p*"):
            for row in table.read_text().splitlines()[1:]:
                _, local, _, state, *_ = row.split()
                if state == (LISTEN if table.name.startswith("tcp") else UNCONNECTED):
                    words, port = local.split(":")
                    parts = [int(words[at : at + 8], 16) for at in range(0, len(words), 8)]
                    address = ip_address(struct.pack(f"={len(parts)}I", *parts))
                    found.append((getattr(address, "ipv4_mapped", None) or address, int(port, 16)))
        return found

    def num_unroutable(self):
        """The kernel's count of attempts to reach an IPv4 address beyond loopback."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(values.split()[names.split().index("OutNoRoutes")]) - 1  # less our own


@contextmanager
def namespace():
    with TemporaryDirectory(dir="/tmp") as folder:  # A socket's path has to be short.
        command = ["unshare", "--map-root-user", "--net", sys.executable, __file__, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
            assert first.stdout.readline(), "these tests need `unshare -rn` to be allowed"
            space = Namespace(first.pid, Path(folder))
            try:
                yield space
            finally:
                for pid in space.processes():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def raise_loopback():
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", PORTS[0]))  # It has no route yet, so the count must show it.
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _bridge(port, reader, writer):
    try:
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return writer.close()
    return await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))


async def _main(folder):
    raise_loopback()
    for port in PORTS:
        await asyncio.start_unix_server(partial(_bridge, port), f"{folder}/{port}")
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
