"""Who sent a request, and what it may do."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatchcase

from multigraft.core.request import NO_TENANT, Tenant


@dataclass(frozen=True, kw_only=True)
class Client:
    """The defaults are those of a server with no key and no tenants."""

    tenant: Tenant = NO_TENANT
    key_digest: str = ""  # Clients with different keys share no cached prefix and no draft.
    share: float = 1.0  # its tenant's weight over that of all tenants
    is_admin: bool = True
    adapters: tuple[str, ...] = ("*",)  # patterns of the names that it may use
    max_concurrent_requests: int | None = None  # of its tenant

    def may_use(self, adapter: str) -> bool:
        return any(fnmatchcase(adapter, pattern) for pattern in self.adapters)


def key_digest(key: bytes) -> str:
    """The server keeps only digests, so Ray stores no key and no timing shows a key's length."""
    return hashlib.sha256(key).hexdigest()
