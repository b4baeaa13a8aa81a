"""A request's tokens. The log and the metrics read the same counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from multigraft.api.outputs import RequestMetrics, RequestOutput
from multigraft.engine.token_counts import TokenCounts


def observed_times(output: RequestOutput) -> RequestMetrics | None:
    """An output that is pooled has no first token, and must not count in the latencies of one."""
    times = output.metrics
    return replace(times, first_token_time=None) if times and output.pooled else times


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
                self.times = observed_times(output) or self.times

    def tokens(self) -> dict[str, int]:
        counts = self.counts
        output = counts.output if self.has_output else 0
        return {"prompt": counts.prompt, "cached": counts.cached, "generation": output}
