"""Counts responses by status, in the process that answers: the server, or the ingress."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

from prometheus_client import Metric

from multigraft.server.client import Client
from multigraft.server.http.middleware import QUEUED_PATHS
from multigraft.server.telemetry.metrics.families import (
    AdapterCap,
    Labels,
    counter,
    owner_labels,
    reads_names,
)
from multigraft.server.telemetry.record import CLIENT_LEFT, POLLED_ROUTES, RequestRecord
from multigraft.utils.escaping import escape

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_USUAL_STATUSES = (200, 400, 401, 403, 404, 413, 429, CLIENT_LEFT, 500, 503)


class ResponseMetrics:
    """Use it from one event loop only."""

    def __init__(self, model: str) -> None:
        self._labels, self._cap = {"model_name": escape(model)}, AdapterCap()
        # A rate misses the event that creates a series, so the usual series start at 0.
        usual = product(QUEUED_PATHS, ["POST"], ["2xx", "4xx", "5xx"])
        self._by_route: Counter[tuple[str, str, str]] = Counter(dict.fromkeys(usual, 0))
        self._by_tenant = Counter({("", status): 0 for status in _USUAL_STATUSES})
        self._by_adapter: Counter[tuple[str, str | None, int]] = Counter()

    def add(self, record: RequestRecord) -> None:
        if record.route in POLLED_ROUTES:
            return
        tenant, status = record.tenant, record.status
        method = record.method if record.method in _METHODS else "other"
        self._by_route[record.route or "none", method, f"{status // 100}xx"] += 1
        self._by_tenant[tenant, status] += 1
        if status >= 400 and status != CLIENT_LEFT and record.asked and record.asked.names:
            # Names that do not exist count with the rest, or any client could use up the labels.
            for name in {self._cap.admit(tenant, each) for each in record.adapters} or {None}:
                self._by_adapter[tenant, name, status] += 1

    def report(self, client: Client | None) -> Iterator[Metric]:
        shows_names = reads_names(client)
        by_route: dict[Labels, int] = {
            (("handler", route), ("method", method), ("status", status)): count
            for (route, method, status), count in self._by_route.items()
        }
        yield counter("http_requests", "Responses, as vLLM's server counts them.", {}, by_route)
        by_tenant = {(tenant, "", status): n for (tenant, status), n in self._by_tenant.items()}
        for name, text, counts in (
            ("responses", "Responses, by status and tenant.", by_tenant),
            ("adapter_errors", "Errors of requests that named an adapter.", self._by_adapter),
        ):
            rows: Counter[Labels] = Counter()
            for (tenant, adapter, status), count in counts.items():
                rows[*owner_labels(tenant, adapter, shows_names), ("status", str(status))] += count
            yield counter(f"multigraft:{name}", text, self._labels, rows)
