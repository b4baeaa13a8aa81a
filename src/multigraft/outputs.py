"""What callers get back, with vLLM's names."""

from dataclasses import dataclass, field, replace
from typing import Self

from multigraft.adapter import AdapterChoice
from multigraft.errors import MultigraftError


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # of one position: its own token first, then the likeliest


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop string or token id, unless it was the model's

    def finished(self) -> bool:
        return self.finish_reason is not None

    def followed_by(self, delta: Self) -> Self:
        return replace(
            delta,
            text=self.text + delta.text,
            token_ids=self.token_ids + delta.token_ids,
            logprobs=None if self.logprobs is None else self.logprobs + (delta.logprobs or []),
        )


@dataclass(frozen=True)
class RequestMetrics:
    """Times are in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None = None
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = False
    num_cached_tokens: int = 0
    metrics: RequestMetrics | None = None
    lora_request: AdapterChoice = None
    adapter_digest: str | None = None
    error: MultigraftError | None = None

    def followed_by(self, delta: Self) -> Self:
        samples = {sample.index: sample for sample in self.outputs}
        for new in delta.outputs:
            samples[new.index] = (
                samples[new.index].followed_by(new) if new.index in samples else new
            )
        return replace(
            delta,
            prompt_logprobs=self.prompt_logprobs or delta.prompt_logprobs,
            outputs=[samples[index] for index in sorted(samples)],
        )


@dataclass(frozen=True)
class Stats:
    num_running: int  # sequences in the batch
    num_waiting: int  # requests not yet started, and sequences that wait for room
    num_preemptions: int
    num_steps: int
    kv_blocks_used: int  # held by a request; the rest of the prefix cache counts as free
    kv_blocks_total: int
    adapter_bytes_used: int
