"""The path by which a request is routed."""

from starlette.types import Scope


def routed_path(scope: Scope) -> str:
    """A route's pattern also matches its path with a newline at the end."""
    return str(scope["path"]).removesuffix("\n")
