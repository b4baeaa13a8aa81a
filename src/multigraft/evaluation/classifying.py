"""Adapters that classify: their predicted labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from multigraft.api.pooling_params import PoolingParams
from multigraft.engine.inputs import Chat, RawRequest, TokenizeOptions
from multigraft.errors import InvalidRequestError
from multigraft.evaluation.checkpoints import Candidate
from multigraft.evaluation.examples import Example
from multigraft.evaluation.labels import expected_labels, label_metrics
from multigraft.evaluation.task import Task, by_prefix
from multigraft.evaluation.tokens import for_each
from multigraft.lora.blend import ResolvedAdapters
from multigraft.utils.deferred import run

_CLASSIFY, _UNCUT = PoolingParams(task="classify"), TokenizeOptions(truncate_to=0)


class Classifying(Task[list[Sequence[int]]]):
    def _prepare(self, adapter: str | None, resolved: ResolvedAdapters) -> list[Sequence[int]]:
        if (pooler := self.engine.pooler(resolved)).kind != "classify":
            raise InvalidRequestError("it is no classifier of texts; evaluate it apart from those")
        expected_labels(self.examples, pooler)
        tokens: list[Sequence[int]] = []

        def read(example: Example) -> None:
            prompt = example.prompt if isinstance(example.prompt, str) else Chat(example.messages)
            request = RawRequest("", prompt, _CLASSIFY, adapter, _UNCUT, resolved=resolved)
            handle = self.engine.generate([request], streaming=False)
            handle.on_processed = lambda processed: tokens.append(processed.prompt_token_ids)
            run(handle.process())

        for_each(self.examples, read)
        return tokens

    def run(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            with candidate.failing_alone():
                self._classify(candidate)

    def _classify(self, candidate: Candidate) -> None:
        tokens, resolved = self.prepare(candidate.source)
        wanted, pooler = [], self.engine.pooler(resolved)
        for index in by_prefix(tokens):
            request = self._request(index, tokens[index], _CLASSIFY, candidate.source)
            wanted.append((candidate, index, replace(request, tokenize=_UNCUT)))
        probabilities = np.zeros((len(tokens), pooler.width), np.float32)
        for _, index, output in self._outputs(wanted):
            assert output.pooled
            probabilities[index] = output.pooled.data
        predicted, result = pooler.predicted(probabilities), candidate.result
        result.metrics = label_metrics(expected_labels(self.examples, pooler), predicted)
        result.answers = [", ".join(compress(pooler.labels, row)) for row in predicted]
