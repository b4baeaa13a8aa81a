"""Turns one request's sampled tokens into the `RequestOutput`s that its caller reads."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

from multigraft.api.logprobs import LogprobList, PackedLogprobs
from multigraft.api.outputs import CompletionOutput, Pooled, RequestMetrics, RequestOutput
from multigraft.backends.interface import Scores
from multigraft.core.request import TextMatcher
from multigraft.engine.inputs import ProcessedRequest
from multigraft.engine.pooling.accumulator import Accumulator
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.engine.token_counts import TokenCounts
from multigraft.errors import MultigraftError
from multigraft.model.pooling.pooler import Floats, Head
from multigraft.text.detokenizer import Detokenizer, TextRules

_TAIL_TOKENS = 3  # hold any unfinished character at the end of a prompt


@dataclass(slots=True)
class _Sample:
    total_logprob: float | None
    detokenizer: Detokenizer | None = None  # made in a step, so that it fails only this request
    delta: CompletionOutput | None = None  # since the last output
    num_tokens: int = 0
    finished: bool = False
    text_matcher: TextMatcher | None = None  # if a stop may cut a constrained text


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
        self.is_compact = processed.raw.is_compact
        self._processed, self._params = processed, processed.params
        self._constraint = processed.request.rules.constraint
        self._min_tokens = processed.params.min_tokens
        self._streaming, self._on_output, self._counts = streaming, on_output, counts
        self._samples: dict[int, _Sample] = {}
        self._changed: list[int] = []  # the samples that have a delta
        self._tail: Sequence[int] | None = None  # which the samples share
        self._prompt_logprobs: LogprobList | None = None  # until an output takes them
        self._target_logprob, self._num_targets_left = 0.0, len(processed.request.targets)
        self._metrics = RequestMetrics(processed.raw.arrival_time)
        self._token_bytes: Callable[[int], bytes] | None = None  # which the logprobs share
        self._accumulator: Accumulator | None = None
        self._pooled: Pooled | None = None
        self._digest: str | None = None
        self._num_cached_tokens = 0
        self._error: MultigraftError | None = None

    def on_start(self, adapter_digest: str | None, num_cached_tokens: int) -> None:
        self._digest, self._num_cached_tokens = adapter_digest, num_cached_tokens
        self._counts.prompt += len(self._processed.request.prompt)
        self._counts.cached += num_cached_tokens
        self._metrics = replace(self._metrics, first_scheduled_time=time.time())
        if self._params.prompt_logprobs is not None:
            self._prompt_logprobs = LogprobList([None])

    def on_prompt_scores(self, scores: list[Scores]) -> None:
        if self._num_targets_left:
            self._num_targets_left -= len(scores)
            for each in scores:  # One order of addition keeps the sum's bits in any chunks.
                self._target_logprob += each.value
            if not self._num_targets_left:
                self._new_sample(0).total_logprob = self._target_logprob
                self._finish(0, "stop")
        elif positions := self._prompt_logprobs:
            tokens = self._processed.request.prompt[len(positions) : len(positions) + len(scores)]
            positions.extend(map(self._logprobs, tokens, scores))

    def on_hidden(self, hidden: Floats, head: Head) -> None:
        processed, rules = self._processed, cast("PoolingRules", self._processed.pooling)
        self._accumulator = self._accumulator or Accumulator(rules, processed.request)
        if (data := self._accumulator.add(hidden, head)) is not None:
            self._pooled, self._accumulator = Pooled(rules.task, data, rules.labels), None
            self._metrics = replace(self._metrics, first_token_time=time.time())
            self._finish(0, "stop")

    def on_token(
        self, sample: int, token: int, scores: Scores | None, finish_reason: str | None
    ) -> bool:
        if not (state := self._samples.get(sample)):
            if not self._samples:
                self._metrics = replace(self._metrics, first_token_time=time.time())
            state = self._new_sample(sample)
            state.detokenizer = self._detokenizer()
        delta = state.delta or self._new_delta(sample)
        state.num_tokens += 1
        self._counts.output += 1
        delta.token_ids.append(token)
        if scores and delta.logprobs is not None and state.total_logprob is not None:
            cast(LogprobList, delta.logprobs).append(self._logprobs(token, scores))
            delta.cumulative_logprob = state.total_logprob = state.total_logprob + scores.value
            if state.detokenizer:
                delta.text_offsets.append(state.detokenizer.offset(token))
        if finish_reason == "stop" and token in (self._params.stop_token_ids or ()):
            delta.stop_reason = token
        text, constraint = state.detokenizer, self._constraint
        if text and (
            finish_reason != "stop" or (self._params.include_stop_str_in_output and not constraint)
        ):
            piece = text.push(token, state.num_tokens > self._min_tokens)
            delta.text += piece
            if constraint and self._params.stop:
                state.text_matcher = state.text_matcher or constraint.text_matcher()
                state.text_matcher.push(piece)
            if text.stopped is not None:
                is_whole = not state.text_matcher or state.text_matcher.is_complete()
                finish_reason, delta.stop_reason = "stop" if is_whole else "length", text.stopped
        if finish_reason:
            self._finish(sample, finish_reason)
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
        deltas = []
        for index in sorted(self._changed):
            state = self._samples[index]
            deltas.append(cast("CompletionOutput", state.delta))
            state.delta = None
        self._changed, self.is_urgent = [], False
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        if prompt_logprobs and len(prompt_logprobs) < len(self._processed.request.prompt):
            del prompt_logprobs[1:]  # The request has ended within its prompt.
        raw = self._processed.raw
        return RequestOutput(
            raw.request_id,
            self._processed.text,
            cast("list[int]", self._processed.prompt_token_ids),
            prompt_logprobs,
            deltas,
            self.ended,
            self._num_cached_tokens,
            self._metrics,
            raw.adapter,
            self._digest,
            self._error,
            self._pooled,
        )

    def _new_sample(self, index: int) -> _Sample:
        state = self._samples[index] = _Sample(None if self._params.logprobs is None else 0.0)
        return state

    def _new_delta(self, index: int) -> CompletionOutput:
        state = self._samples[index]
        ids: Any = array("i") if self.is_compact else []
        logprobs = None if state.total_logprob is None else LogprobList()
        state.delta = CompletionOutput(
            index, "", ids, state.total_logprob, logprobs, text_offsets=ids[:]
        )
        self._changed.append(index)
        if self._streaming:
            self._on_output(self)
        return state.delta

    def _finish(self, index: int, reason: str) -> None:
        state = self._samples.get(index) or self._new_sample(index)
        delta = state.delta or self._new_delta(index)
        state.finished, delta.finish_reason = True, reason
        if state.detokenizer:
            delta.text += state.detokenizer.flush()
        state.detokenizer = state.text_matcher = None

    def _detokenizer(self) -> Detokenizer | None:
        if not (rules := self._processed.text_rules):
            return None
        if self._tail is None:
            self._tail = self._find_tail(rules)
        return Detokenizer(rules, self._tail)

    def _find_tail(self, rules: TextRules) -> Sequence[int]:
        """The last tokens that give text. Finding them may take a pass over the whole prompt."""
        request = self._processed.request
        # A grammar counts a leading space, which some tokenizers drop unless text precedes it.
        if self._constraint:
            return self.tokenizer.encode("a", False)
        shown = (token for token in reversed(request.prompt) if token not in rules.skipped_ids)
        return [*islice(filter(rules.token_bytes.within_text, shown), _TAIL_TOKENS)][::-1]

    def _logprobs(self, token: int, scores: Scores) -> PackedLogprobs:
        if self._params.detokenize and not self._token_bytes:
            self._token_bytes = self.tokenizer.token_bytes.within_text
        return PackedLogprobs(token, scores, self._token_bytes)
