"""vLLM's metrics of latency, size and finish reason, which come from requests' outputs."""

import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from multigraft.api.outputs import RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.server.billing import observed_times

Observer = Callable[[int, RequestOutput], None]  # takes a prompt's index, and an output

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


class GenerationMetrics:
    def __init__(self, registry: CollectorRegistry, labels: dict[str, str]) -> None:
        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            text, options = name.replace("_", " "), dict[str, Any](registry=registry)
            family = Histogram(f"vllm:{name}", text, labels, buckets=buckets, **options)
            return family.labels(**labels)

        finished = Counter(
            "vllm:request_success",
            "Finished samples.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._finished = {
            reason: finished.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._times = {name: histogram(f"{name}_seconds", _SECONDS) for name in _TIMES}
        self._gaps = histogram("inter_token_latency_seconds", _SECONDS)
        self._pace = histogram("request_time_per_output_token_seconds", _SECONDS)
        self._sizes = {name: histogram(f"request_{name}", _TOKENS) for name in _SIZES}
        self._params = {name: histogram(f"request_params_{name}", _TOKENS) for name in _PARAMS}

    @contextmanager
    def watching(
        self,
        num_prompts: int,
        params: SamplingParams | None,
        on_finished: Callable[[str, int], None],
    ) -> Iterator[Observer]:
        """Follow one request, which has `params` if it generates.

        `on_finished` takes a finish reason and a number of samples.
        """
        last_times: dict[int, float] = {}  # by prompt
        lengths: defaultdict[int, Tally[int]] = defaultdict(Tally)  # by prompt and sample
        num_unfinished, ending = num_prompts * (params.n if params else 1), "abort"

        def finish(reason: str, count: int) -> None:
            nonlocal num_unfinished
            num_unfinished -= count
            self._finished[reason].inc(count)
            on_finished(reason, count)

        def observe(prompt: int, delta: RequestOutput) -> None:
            now = time.monotonic()
            if prompt in last_times:
                count = max((len(sample.token_ids) for sample in delta.outputs), default=0)
                for _ in range(count):
                    self._gaps.observe((now - last_times[prompt]) / count)
            last_times[prompt] = now
            for sample in delta.outputs:
                lengths[prompt][sample.index] += len(sample.token_ids)
                if sample.finish_reason:
                    finish(sample.finish_reason, 1)
            if delta.finished:
                self._finish(delta, params, [*lengths.pop(prompt).values()])

        try:
            yield observe
        except Exception:
            ending = "error"
            raise
        finally:
            if num_unfinished:
                finish(ending, num_unfinished)

    def _finish(
        self, output: RequestOutput, params: SamplingParams | None, lengths: list[int]
    ) -> None:
        longest = max(lengths)
        self._sizes["prompt_tokens"].observe(len(output.prompt_token_ids))
        if params:
            self._sizes["max_num_generation_tokens"].observe(longest)
            for length in lengths:
                self._sizes["generation_tokens"].observe(length)
            for name, histogram in self._params.items():
                if value := getattr(params, name):
                    histogram.observe(value)
        times = observed_times(output)
        for name, ends in _TIMES.items():
            start, end = (getattr(times, each, None) for each in ends)
            if start and end:
                self._times[name].observe(end - start)
                if name == "request_decode_time" and longest > 1:
                    self._pace.observe((end - start) / (longest - 1))
