"""Prometheus metrics, under vLLM's names."""

import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import Response

from multigraft.api.outputs import RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.server.billing import Ledger
from multigraft.server.client import Client
from multigraft.server.http.stderr import num_dropped_lines
from multigraft.utils.escaping import escape

MAX_ADAPTER_LABELS = 256
_OTHER = "(other)"
_SECONDS = [m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5, 7.5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]
_SIZES = ("prompt_tokens", "generation_tokens", "max_num_generation_tokens")
_PARAMS = ("n", "max_tokens")
_TIMES = {
    "time_to_first_token": ("arrival_time", "first_token_time"),
    "e2e_request_latency": ("arrival_time", "finished_time"),
    "request_queue_time": ("arrival_time", "first_scheduled_time"),
    "request_inference_time": ("first_scheduled_time", "finished_time"),
    "request_prefill_time": ("first_scheduled_time", "first_token_time"),
    "request_decode_time": ("first_token_time", "finished_time"),
}


class Metrics:
    """One engine's metrics. Use them from one event loop only."""

    def __init__(self, engine: Engine, model: str) -> None:
        self.ledger = Ledger()
        self._registry = CollectorRegistry()
        self._engine, self._labels = engine, {"model_name": escape(model), "engine": "0"}
        self._waiting: Tally[str] = Tally()  # requests, by adapter
        self._running: Tally[str] = Tally()
        self._served: Tally[str] = Tally()  # by label

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, [*self._labels, *labels], registry=self._registry)

        def total(name: str, text: str) -> Counter:
            return counter(f"vllm:{name}", text).labels(**self._labels)

        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            text, options = name.replace("_", " "), dict[str, Any](registry=self._registry)
            family = Histogram(f"vllm:{name}", text, self._labels, buckets=buckets, **options)
            return family.labels(**self._labels)

        self._prompt_tokens = total("prompt_tokens", "Prompt tokens.")
        self._output_tokens = total("generation_tokens", "Generated tokens.")
        self._cache_queries = total("prefix_cache_queries", "Tokens looked up in the cache.")
        self._cache_hits = total("prefix_cache_hits", "Tokens found in the cache.")
        finished = counter("vllm:request_success", "Finished samples.", "finished_reason")
        self._finished = {
            reason: finished.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._times = {name: histogram(f"{name}_seconds", _SECONDS) for name in _TIMES}
        self._gaps = histogram("inter_token_latency_seconds", _SECONDS)
        self._pace = histogram("request_time_per_output_token_seconds", _SECONDS)
        self._sizes = {name: histogram(f"request_{name}", _TOKENS) for name in _SIZES}
        self._params = {name: histogram(f"request_params_{name}", _TOKENS) for name in _PARAMS}
        ProcessCollector(registry=self._registry)

    @contextmanager
    def watching(
        self, tenant: str, adapters: list[str], num_prompts: int, params: SamplingParams
    ) -> Iterator[Callable[[int, RequestOutput], None]]:
        """Track one request, and yield the function to call with each of its outputs."""
        last_times: dict[int, float] = {}  # by prompt
        lengths: defaultdict[int, Tally[int]] = defaultdict(Tally)  # by prompt and sample
        num_unfinished, ending = num_prompts * params.n, "abort"

        def observe(prompt: int, delta: RequestOutput) -> None:
            nonlocal num_unfinished
            now = time.monotonic()
            if not last_times:
                self._start(adapters)
            if prompt in last_times:
                count = max((len(sample.token_ids) for sample in delta.outputs), default=0)
                for _ in range(count):
                    self._gaps.observe((now - last_times[prompt]) / count)
            else:
                self._prompt_tokens.inc(len(delta.prompt_token_ids))
                self._cache_queries.inc(len(delta.prompt_token_ids))
                self._cache_hits.inc(delta.num_cached_tokens)
            last_times[prompt] = now
            for sample in delta.outputs:
                lengths[prompt][sample.index] += len(sample.token_ids)
                self._output_tokens.inc(len(sample.token_ids))
                if sample.finish_reason:
                    self._finished[sample.finish_reason].inc()
                    num_unfinished -= 1
            if delta.finished:
                self._finish(delta, params, [*lengths.pop(prompt).values()])

        self._waiting.update(adapters)
        try:
            yield observe
        except Exception:
            ending = "error"
            raise
        finally:
            self._finished[ending].inc(num_unfinished)
            tally = self._running if last_times else self._waiting
            tally -= Tally(adapters)

    def report(self, client: Client | None) -> list[Metric]:
        """Any client but an admin gets the same figures, and no adapter's name."""
        shows_names = bool(client and client.is_admin)
        return [*self._registry.collect(), *self._engine_metrics(), *self._adapters(shows_names)]

    def _engine_metrics(self) -> Iterator[Metric]:
        stats, config = self._engine.stats(waits=False), self._engine.config
        num_queries, num_hits = self._engine.adapter_cache_counts()
        usage = stats.kv_blocks_used / stats.kv_blocks_total
        for name, text, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Requests that wait.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "The share of the cache that requests hold.", usage),
            ("vllm:gpu_cache_usage_perc", "The same, by its older name.", usage),
            ("multigraft:adapter_memory_bytes", "Loaded adapters.", stats.adapter_bytes_used),
        ):
            yield _gauge(name, text, self._labels, value)
        for name, text, value in (
            ("vllm:num_preemptions", "Sequences that gave up their blocks.", stats.num_preemptions),
            ("vllm:spec_decode_num_drafts", "Drafts that were verified.", stats.num_drafts),
            ("vllm:spec_decode_num_draft_tokens", "Their tokens.", stats.num_draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Those kept.", stats.num_accepted_tokens),
            ("multigraft:adapter_cache_queries", "Adapter prompts.", num_queries),
            ("multigraft:adapter_cache_hits", "Those with it loaded.", num_hits),
        ):
            counter = CounterMetricFamily(name, text, labels=[*self._labels])
            counter.add_metric([*self._labels.values()], value)
            yield counter
        accepted = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens that were kept, by their position in the draft.",
            labels=[*self._labels, "position"],
        )
        for position, count in enumerate(stats.num_accepted_tokens_per_pos or (0,)):
            accepted.add_metric([*self._labels.values(), str(position)], count)
        yield accepted
        cache = {
            "block_size": self._engine.block_size,
            "num_gpu_blocks": max(self._engine.cache_size.num_blocks, default=0),
            "enable_prefix_caching": config.enable_prefix_caching,
            "engine": self._labels["engine"],
        }
        yield _gauge("vllm:cache_config_info", "The cache's shape.", cache, 1)

    def _adapters(self, shows_names: bool) -> Iterator[Metric]:
        config, labels = self._engine.config, [*self._labels, "adapter"]
        served = CounterMetricFamily(
            "multigraft:adapter_requests", "Served requests.", labels=labels
        )
        for label, count in (
            self._served if shows_names else {_OTHER: self._served.total()}
        ).items():
            served.add_metric([*self._labels.values(), label], count)
        yield served
        adapters = {
            "max_lora": config.max_loras or config.max_num_seqs,
            "running_lora_adapters": _listed(self._running if shows_names else ()),
            "waiting_lora_adapters": _listed(self._waiting if shows_names else ()),
        }
        yield _gauge("vllm:lora_requests_info", "Adapters in use.", adapters, time.time())

    def _start(self, adapters: list[str]) -> None:
        self._waiting -= Tally(adapters)
        self._running += Tally(adapters)
        for label in map(escape, adapters):
            has_room = label in self._served or len(self._served) < MAX_ADAPTER_LABELS
            self._served[label if has_room else _OTHER] += 1

    def _finish(self, output: RequestOutput, params: SamplingParams, lengths: list[int]) -> None:
        longest = max(lengths)
        self._sizes["prompt_tokens"].observe(len(output.prompt_token_ids))
        self._sizes["max_num_generation_tokens"].observe(longest)
        for length in lengths:
            self._sizes["generation_tokens"].observe(length)
        for name, histogram in self._params.items():
            if value := getattr(params, name):
                histogram.observe(value)
        for name, ends in _TIMES.items():
            start, end = (getattr(output.metrics, each, None) for each in ends)
            if start and end:
                self._times[name].observe(end - start)
                if name == "request_decode_time" and longest > 1:
                    self._pace.observe((end - start) / (longest - 1))


def exposition(families: Iterable[Metric]) -> Response:
    """The log belongs to the process that answers, which under --replicas has no engine."""
    dropped = CounterMetricFamily(
        "multigraft:log_lines_dropped",
        "Lines that standard error did not take.",
        num_dropped_lines(),
    )
    return Response(
        generate_latest(_Collected([*families, dropped])), media_type=CONTENT_TYPE_LATEST
    )


class _Collected(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _listed(names: Iterable[str]) -> str:
    """Join adapter names for a label, which routers split at commas."""
    first = sorted(islice(names, MAX_ADAPTER_LABELS))
    return ",".join(escape(name).replace(",", "%2C") for name in first)


def _gauge(name: str, text: str, labels: dict[str, Any], value: float) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=[*labels])
    gauge.add_metric([*map(str, labels.values())], value)
    return gauge
