"""Finds the tenant of a request's key, and counts each tenant's open requests."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from starlette.exceptions import HTTPException

from multigraft.server.client import Client, key_digest
from multigraft.server.http.auth import sent_keys
from multigraft.server.tenants.file import TenantsFile


class TenantAccess:
    """Use it from one event loop only."""

    def __init__(self, path: Path) -> None:
        self._file = TenantsFile(path)
        self._num_open: Counter[str] = Counter()  # by name, so that a count outlives a reload

    @contextmanager
    def polling(self) -> Iterator[None]:
        task = asyncio.create_task(self._file.poll())
        try:
            yield
        finally:
            task.cancel()

    async def find_client(self, headers: Mapping[str, str]) -> Client | None:
        if not (digests := [key_digest(key.encode("latin-1")) for key in sent_keys(headers)]):
            return None
        clients = (await self._file.current()).clients
        return next((clients[digest] for digest in digests if digest in clients), None)

    def hint(self, headers: Mapping[str, str]) -> str | None:
        """Say why a key that is written in the file was refused."""
        if not any(key.lower() in self._file.table.bare_digests for key in sent_keys(headers)):
            return None
        return (
            "--tenants reads 64 hex digits as the SHA-256 of a key; send that key, or, "
            "if these digits are the key itself, write them in the file as text:KEY"
        )

    @contextmanager
    def place(self, client: Client) -> Iterator[None]:
        name, limit = client.tenant.name, client.max_concurrent_requests
        if limit is not None and self._num_open[name] >= limit:
            raise HTTPException(
                429,
                f"this tenant has {self._num_open[name]:,} requests open, and its "
                f"max_concurrent_requests is {limit:,}; try again when one has ended",
                {"Retry-After": "1"},
            )
        self._num_open[name] += 1
        try:
            yield
        finally:
            self._num_open[name] -= 1
            if not self._num_open[name]:
                del self._num_open[name]
