"""Who may push, list and roll back versions."""

from starlette.exceptions import HTTPException
from starlette.types import Scope

from multigraft.errors import AdapterError
from multigraft.server.client import Client
from multigraft.server.settings import ServerSettings

PUSH_PATH = "/v1/push_lora_adapter"
VERSIONS_PATH = "/v1/lora_adapter_versions"
ROLLBACK_PATH = "/v1/rollback_lora_adapter"
ROLLOUT_PATHS = (PUSH_PATH, VERSIONS_PATH, ROLLBACK_PATH)


def require_access(client: Client, settings: ServerSettings) -> None:
    if not client.is_admin:
        raise HTTPException(403, "only an admin's key may push, list and roll back versions")
    if not (settings.allows_updates or settings.tenants_file):
        raise HTTPException(
            403,
            "this server does not let clients push, list or roll back versions; start it with "
            "--allow-adapter-updates, or with --tenants and an admin",
        )
    if not settings.adapter_dir:
        raise AdapterError("versions are kept under --adapter-dir; start the server with one")


def changes_versions(scope: Scope) -> bool:
    return scope["method"] != "GET" and scope["path"].removesuffix("\n") in ROLLOUT_PATHS
