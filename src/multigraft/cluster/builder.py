"""For Ray Serve's config files: `import_path: multigraft.cluster.builder:build`."""

import sys
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve._private.constants import RAY_SERVE_PROXY_USE_GRPC
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.deployments import bind_replicas, max_ongoing_requests
from multigraft.cluster.ingress import Ingress
from multigraft.cluster.loopback import restrict_grpc_port
from multigraft.cluster.shared_state import SharedState
from multigraft.errors import InvalidRequestError
from multigraft.server.flags import SERVER_FLAGS, read_keys, read_settings
from multigraft.server.http.auth import is_loopback, listening_on
from multigraft.server.http.edge import check_origins
from multigraft.server.http.flags import HTTP_FLAGS, LISTENER_FLAGS, read_http
from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.logs.format import configure_log


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the flags of `multigraft serve`, with underscores."""
    flags = {name: value for name, value in args.items() if name in SERVER_FLAGS}
    http = {name: value for name, value in args.items() if name in HTTP_FLAGS}
    if listener_flags := sorted(args.keys() & LISTENER_FLAGS.keys()):
        raise InvalidRequestError(
            f"{listener_flags[0]} cannot go in args, since Ray Serve's proxy is what listens; "
            "set that up in the config's http_options"
        )
    config = EngineConfig.from_options({k: v for k, v in args.items() if k not in flags | http})
    is_open = args.get("api_key") is False
    given = (args["api_key"] or "") if "api_key" in args else None  # Null is a secret left unset.
    flags["api_key"] = [] if is_open else read_keys(given)
    if "tenants" in args:  # Null is a template's value left unset, and must not open the server.
        flags["tenants"] = args["tenants"] or ""
    settings = replace(read_settings(**flags), http=read_http(**http))
    check_origins(settings)
    ingress: serve.Deployment = serve.deployment(
        serve.ingress()(_IngressDeployment),
        name="Ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=max_ongoing_requests(settings),
    )
    replicas = bind_replicas(config, settings, SharedState())
    return ingress.bind(replicas, replace(config, hf_token=None), is_open, settings)


def require_key(settings: ServerSettings, host: str) -> None:
    """Refuse an exposed server with no key. The cluster cannot see the deploying shell's key."""
    if not settings.needs_key and (settings.allowed_hosts or not is_loopback(host)):
        raise InvalidRequestError(
            "other machines could reach this server, and it has no key; `serve deploy` does not "
            "send its own VLLM_API_KEY, so set that variable where the cluster's nodes start, "
            "or put api_key in args, or put `api_key: false` there to serve without a key"
        )


class _IngressDeployment:
    def __init__(
        self,
        replicas: DeploymentHandle[Any],
        config: EngineConfig,
        is_open: bool,
        settings: ServerSettings,
    ) -> None:
        restrict_grpc_port(needs_grpc=RAY_SERVE_PROXY_USE_GRPC)
        configure_log(settings, sys.__stderr__)
        client: Any = _get_global_client()
        host = client.http_config.host or ""
        if not is_open:
            require_key(settings, host)
        settings = listening_on(settings, host)
        self._ingress = Ingress(replicas, config, settings)
        self._inner = self._ingress.build_app()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if prefix := scope.get("root_path"):  # the application's `route_prefix`
                scope = {**scope, "path": scope["path"].removeprefix(prefix), "root_path": ""}
            self._ingress.store.has_peers = serve.get_replica_context().world_size != 1
            await self._inner(scope, receive, send)

        return app
