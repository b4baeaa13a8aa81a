"""Fit an engine's options to the part of a node that Ray gave its replica."""

from dataclasses import replace

import ray

from multigraft.backends.cpu import machine
from multigraft.backends.cpu.quantization import stored_bytes
from multigraft.config import EngineConfig
from multigraft.errors import ModelError
from multigraft.model.hub import Hub
from multigraft.model.load import outline_model
from multigraft.model.program import kv_values_per_token

_PROCESS_BYTES = 600 << 20  # the interpreter, and a part of Ray's own processes
# As for an engine that has a machine to itself.
_CACHE_SHARE, _ADAPTER_SHARE = 0.4, 0.25
_AMPLE_CACHE_BYTES, _AMPLE_CONTEXTS = 4 << 30, 4


def fit_to_replica(config: EngineConfig, rank: int) -> EngineConfig:
    context = ray.get_runtime_context()
    assigned = context.get_assigned_resources()
    if config.seed is not None:  # or replicas would draw the same samples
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
    model = outline_model(config.model, hub, config.revision, config.max_model_len)
    value_bytes = 4 if config.dtype == "float32" else 2
    weight_bytes = stored_bytes(model.program, config.quantization, value_bytes)
    if (spare := memory_bytes - weight_bytes - _PROCESS_BYTES) <= 0:
        raise ModelError(
            f"the weights take {weight_bytes:,} bytes and a replica's share of its machine is "
            f"{memory_bytes:,}; use fewer replicas, or a smaller model or dtype"
        )
    length = config.max_model_len or model.spec.max_positions
    context_bytes = length * value_bytes * kv_values_per_token(model.program)
    ample = max(_AMPLE_CACHE_BYTES, _AMPLE_CONTEXTS * context_bytes)
    return replace(
        config,
        kv_cache_memory_bytes=config.kv_cache_memory_bytes or min(ample, int(_CACHE_SHARE * spare)),
        adapter_memory_bytes=config.adapter_memory_bytes or int(_ADAPTER_SHARE * spare),
    )
