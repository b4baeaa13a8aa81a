"""What callers get back, with vLLM's names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from multigraft.api.logprobs import Logprob as Logprob
from multigraft.api.logprobs import LogprobList
from multigraft.api.logprobs import Logprobs as Logprobs
from multigraft.api.lora_request import AdapterChoice
from multigraft.errors import MultigraftError


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop string or token id, unless it was the model's
    # With logprobs, where each token begins in the sample's text as it was before a stop cut it.
    text_offsets: list[int] = field(default_factory=list, repr=False)

    def finished(self) -> bool:
        return self.finish_reason is not None

    @classmethod
    def joined(cls, deltas: Sequence[Self]) -> Self:
        logprobs = LogprobList.joined(delta.logprobs or [] for delta in deltas)
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=list(chain.from_iterable(delta.token_ids for delta in deltas)),
            logprobs=None if deltas[0].logprobs is None else logprobs,
            text_offsets=list(chain.from_iterable(delta.text_offsets for delta in deltas)),
        )


@dataclass(frozen=True)
class RequestMetrics:
    """Times are in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


class Pooled(NamedTuple):
    task: str
    data: NDArray[np.float32]  # a vector, or a row for each token
    labels: tuple[str, ...]  # of a classifier's columns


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
    pooled: Pooled | None = field(default=None, repr=False)  # only for `PoolingParams`

    @classmethod
    def joined(cls, deltas: Sequence[Self]) -> Self:
        samples = defaultdict(list)
        for delta in deltas:
            for sample in delta.outputs:
                samples[sample.index].append(sample)
        return replace(
            deltas[-1],
            prompt_logprobs=next(filter(None, (delta.prompt_logprobs for delta in deltas)), None),
            outputs=[CompletionOutput.joined(samples[index]) for index in sorted(samples)],
        )


@dataclass(frozen=True)
class Stats:
    num_running: int  # sequences in the batch
    num_waiting: int  # requests not yet started, and sequences that wait for room
    num_preemptions: int
    num_steps: int
    # These two count the fullest pool of the cache: one table's blocks, or the state slots.
    kv_blocks_used: int  # held by a request; the rest of the prefix cache counts as free
    kv_blocks_total: int
    adapter_bytes_used: int
    num_drafts: int = 0  # that steps have verified
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_accepted_tokens_per_pos: tuple[int, ...] = ()  # as long as the longest draft
    num_adapter_loads: int = 0
    num_adapter_evictions: int = 0  # to make room for another
    num_crops_encoded: int = 0  # by the vision tower; an image is one crop or several
    # Crops that the prefix cache did not cover, and those that were cached or under way already.
    num_image_cache_queries: int = 0
    num_image_cache_hits: int = 0
    image_cache_bytes_used: int = 0
