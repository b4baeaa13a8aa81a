"""`/v1/completions`"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from multigraft.engine.door import Door
from multigraft.errors import InvalidRequestError
from multigraft.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from multigraft.server.answer import Answer, Object, finite
from multigraft.server.bodies import MAX_CHOICES, MAX_PROMPTS, CompletionBody


class Completion(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: str, door: Door) -> None:
        given: Any = body.prompt
        prompts = (
            given if given and isinstance(given, list) and not _is_token(given[0]) else [given]
        )
        if len(prompts) > MAX_PROMPTS or len(prompts) * (body.n or 1) > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompt holds {len(prompts):,} prompts with n={body.n or 1}; a request may have "
                f"{MAX_PROMPTS:,} prompts and {MAX_CHOICES:,} choices"
            )
        self._only_echoes = bool(body.echo) and body.max_tokens == 0
        scores_prompt = body.echo and body.prompt_logprobs is None
        params = body.params(
            door.model.generation_defaults,
            max_tokens=1 if self._only_echoes else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
        )
        super().__init__(body, model, prompts, params)
        self._door = door
        self._prompt_logprobs: dict[str, list[Logprobs | None]] = {}  # for a later sample's echo
        self._offsets: Counter[int] = Counter()

    def counted(self, sample: CompletionOutput) -> CompletionOutput:
        if not self._only_echoes:
            return sample
        nothing: list[Logprobs] | None = None if sample.logprobs is None else []
        return replace(sample, text="", token_ids=[], logprobs=nothing, finish_reason="length")

    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        text, tokens = sample.text, sample.token_ids
        positions: list[Logprobs | None] = [*(sample.logprobs or ())]
        if output.prompt_logprobs:
            self._prompt_logprobs[output.request_id] = output.prompt_logprobs
        if is_first and self.body.echo:
            prompt = output.prompt_token_ids
            whole = output.prompt is not None and self.body.truncate_prompt_tokens is None
            text = (output.prompt or "" if whole else self._door.tokenizer.decode(prompt)) + text
            tokens = prompt + tokens
            positions = self._prompt_logprobs.get(output.request_id, []) + positions
        scored = sample.logprobs is not None
        choice = {
            "index": index,
            "text": text,
            "logprobs": self._logprobs(index, tokens, positions) if scored else None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = sample.token_ids
        yield choice | self.prompt_fields(output) if is_first else choice

    def _logprobs(
        self, index: int, tokens: Sequence[int], positions: Sequence[Logprobs | None]
    ) -> Object:
        names, values, tops, offsets = [], [], [], []
        for token, position in zip(tokens, positions, strict=True):
            unscored = Logprob(0.0, None, self._door.tokenizer.token_text(token))
            entry = position[token] if position else unscored
            names.append(self.token_name(token, entry))
            values.append(finite(entry) if position else None)
            tops.append(position and self._top(position))
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry.decoded_token or "")
        return {
            "tokens": names,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _top(self, position: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, entry in position.items():
            top.setdefault(self.token_name(token, entry), finite(entry))
        return top


def _is_token(value: object) -> bool:
    return isinstance(value, int)
