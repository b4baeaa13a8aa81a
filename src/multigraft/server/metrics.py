"""Prometheus metrics, under vLLM's names."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from multigraft.engine.engine import Engine
from multigraft.outputs import RequestOutput

MAX_ADAPTER_LABELS = 256
_SECONDS = [m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5, 7.5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]
_TIMES = {
    "time_to_first_token": ("arrival_time", "first_token_time"),
    "e2e_request_latency": ("arrival_time", "finished_time"),
    "request_queue_time": ("arrival_time", "first_scheduled_time"),
    "request_inference_time": ("first_scheduled_time", "finished_time"),
    "request_prefill_time": ("first_scheduled_time", "first_token_time"),
    "request_decode_time": ("first_token_time", "finished_time"),
}


class Metrics:
    """It belongs to one event loop."""

    def __init__(self, engine: Engine, model: str) -> None:
        self.registry = CollectorRegistry()
        self._engine, self._labels = engine, {"model_name": model, "engine": "0"}
        self._waiting: Tally[str] = Tally()  # requests, by adapter
        self._running: Tally[str] = Tally()
        self._labelled: set[str] = set()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, [*self._labels, *labels], registry=self.registry)

        def total(name: str, text: str) -> Counter:
            return counter(f"vllm:{name}", text).labels(**self._labels)

        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            text, options = name.replace("_", " "), dict[str, Any](registry=self.registry)
            family = Histogram(f"vllm:{name}", text, self._labels, buckets=buckets, **options)
            return family.labels(**self._labels)

        self._prompt_tokens = total("prompt_tokens", "Prompt tokens.")
        self._output_tokens = total("generation_tokens", "Generated tokens.")
        self._cache_queries = total("prefix_cache_queries", "Tokens looked up in the cache.")
        self._cache_hits = total("prefix_cache_hits", "Tokens found in the cache.")
        self._finished = counter("vllm:request_success", "Finished samples.", "finished_reason")
        self._by_adapter = counter("multigraft:adapter_requests", "Served requests.", "adapter")
        self._times = {name: histogram(f"{name}_seconds", _SECONDS) for name in _TIMES}
        self._gaps = histogram("inter_token_latency_seconds", _SECONDS)
        self._prompt_sizes = histogram("request_prompt_tokens", _TOKENS)
        self._output_sizes = histogram("request_generation_tokens", _TOKENS)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    @contextmanager
    def watching(self, adapters: list[str]) -> Iterator[Callable[[int, RequestOutput], None]]:
        """Gives a function to show each of one request's outputs to."""
        last_times: dict[int, float] = {}  # by prompt
        num_tokens: Tally[int] = Tally()

        def observe(prompt: int, delta: RequestOutput) -> None:
            now, count = time.monotonic(), sum(len(each.token_ids) for each in delta.outputs)
            if not last_times:
                self._start(adapters)
            if prompt in last_times:
                self._gaps.observe(now - last_times[prompt])
            else:
                self._prompt_tokens.inc(len(delta.prompt_token_ids))
                self._cache_queries.inc(len(delta.prompt_token_ids))
                self._cache_hits.inc(delta.num_cached_tokens)
            last_times[prompt] = now
            num_tokens[prompt] += count
            self._output_tokens.inc(count)
            for reason in filter(None, (sample.finish_reason for sample in delta.outputs)):
                self._finished.labels(**self._labels, finished_reason=reason).inc()
            if delta.finished:
                self._finish(delta, num_tokens[prompt])

        self._waiting += Tally(adapters)
        try:
            yield observe
        finally:
            tally = self._running if last_times else self._waiting
            tally -= Tally(adapters)

    def collect(self) -> Iterator[Metric]:
        stats, config = self._engine.inbox.stats, self._engine.config
        usage = stats.kv_blocks_used / stats.kv_blocks_total
        for name, text, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Requests that wait.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "The share of the cache that requests hold.", usage),
            ("vllm:gpu_cache_usage_perc", "The same, by its older name.", usage),
            ("multigraft:adapter_memory_bytes", "Loaded adapters.", stats.adapter_bytes_used),
        ):
            yield _gauge(name, text, self._labels, value)
        preemptions = CounterMetricFamily(
            "vllm:num_preemptions", "Sequences that gave up their blocks.", labels=[*self._labels]
        )
        preemptions.add_metric([*self._labels.values()], stats.num_preemptions)
        yield preemptions
        cache = {"block_size": self._engine.block_size, "num_gpu_blocks": stats.kv_blocks_total}
        yield _gauge("vllm:cache_config_info", "The cache's shape.", cache, 1)
        adapters = {
            "max_lora": config.max_loras or config.max_num_seqs,
            "running_lora_adapters": ",".join(sorted(self._running)),
            "waiting_lora_adapters": ",".join(sorted(self._waiting)),
        }
        yield _gauge("vllm:lora_requests_info", "Adapters in use.", adapters, time.time())

    def _start(self, adapters: list[str]) -> None:
        self._waiting -= Tally(adapters)
        self._running += Tally(adapters)
        for name in adapters:
            if len(self._labelled) < MAX_ADAPTER_LABELS:
                self._labelled.add(name)
            label = name if name in self._labelled else "(other)"
            self._by_adapter.labels(**self._labels, adapter=label).inc()

    def _finish(self, output: RequestOutput, num_tokens: int) -> None:
        self._prompt_sizes.observe(len(output.prompt_token_ids))
        self._output_sizes.observe(num_tokens)
        for name, ends in _TIMES.items():
            start, end = (getattr(output.metrics, each, None) for each in ends)
            if start and end:
                self._times[name].observe(end - start)


def _gauge(name: str, text: str, labels: dict[str, Any], value: float) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=[*labels])
    gauge.add_metric([*map(str, labels.values())], value)
    return gauge
