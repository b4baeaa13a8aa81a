"""Tokens by request, tenant and adapter. The log and the metrics read the same counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field

from multigraft.api.outputs import RequestMetrics, RequestOutput
from multigraft.engine.token_counts import TokenCounts

MAX_ADAPTERS = 1024  # that are told apart for each tenant, since each adds series to the metrics

Key = tuple[str, str | None, str]  # a tenant, an adapter or None for the rest, and what is counted


@dataclass(eq=False)
class Bill:
    """What one HTTP request has used. A replica sends it to the ingress, for the log."""

    id: str
    model: str
    has_output: bool = True  # With max_tokens=0 the engine samples a token that nobody gets.
    adapters: Sequence[str] = ()
    counts: TokenCounts = field(default_factory=TokenCounts)
    digest: str | None = None  # of its adapter or its blend, once there is an output
    finish_reasons: Counter[str] = field(default_factory=Counter)  # of the samples that have ended
    times: RequestMetrics | None = None  # of the prompt that was the last to end
    params: dict[str, float] = field(default_factory=dict)  # those that a trace shows

    def note(self, output: RequestOutput) -> None:
        self.digest = output.adapter_digest
        for sample in output.outputs:
            if sample.finish_reason:
                self.finish_reasons[sample.finish_reason] += 1
                self.times = output.metrics or self.times

    def tokens(self) -> dict[str, int]:
        counts = self.counts
        output = counts.output if self.has_output else 0
        return {"prompt": counts.prompt, "cached": counts.cached, "generation": output}


class Ledger:
    """The sums of one engine's bills. Use it from one event loop only."""

    def __init__(self) -> None:
        self._open: dict[Bill, str] = {}  # with the tenant
        self._by_tenant: Counter[tuple[str, str]] = Counter()
        self._by_adapter: Counter[Key] = Counter()
        self._named: defaultdict[str, set[str]] = defaultdict(set)  # adapters, by tenant

    @contextmanager
    def counting(
        self, bill: Bill, tenant: str, adapters: Sequence[str], counts: TokenCounts
    ) -> Iterator[None]:
        """The bill follows the engine's `counts` until the block ends, however it ends."""
        bill.adapters, bill.counts, self._open[bill] = adapters, counts, tenant
        try:
            yield
        finally:
            bill.counts = copy(counts)  # The engine may finish a step before it sees an abort.
            del self._open[bill]
            self._add(bill, tenant, self._by_tenant, self._by_adapter)

    def totals(self) -> tuple[Counter[tuple[str, str]], Counter[Key]]:
        """By tenant and by adapter, with what unfinished requests have used so far."""
        totals = self._by_tenant.copy(), self._by_adapter.copy()
        for bill, tenant in self._open.items():
            self._add(bill, tenant, *totals)
        return totals

    def _add(
        self, bill: Bill, tenant: str, by_tenant: Counter[tuple[str, str]], by_adapter: Counter[Key]
    ) -> None:
        tokens, named = bill.tokens() | {"requests": 1}, self._named[tenant]
        if not tokens["prompt"]:  # It never started.
            return
        for kind, count in tokens.items():
            by_tenant[tenant, kind] += count
        for name in bill.adapters:
            if len(named) < MAX_ADAPTERS:
                named.add(name)
            for kind, count in tokens.items():
                by_adapter[tenant, name if name in named else None, kind] += count
