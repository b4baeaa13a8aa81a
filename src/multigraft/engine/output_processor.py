"""Turns one request's sampled tokens into the `RequestOutput`s that its caller reads."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from multigraft.api.outputs import (
    CompletionOutput,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from multigraft.backends.interface import Scores
from multigraft.engine.inputs import ProcessedRequest
from multigraft.engine.token_counts import TokenCounts
from multigraft.errors import MultigraftError
from multigraft.text.detokenizer import Detokenizer


@dataclass
class _Sample:
    total_logprob: float | None
    detokenizer: Detokenizer | None = None  # made in a step, so that it fails only this request
    num_tokens: int = 0
    finished: bool = False
    pieces: list[str] = field(default_factory=list)  # kept if a stop may cut a constrained text


class OutputProcessor:
    """This runs on the engine thread, because a stop string must end a sample in the same step."""

    def __init__(
        self,
        processed: ProcessedRequest,
        streaming: bool,
        on_output: Callable[["OutputProcessor"], None],
        counts: TokenCounts,
    ):
        self.ended = False
        self.is_urgent = True  # whether the next output has a first token or an end
        self.tokenizer, self.prompt_text = processed.tokenizer, processed.text or ""
        self._processed, self._params = processed, processed.params
        self._streaming, self._on_output, self._counts = streaming, on_output, counts
        self._samples: dict[int, _Sample] = {}
        self._deltas: dict[int, CompletionOutput] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self._metrics = RequestMetrics(processed.raw.arrival_time)
        self._digest: str | None = None
        self._num_cached_tokens = 0
        self._error: MultigraftError | None = None

    def on_start(self, adapter_digest: str | None, num_cached_tokens: int) -> None:
        self._digest, self._num_cached_tokens = adapter_digest, num_cached_tokens
        self._counts.prompt += len(self._processed.request.prompt)
        self._counts.cached += num_cached_tokens
        self._metrics = replace(self._metrics, first_scheduled_time=time.time())
        if self._params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]

    def on_prompt_scores(self, scores: list[Scores]) -> None:
        self._prompt_logprobs = [
            None,
            *map(self._logprobs, self._processed.request.prompt[1:], scores),
        ]

    def on_token(
        self, sample: int, token: int, scores: Scores | None, finish_reason: str | None
    ) -> bool:
        if self._metrics.first_token_time is None:
            self._metrics = replace(self._metrics, first_token_time=time.time())
        state, delta = self._sample(sample)
        state.detokenizer = state.detokenizer or self._detokenizer()
        state.num_tokens += 1
        self._counts.output += 1
        delta.token_ids.append(token)
        if scores and delta.logprobs is not None and state.total_logprob is not None:
            delta.logprobs.append(self._logprobs(token, scores))
            delta.cumulative_logprob = state.total_logprob = state.total_logprob + scores.value
            if state.detokenizer:
                delta.text_offsets.append(state.detokenizer.offset(token))
        if finish_reason == "stop" and token in (self._params.stop_token_ids or ()):
            delta.stop_reason = token
        text, constraint = state.detokenizer, self._processed.request.rules.constraint
        if text and (
            finish_reason != "stop" or (self._params.include_stop_str_in_output and not constraint)
        ):
            piece = text.push(token, check_stop=state.num_tokens > self._params.min_tokens)
            delta.text += piece
            if constraint and self._params.stop:
                state.pieces.append(piece)
            if text.stopped is not None:
                is_whole = not constraint or constraint.accepts("".join(state.pieces))
                finish_reason, delta.stop_reason = "stop" if is_whole else "length", text.stopped
        if finish_reason:
            self._finish(sample, finish_reason)
        if self._streaming:
            self._on_output(self)
        return state.finished

    def on_end(self, error: MultigraftError | None) -> None:
        self.ended, self.is_urgent, self._error = True, True, error
        self._metrics = replace(self._metrics, finished_time=time.time())
        for sample in range(self._params.n):
            if sample not in self._samples or not self._samples[sample].finished:
                self._finish(sample, "error" if error else "abort")
        self._on_output(self)

    def take_output(self) -> RequestOutput:
        """The request's output since the last call."""
        deltas, self._deltas, self.is_urgent = self._deltas, {}, False
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        raw = self._processed.raw
        return RequestOutput(
            raw.request_id,
            self._processed.text,
            self._processed.prompt_token_ids,
            prompt_logprobs,
            [deltas[sample] for sample in sorted(deltas)],
            self.ended,
            self._num_cached_tokens,
            self._metrics,
            raw.adapter,
            self._digest,
            self._error,
        )

    def _sample(self, index: int) -> tuple[_Sample, CompletionOutput]:
        scored = self._params.logprobs is not None
        if index not in self._samples:
            self._samples[index] = _Sample(0.0 if scored else None)
        state = self._samples[index]
        if index not in self._deltas:
            self._deltas[index] = CompletionOutput(
                index, cumulative_logprob=state.total_logprob, logprobs=[] if scored else None
            )
        return state, self._deltas[index]

    def _finish(self, index: int, reason: str) -> None:
        state, delta = self._sample(index)
        state.finished, delta.finish_reason = True, reason
        if state.detokenizer:
            delta.text += state.detokenizer.flush()

    def _detokenizer(self) -> Detokenizer | None:
        processed, request = self._processed, self._processed.request
        if not processed.text_rules:
            return None
        # A grammar counts a leading space, which some tokenizers drop unless text precedes it.
        before = (
            processed.tokenizer.encode("a", False) if request.rules.constraint else request.prompt
        )
        return Detokenizer(processed.text_rules, before)

    def _logprobs(self, token: int, scores: Scores) -> Logprobs:
        text = self._processed.tokenizer.token_text if self._params.detokenize else lambda _: None
        result = {token: Logprob(scores.value, scores.rank, text(token))}
        for rank, (other, value) in enumerate(
            zip(scores.top_tokens, scores.top_values, strict=True), 1
        ):
            result[other] = Logprob(value, rank, text(other))
        return result
