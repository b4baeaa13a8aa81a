"""The replicas as Ray Serve deploys them."""

from typing import Any

from ray import serve

from multigraft.api.engine_config import EngineConfig
from multigraft.cluster.replica import Replica
from multigraft.cluster.router import AdapterRouter
from multigraft.cluster.shared_state import SharedState
from multigraft.server.settings import ServerSettings

_SPARE_REQUESTS = 256  # beside a full queue, for the routes that do not generate


def max_ongoing_requests(settings: ServerSettings) -> int:
    """A tenant may take its share of the queue while another fills all of it."""
    return settings.max_num_queued_reqs * (2 if settings.tenants_file else 1) + _SPARE_REQUESTS


def bind_replicas(
    config: EngineConfig, settings: ServerSettings, shared_state: SharedState, **options: Any
) -> serve.Application:
    """`options` are those of `serve.deployment`."""
    num_gpus = max(config.tensor_parallel_size, 1) if config.device == "cuda" else 0
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": config.num_threads or 1, "num_gpus": num_gpus},
        # An engine has its own queue, and batches only what it has been given.
        max_ongoing_requests=max_ongoing_requests(settings),
        request_router_config={
            "request_router_class": AdapterRouter,
            "request_routing_stats_period_s": 0.25,
        },
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.25,
        logging_config={"enable_access_log": False},
    )
    return deployment.options(**options).bind(config, settings, shared_state)
