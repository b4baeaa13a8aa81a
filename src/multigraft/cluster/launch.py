"""Run replicas for the length of a command."""

import hashlib
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu import machine
from multigraft.cluster.connection import joined_ray, local_ray
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.model.gguf.source import split_tag
from multigraft.server.settings import ServerSettings

if TYPE_CHECKING:
    from multigraft.cluster.ingress import Ingress

logger = logging.getLogger("multigraft")

MAX_LOCAL_REPLICAS = 256


@contextmanager
def launch(
    config: EngineConfig, settings: ServerSettings, count: int, address: str | None, purpose: str
) -> Iterator["Ingress"]:
    """Start replicas, in place of any that a killed command here left for the same `purpose`."""
    if address is None:
        if count > MAX_LOCAL_REPLICAS:
            raise InvalidRequestError(
                f"--replicas is {count:,}; one machine takes up to {MAX_LOCAL_REPLICAS}"
            )
        num_threads = config.num_threads or threads_each([machine.num_cores()], count)
        connection = local_ray(count * num_threads)
    else:
        config, settings = with_absolute_paths(config, settings)
        connection = joined_ray(address)
    digest = hashlib.sha256(ascii((socket.gethostname(), purpose)).encode()).hexdigest()
    with connection:
        config = _place(config, count, is_local=address is None)
        with _deployed(config, settings, count, f"multigraft-{digest[:8]}", address) as ingress:
            yield ingress


def with_absolute_paths(
    config: EngineConfig, settings: ServerSettings
) -> tuple[EngineConfig, ServerSettings]:
    """Make local paths absolute, since a cluster's workers have another working directory."""

    def absolute(source: str) -> str:
        return str(Path(source).absolute()) if os.path.lexists(split_tag(source)[0]) else source

    cache, folder = config.adapter_cache_dir, config.generation_folder
    media = config.allowed_local_media_path
    adapters = {name: absolute(source) for name, source in settings.adapters.items()}
    settings = replace(settings, names=settings.names or [config.model], adapters=adapters)
    if draft := config.speculation.model:
        config = config.with_speculation(model=absolute(draft))
    return replace(
        config,
        model=absolute(config.model),
        tokenizer=config.tokenizer and absolute(config.tokenizer),
        hf_config_path=config.hf_config_path and absolute(config.hf_config_path),
        generation_config=absolute(folder) if folder else config.generation_config,
        adapter_cache_dir=cache and str(Path(cache).expanduser().absolute()),
        allowed_local_media_path=media and str(Path(media).expanduser().absolute()),
        download_dir=config.download_dir and str(Path(config.download_dir).absolute()),
    ), settings


def threads_each(cores_by_node: Sequence[int], count: int) -> int:
    """Return the most threads a replica can have with all replicas still fitting, or one."""
    sizes = range(max(cores_by_node, default=1), 0, -1)
    return next((n for n in sizes if sum(cores // n for cores in cores_by_node) >= count), 1)


def _place(config: EngineConfig, count: int, is_local: bool) -> EngineConfig:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if config.device == "auto":
        has_cuda = num_gpus and find_spec("torch") and find_spec("triton")
        config = replace(config, device="cuda" if has_cuda else "cpu")
    wanted = count * max(config.tensor_parallel_size, 1) if config.device == "cuda" else 0
    if is_local and wanted > num_gpus:
        raise InvalidRequestError(
            f"--replicas {count} takes {wanted} GPUs and this machine has {num_gpus}; "
            "lower it, or use --device cpu"
        )
    cores = [int(node.get("CPU", 0)) for node in nodes]
    num_threads = config.num_threads or (1 if wanted else threads_each(cores, count))
    free = ray.available_resources()
    if not is_local and (count * num_threads > free.get("CPU", 0) or wanted > free.get("GPU", 0)):
        logger.warning(
            "Waiting for %d CPUs and %d GPUs on the cluster.", count * num_threads, wanted
        )
    return replace(config, num_threads=num_threads)


@contextmanager
def _deployed(
    config: EngineConfig, settings: ServerSettings, count: int, name: str, address: str | None
) -> Iterator["Ingress"]:
    from ray import serve

    from multigraft.cluster.deployments import bind_replicas
    from multigraft.cluster.ingress import Ingress
    from multigraft.cluster.shared_state import SharedState

    shared_state = SharedState()
    if token := isinstance(config.hf_token, str) and config.hf_token:
        config = replace(config, hf_token=None)  # Ray's dashboard shows a deployment's arguments.
    # The limit on retries holds only until a first replica has started.
    replicas = bind_replicas(
        config, settings, shared_state, num_replicas=count, max_constructor_retry_count=1
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled")  # A Serve that runs already stays as it is.
    try:
        if token:
            shared_state.note_hub_token(token)
        try:
            handle = serve.run(replicas, name=name, route_prefix=None)
        except RuntimeError as error:
            other = MultigraftError(f"the replicas did not start: {error}")
            raise shared_state.failure() or other from error
        yield Ingress(handle, config, settings)
    finally:
        if address is not None:  # A local Ray ends as a whole.
            serve.delete(name)
            shared_state.erase()
            status = serve.status()
            if not status.applications and not status.proxies:
                serve.shutdown()  # or the next application would find a Serve with no proxy
