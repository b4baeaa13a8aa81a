"""Prometheus metrics, under vLLM's names."""

import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

Labels = tuple[tuple[str, str], ...]

_MAX_LISTED = 256  # adapters in one label
_OTHER = "(other)"
_SECONDS = [m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5, 7.5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]
_SIZES = ("prompt_tokens", "generation_tokens", "max_num_generation_tokens")
_PARAMS = ("n", "max_tokens")
_VLLM_TOKENS = (
    ("vllm:prompt_tokens", "Prompt tokens.", "prompt"),
    ("vllm:generation_tokens", "Generated tokens.", "generation"),
    ("vllm:prefix_cache_queries", "Tokens looked up in the cache.", "prompt"),
    ("vllm:prefix_cache_hits", "Tokens found in the cache.", "cached"),
)
_BILLED = {
    "requests": ("requests", "Served requests."),
    "prompt": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "cached": ("cached_tokens", "Prompt tokens found in the cache."),
    "generation": ("generation_tokens", "Generated tokens."),
}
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

        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            text, options = name.replace("_", " "), dict[str, Any](registry=self._registry)
            family = Histogram(f"vllm:{name}", text, self._labels, buckets=buckets, **options)
            return family.labels(**self._labels)

        finished = Counter(
            "vllm:request_success",
            "Finished samples.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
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
            last_times[prompt] = now
            for sample in delta.outputs:
                lengths[prompt][sample.index] += len(sample.token_ids)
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
        """Any client but an admin gets the same figures, and no adapter's or tenant's name."""
        shows_names = bool(client and client.is_admin)
        return [
            *self._registry.collect(),
            *self._engine_metrics(),
            *self._tokens(shows_names),
            self._adapters_in_use(shows_names),
        ]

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
            yield self._counter(name, text, {(): value})
        per_position = enumerate(stats.num_accepted_tokens_per_pos or (0,))
        yield self._counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens that were kept, by their position in the draft.",
            {(("position", str(position)),): count for position, count in per_position},
        )
        cache = {
            "block_size": self._engine.block_size,
            "num_gpu_blocks": max(self._engine.cache_size.num_blocks, default=0),
            "enable_prefix_caching": config.enable_prefix_caching,
            "engine": self._labels["engine"],
        }
        yield _gauge("vllm:cache_config_info", "The cache's shape.", cache, 1)

    def _tokens(self, shows_names: bool) -> Iterator[Metric]:
        by_tenant, by_adapter = self.ledger.totals()
        sums: Tally[str] = Tally()
        rows: defaultdict[str, Tally[Labels]] = defaultdict(Tally)  # by metric
        for (tenant, kind), count in by_tenant.items():
            sums[kind] += count
            if tenant and shows_names:
                rows[f"tenant_{kind}"][(("tenant", _label(tenant)),)] += count
        for (tenant, adapter, kind), count in by_adapter.items():
            labels: Labels = (("adapter", _label(adapter) if adapter and shows_names else _OTHER),)
            if tenant and shows_names:
                labels += (("tenant", _label(tenant)),)
            rows[f"adapter_{kind}"][labels] += count
        if not shows_names:  # The series is there from the start, as vLLM's own are.
            rows["adapter_requests"][(("adapter", _OTHER),)] += 0
        for name, text, kind in _VLLM_TOKENS:
            yield self._counter(name, text, {(): sums[kind]})
        for owner in ("tenant", "adapter"):
            for kind, (name, text) in _BILLED.items():
                if owner == "adapter" or rows[f"tenant_{kind}"]:
                    yield self._counter(f"multigraft:{owner}_{name}", text, rows[f"{owner}_{kind}"])

    def _counter(self, name: str, text: str, rows: Mapping[Labels, int]) -> Metric:
        counter = CounterMetricFamily(name, text)
        for labels, count in rows.items():
            counter.add_sample(f"{name}_total", self._labels | dict(labels), count)
        return counter

    def _adapters_in_use(self, shows_names: bool) -> Metric:
        config = self._engine.config
        adapters = {
            "max_lora": config.max_loras or config.max_num_seqs,
            "running_lora_adapters": _listed(self._running if shows_names else ()),
            "waiting_lora_adapters": _listed(self._waiting if shows_names else ()),
        }
        return _gauge("vllm:lora_requests_info", "Adapters in use.", adapters, time.time())

    def _start(self, adapters: list[str]) -> None:
        self._waiting -= Tally(adapters)
        self._running += Tally(adapters)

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
    first = sorted(islice(names, _MAX_LISTED))
    return ",".join(_label(name).replace("%2C", r"\x252C").replace(",", "%2C") for name in first)


def _label(name: str) -> str:
    """Spell a name so that no other has the same label, and none has that of the rest."""
    return r"\x28other)" if name == _OTHER else escape(name.replace("\\", "\\\\"))


def _gauge(name: str, text: str, labels: dict[str, Any], value: float) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=[*labels])
    gauge.add_metric([*map(str, labels.values())], value)
    return gauge
