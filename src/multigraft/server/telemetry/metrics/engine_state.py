"""Metrics that are read from the engine at each scrape, under vLLM's names where it has one."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from multigraft.engine.engine import Engine
from multigraft.server.telemetry.metrics.families import MAX_ADAPTERS, counter, gauge, label

_MAX_LISTED = 256  # adapters in one label


def engine_metrics(engine: Engine, labels: dict[str, str]) -> Iterator[Metric]:
    stats = engine.stats(waits=False)
    num_queries, num_hits = engine.adapter_cache_counts()
    usage = stats.kv_blocks_used / stats.kv_blocks_total
    budget = engine.backend.adapter_budget_bytes if engine.backend else 0
    for name, text, value in (
        ("vllm:num_requests_running", "Sequences in the batch.", stats.num_running),
        ("vllm:num_requests_waiting", "Requests that wait.", stats.num_waiting),
        ("vllm:kv_cache_usage_perc", "The share of the cache that requests hold.", usage),
        ("vllm:gpu_cache_usage_perc", "The same, by its older name.", usage),
        ("multigraft:adapter_memory_bytes", "Loaded adapters.", stats.adapter_bytes_used),
        ("multigraft:adapter_memory_limit_bytes", "The most that they may take.", budget),
        ("multigraft:mm_cache_bytes", "Cached image embeddings.", stats.image_cache_bytes_used),
    ):
        yield gauge(name, text, [labels], value)
    for name, text, value in (
        ("vllm:num_preemptions", "Sequences that gave up their blocks.", stats.num_preemptions),
        ("vllm:spec_decode_num_drafts", "Drafts that were verified.", stats.num_drafts),
        ("vllm:spec_decode_num_draft_tokens", "Their tokens.", stats.num_draft_tokens),
        ("vllm:spec_decode_num_accepted_tokens", "Those kept.", stats.num_accepted_tokens),
        ("multigraft:adapter_cache_queries", "Adapter prompts.", num_queries),
        ("multigraft:adapter_cache_hits", "Those with it loaded.", num_hits),
        ("multigraft:adapter_loads", "Adapters read into memory.", stats.num_adapter_loads),
        ("multigraft:adapter_evictions", "Those that made room.", stats.num_adapter_evictions),
        ("vllm:mm_cache_queries", "Crops looked up in the cache.", stats.num_image_cache_queries),
        ("vllm:mm_cache_hits", "Those found in it.", stats.num_image_cache_hits),
        ("multigraft:encoded_crops", "Crops that the tower encoded.", stats.num_crops_encoded),
    ):
        yield counter(name, text, labels, {(): value})
    per_position = enumerate(stats.num_accepted_tokens_per_pos or (0,))
    yield counter(
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Draft tokens that were kept, by their position in the draft.",
        labels,
        {(("position", str(position)),): count for position, count in per_position},
    )
    cache = {
        "block_size": str(engine.block_size),
        "num_gpu_blocks": str(max(engine.cache_size.num_blocks, default=0)),
        "enable_prefix_caching": str(engine.config.enable_prefix_caching),
        "engine": labels["engine"],
    }
    yield gauge("vllm:cache_config_info", "The cache's shape.", [cache], 1)


def adapters_in_use(engine: Engine, running: Iterable[str], waiting: Iterable[str]) -> Metric:
    """Routers take the series with the greatest value, as the latest."""
    adapters = {
        "max_lora": str(engine.config.max_loras or engine.config.max_num_seqs),
        "running_lora_adapters": _listed(running),
        "waiting_lora_adapters": _listed(waiting),
    }
    return gauge("vllm:lora_requests_info", "Adapters in use.", [adapters], time.time())


def loaded_adapters(engine: Engine, labels: dict[str, str], shows_names: bool) -> Iterator[Metric]:
    """To a router, the level "gpu" means ready for a step, as all are here on any device."""
    names = sorted(engine.adapters_in_memory())
    yield gauge("vllm:num_gpu_loaded_lora_adapters", "Adapters in memory.", [labels], len(names))
    series = (
        labels | {"adapter_name": label(name), "level": "gpu", "pinned": "false"}
        for name in names[: MAX_ADAPTERS if shows_names else 0]
    )
    yield gauge("vllm:lora_adapter_loaded", "1 for each of them.", series, 1)


def _listed(names: Iterable[str]) -> str:
    """Join adapter names for a label, which routers split at commas."""
    first = sorted(names)[:_MAX_LISTED]
    return ",".join(label(name).replace("%2C", r"\x252C").replace(",", "%2C") for name in first)
