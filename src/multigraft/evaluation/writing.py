"""Adapters that write: their loss, and their greedy answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.errors import InvalidRequestError
from multigraft.evaluation.answers import AnswerFile, AnswerReader
from multigraft.evaluation.checkpoints import Candidate
from multigraft.evaluation.examples import Example
from multigraft.evaluation.metrics import Scorer, add_metrics
from multigraft.evaluation.results import Metric, Result
from multigraft.evaluation.task import Task, by_prefix
from multigraft.evaluation.tokens import Format, Tokens, answers_digest, for_each, tokenize
from multigraft.lora.blend import ResolvedAdapters

_NO_TEXT = SamplingParams(temperature=0, detokenize=False)
_MIN_TOKENS, _MIN_TOKENS_TO_REASON = 256, 2048  # that an answer may have by default
_MAX_TOGETHER = 4  # adapters in memory


class Writing(Task[list[Tokens]]):
    """With `scorers`, it also generates."""

    def __init__(
        self,
        engine: Engine,
        examples: Sequence[Example],
        form: Format,
        scorers: Mapping[str, Scorer],
        max_tokens: int | None,
    ) -> None:
        super().__init__(engine, examples)
        if engine.config.logprobs_mode.endswith("logits"):
            raise InvalidRequestError("a loss needs logprobs; leave logprobs_mode at its default")
        self._form, self._scorers, self._max_tokens = form, scorers, max_tokens
        self._digests: dict[bytes, int] = {}
        self._has_templated_text = False  # whether a prompt and a completion became a chat
        if scorers:
            self._file, self.num_passes = AnswerFile(), 2
            # A decode step is cheap for each answer only if there are many.
            fitting = engine.config.max_num_seqs // len(examples)
            self.num_together = min(max(fitting, 1), _MAX_TOGETHER)

    def _prepare(self, adapter: str | None, resolved: ResolvedAdapters) -> list[Tokens]:
        engine, vocabulary, form = self.engine, resolved.vocabulary, self._form
        engine.require_generation(resolved)

        def read(example: Example) -> Tokens:
            tokens = tokenize(engine, adapter, vocabulary, example, form)
            if isinstance(example.prompt, str) and example.cell("completion") is not None:
                self._has_templated_text |= form.is_chat(example, vocabulary)
            if self._scorers:
                AnswerReader(vocabulary.tokenizer, example).reference()
            return tokens

        return for_each(self.examples, read)

    def run(self, candidates: Sequence[Candidate]) -> None:
        prepared = {}
        for candidate in candidates:
            with candidate.failing_alone():
                prepared[candidate] = self.prepare(candidate.source)
                self._score(candidate, prepared[candidate][0])
        if self._scorers:
            self._generate({each: own for each, own in prepared.items() if not each.result.error})

    def notes(self, results: Sequence[Result]) -> list[str]:
        notes, scored = [], [each for each in results if not each.error]
        if self._has_templated_text:
            notes.append(
                "Each prompt went through the chat template. For adapters that were trained on "
                "prompt and completion as one text, as in TRL's SFTTrainer, set raw (--raw)."
            )
        if odd := [each for each in scored if each.tokenization != scored[0].tokenization]:
            others = f" and {len(odd) - 1} more" if len(odd) > 1 else ""
            notes.append(
                f"The loss of {odd[0].adapter}{others} cannot be compared with that of "
                f"{scored[0].adapter or 'the base'}: another tokenizer or chat template gives the "
                "answers other tokens."
            )
        return notes

    def _score(self, candidate: Candidate, tokens: list[Tokens]) -> None:
        wanted = []
        for index in by_prefix([each.whole for each in tokens]):
            _, whole, first = tokens[index]
            request = self._request(index, whole[:-1], _NO_TEXT, candidate.source)
            wanted.append((candidate, index, replace(request, targets=whole[first:])))
        logprobs = np.zeros(len(tokens))
        for _, index, output in self._outputs(wanted):
            logprobs[index] = output.outputs[0].cumulative_logprob
        counts = np.array([len(each.whole) - each.first for each in tokens], np.float64)
        result, digests = candidate.result, self._digests
        result.metrics["loss"] = Metric(-logprobs / counts, counts, lower_is_better=True)
        result.tokenization = digests.setdefault(answers_digest(tokens), len(digests))

    def _generate(
        self, prepared: Mapping[Candidate, tuple[list[Tokens], ResolvedAdapters]]
    ) -> None:
        wanted, readers = [], {}
        for candidate, (tokens, resolved) in prepared.items():
            tokenizer = resolved.vocabulary.tokenizer
            own = readers[candidate] = [AnswerReader(tokenizer, each) for each in self.examples]
            least = _MIN_TOKENS_TO_REASON if own[0].may_reason else _MIN_TOKENS
            usual = max(least, *(2 * (len(each.whole) - each.first) for each in tokens))
            params = SamplingParams(temperature=0, max_tokens=self._max_tokens or usual)
            for index in by_prefix([each.prompt for each in tokens]):
                request = self._request(index, tokens[index].prompt, params, candidate.source)
                markers = own[index].formats.markers
                wanted.append((candidate, index, replace(request, markers=markers)))
            candidate.result.num_cut_off = 0
        answers = {candidate: [""] * len(self.examples) for candidate in prepared}
        for candidate, index, output in self._outputs(wanted):
            [sample], result = output.outputs, candidate.result
            reader = readers[candidate][index]
            answers[candidate][index] = reader.answer(sample.text, output.prompt_token_ids)
            result.num_cut_off = (result.num_cut_off or 0) + (sample.finish_reason == "length")
        for candidate, texts in answers.items():
            if not candidate.result.error:
                references = [reader.reference() for reader in readers[candidate]]
                add_metrics(candidate.result, self._scorers, texts, references, self.examples)
                candidate.result.answers = self._file.add(texts)
