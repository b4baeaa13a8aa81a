"""For Ray Serve's config files: `import_path: multigraft.cluster.builder:build`."""

import inspect
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from multigraft.cluster.deployments import SPARE_REQUESTS, bind_replicas
from multigraft.cluster.ingress import Ingress
from multigraft.cluster.ledger import Ledger
from multigraft.cluster.loopback import confine_replica
from multigraft.config import EngineConfig
from multigraft.server.flags import read_keys, read_settings
from multigraft.server.settings import Settings


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the flags of `multigraft serve`, with underscores."""
    names = inspect.signature(read_settings).parameters
    flags = {name: value for name, value in args.items() if name in names}
    config = EngineConfig.from_options({k: v for k, v in args.items() if k not in names})
    flags["api_key"] = read_keys(flags.get("api_key"))
    settings = read_settings(**flags)
    ingress: serve.Deployment = serve.deployment(
        serve.ingress()(_Front),
        name="Ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=settings.max_num_queued_reqs + SPARE_REQUESTS,
    )
    return ingress.bind(bind_replicas(config, settings, Ledger()), config.model, settings)


class _Front:
    def __init__(self, replicas: DeploymentHandle[Any], model: str, settings: Settings) -> None:
        confine_replica()
        self._inner = Ingress(replicas, model, settings).build_app()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if prefix := scope.get("root_path"):  # the application's `route_prefix`
                scope = {**scope, "path": scope["path"].removeprefix(prefix), "root_path": ""}
            await self._inner(scope, receive, send)

        return app
