"""Fit an engine's options to the part of a node that Ray gave its replica."""

from contextlib import suppress
from dataclasses import replace

import ray

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu import budget, machine
from multigraft.backends.pair import weight_bytes
from multigraft.errors import ModelError
from multigraft.model.configured import open_configured
from multigraft.model.draft import NoDraftModelError, draft_options, open_draft
from multigraft.model.files.hub import Hub

_RAY_BYTES = 300 << 20  # a replica's part of Ray's own processes


def fit_to_replica(config: EngineConfig, rank: int) -> EngineConfig:
    context = ray.get_runtime_context()
    assigned = context.get_assigned_resources()
    if config.seed is not None:  # With one seed, all replicas would sample the same tokens.
        config = replace(config, seed=(config.seed + rank) % 2**64)
    if num_gpus := assigned.get("GPU"):
        utilization = config.gpu_memory_utilization * min(num_gpus, 1)
        return replace(config, gpu_memory_utilization=utilization)
    [node] = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    num_cpus = assigned.get("CPU", 1)
    config = replace(
        config,
        device="cpu" if config.device == "auto" else config.device,
        num_threads=config.num_threads or max(int(num_cpus), 1),
    )
    share = num_cpus / node["Resources"].get("CPU", num_cpus)
    return config if share >= 1 else fit_to_memory(config, int(share * machine.memory_bytes()))


def fit_to_memory(config: EngineConfig, memory_bytes: int) -> EngineConfig:
    hub = Hub(config.download_dir, config.hf_token)
    model = open_configured(config, hub)  # Only the headers tell which weights are quantized.
    length = config.max_model_len or model.spec.max_positions
    memory_bytes, draft_bytes = max(memory_bytes - _RAY_BYTES, 0), 0
    with suppress(NoDraftModelError):  # The engine will say why.
        if options := draft_options(config, model, hub):
            draft_bytes = weight_bytes(open_draft(options, config, model, hub), options)
    try:
        plan = budget.divide(
            memory_bytes, model.program, config, length, model.quantized, draft_bytes
        )
    except ModelError as error:
        raise ModelError(f"{error}, or use fewer replicas") from error
    return replace(
        config,
        kv_cache_memory_bytes=plan.cache_bytes,
        adapter_memory_bytes=plan.adapter_bytes,
        request_memory_bytes=plan.request_bytes,
    )
