"""Who sent a request, and what it may do."""

from dataclasses import dataclass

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
