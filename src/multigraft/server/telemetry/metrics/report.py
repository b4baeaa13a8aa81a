"""One engine's Prometheus metrics, and the response that carries them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response

from multigraft.engine.engine import Engine
from multigraft.engine.token_counts import TokenCounts
from multigraft.server.client import Client
from multigraft.server.generation.builder import GenerationBuilder, ResponseBuilder
from multigraft.server.http.transport.stderr import num_dropped_lines
from multigraft.server.telemetry.metrics.engine_state import (
    adapters_in_use,
    engine_metrics,
    loaded_adapters,
)
from multigraft.server.telemetry.metrics.families import Labels, counter, owner_labels, reads_names
from multigraft.server.telemetry.metrics.generation import GenerationMetrics, Observer
from multigraft.server.telemetry.metrics.ledger import Ledger
from multigraft.utils.escaping import escape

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


class Metrics:
    """Use them from one event loop only."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._labels = engine, {"model_name": escape(model), "engine": "0"}
        self._registry, self._ledger = CollectorRegistry(), Ledger()
        self._generation = GenerationMetrics(self._registry, self._labels)
        ProcessCollector(registry=self._registry)

    @contextmanager
    def watching(
        self, builder: ResponseBuilder, tenant: str, adapters: Sequence[str], counts: TokenCounts
    ) -> Iterator[Observer]:
        """Count one request, and yield the function to call with each of its outputs."""
        on_finished = partial(self._ledger.add_finished, builder.bill)
        params = builder.params if isinstance(builder, GenerationBuilder) else None
        with (
            self._ledger.counting(builder.bill, tenant, adapters, counts),
            self._generation.watching(len(builder.prompts), params, on_finished) as observe,
        ):
            yield observe

    def report(self, client: Client | None) -> list[Metric]:
        shows_names = reads_names(client)
        running, waiting = self._ledger.adapters_in_use() if shows_names else ((), ())
        return [
            *self._registry.collect(),
            *engine_metrics(self._engine, self._labels),
            *self._tokens(shows_names),
            self._finish_reasons(shows_names),
            adapters_in_use(self._engine, running, waiting),
            *loaded_adapters(self._engine, self._labels, shows_names),
        ]

    def _tokens(self, shows_names: bool) -> Iterator[Metric]:
        by_tenant, by_adapter = self._ledger.totals()
        sums: Counter[str] = Counter()
        rows: defaultdict[str, Counter[Labels]] = defaultdict(Counter)  # by metric
        for (tenant, kind), count in by_tenant.items():
            sums[kind] += count
            if labels := owner_labels(tenant, "", shows_names):
                rows[f"tenant_{kind}"][labels] += count
        for (tenant, adapter, kind), count in by_adapter.items():
            rows[f"adapter_{kind}"][owner_labels(tenant, adapter, shows_names)] += count
        if not shows_names:  # The series is there from the start, as vLLM's own are.
            rows["adapter_requests"][owner_labels("", None, shows_names)] += 0
        for name, text, kind in _VLLM_TOKENS:
            yield counter(name, text, self._labels, {(): sums[kind]})
        for owner in ("tenant", "adapter"):
            for kind, (name, text) in _BILLED.items():
                if (series := rows[f"{owner}_{kind}"]) or owner == "adapter":
                    yield counter(f"multigraft:{owner}_{name}", text, self._labels, series)

    def _finish_reasons(self, shows_names: bool) -> Metric:
        rows: Counter[Labels] = Counter()
        for (tenant, adapter, reason), count in self._ledger.finished.items():
            rows[*owner_labels(tenant, adapter, shows_names), ("finished_reason", reason)] += count
        text = "Finished samples, by adapter and tenant."
        return counter("multigraft:finished_samples", text, self._labels, rows)


def exposition(families: Iterable[Metric]) -> Response:
    """The log belongs to the process that answers, which under --replicas has no engine."""
    text = "Lines that standard error did not take."
    dropped = counter("multigraft:log_lines_dropped", text, {}, {(): num_dropped_lines()})
    return Response(
        generate_latest(_Collected([*families, dropped])), media_type=CONTENT_TYPE_LATEST
    )


class _Collected(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
