"""What the responses of completions and of chats share: choices, and usage."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import ClassVar

from multigraft.api.logprobs import PackedLogprobs, packed
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.engine.inputs import Prompt
from multigraft.server.generation.builder import GenerationBuilder, Object
from multigraft.server.openai.bodies import GenerationBody
from multigraft.server.openai.flags import ChatOptions
from multigraft.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# vLLM sends null for a field with no value, and OpenAI's client has no attribute for a missing one.
NO_PROMPT_FIELDS: Object = {"prompt_token_ids": None, "prompt_logprobs": None}
_UNUSED: Object = {"kv_transfer_params": None}


class ChoicesBuilder(GenerationBuilder):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, body: GenerationBody, model: str, prompts: Sequence[Prompt], served: ChatOptions
    ) -> None:
        super().__init__(body, model, prompts)
        stream, is_forced = body.stream_options, served.enable_force_include_usage
        self._has_usage = is_forced or bool(stream and stream.include_usage)
        self._has_running_usage = is_forced or bool(stream and stream.continuous_usage_stats)
        as_ids = body.return_tokens_as_token_ids
        self.spells_ids = served.return_tokens_as_token_ids if as_ids is None else as_ids
        self._begun_choices: set[int] = set()
        self._collected: dict[int, RequestOutput] = {}  # by prompt, with the samples set apart
        self._samples: dict[int, dict[int, CompletionOutput]] = {}

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        fields = self.top_fields(delta) if self.begin(prompt, delta) else {}
        for sample in map(self.counted, delta.outputs):
            index = prompt * self.params.n + sample.index
            is_first = index not in self._begun_choices
            self._begun_choices.add(index)
            if is_first and (opening := self.opening(index)):
                yield self._chunk(opening) | fields
                fields = {}
            self.num_output_tokens += len(sample.token_ids)
            yield self._chunk(self.choice(index, delta, sample, is_first)) | fields
            fields = {}

    def last_chunks(self) -> Iterator[Object]:
        if self._has_usage:
            yield self._frame(self.chunk_object, []) | {"usage": self._usage()}

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        """Keep a delta for `whole`. Its arrays join those of the deltas before it."""
        deltas, delta.outputs = delta.outputs, []
        if self.begin(prompt, delta):
            self._collected[prompt], self._samples[prompt] = delta, {}
        for new in map(self.counted, deltas):
            self.num_output_tokens += len(new.token_ids)
            if (sample := self._samples[prompt].setdefault(new.index, new)) is not new:
                sample.text += new.text
                sample.token_ids += new.token_ids
                sample.text_offsets += new.text_offsets
                if sample.logprobs is not None:
                    sample.logprobs.extend(packed(new.logprobs or []))
                sample.finish_reason, sample.stop_reason = new.finish_reason, new.stop_reason

    def whole(self) -> Object:
        choices = (
            self.choice(
                prompt * self.params.n + each, output, self._samples[prompt].pop(each), True
            )
            for prompt, output in sorted(self._collected.items())
            for each in sorted(self._samples[prompt])
        )
        frame = self._frame(self.whole_object, choices)
        return frame | self.top_fields(self._collected[0]) | {"usage": self._usage()} | _UNUSED

    @abstractmethod
    def choice(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Object:
        """A whole choice, or its next delta in a stream."""

    def opening(self, index: int) -> Object | None:
        """What a stream has for a choice before its first token."""
        return None

    def prompt_fields(self, prompt: int, output: RequestOutput) -> Object:
        """What vLLM adds about a prompt, if the request asks for it."""
        fields = dict(NO_PROMPT_FIELDS)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None and output.prompt_logprobs:
            entries = partial(_entries, self.tokenizers[prompt])
            fields["prompt_logprobs"] = map(entries, packed(output.prompt_logprobs))
        return fields

    def top_fields(self, output: RequestOutput) -> Object:
        """The fields that a response, or its first chunk, has beside its choices."""
        return {}

    def token_name(self, tokenizer: Tokenizer, token: int) -> str:
        return _token_name(tokenizer, token, self.spells_ids)

    def counted(self, sample: CompletionOutput) -> CompletionOutput:
        """The part of a sample that the client gets."""
        return sample

    def _chunk(self, choice: Object) -> Object:
        chunk = self._frame(self.chunk_object, [choice])
        if self._has_usage:
            chunk["usage"] = self._usage() if self._has_running_usage else None
        return chunk

    def _frame(self, kind: str, choices: Iterable[Object]) -> Object:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.digest,
            "choices": choices,
        }

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_output_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
        }


def finite(logprob: float) -> float:
    return _LOWEST_LOGPROB if logprob < _LOWEST_LOGPROB else logprob


def token_logprobs(
    tokenizer: Tokenizer, count: int | None, spells_ids: bool, token: int, position: PackedLogprobs
) -> Object:
    """One position with its `count` likeliest tokens, as a chat and the Responses API give it."""

    def entry(token: int, value: float) -> Object:
        name, data = _token_name(tokenizer, token, spells_ids), tokenizer.token_bytes.within_text
        return {"token": name, "logprob": finite(value), "bytes": [*data(token)]}

    scores = position.scores()
    best = sorted(scores.items(), key=lambda item: item[1][1])[:count]
    top = [entry(other, value) for other, (value, _) in best]
    return entry(token, scores[token][0]) | {"top_logprobs": top}


def _token_name(tokenizer: Tokenizer, token: int, spells_ids: bool) -> str:
    return f"token_id:{token}" if spells_ids else tokenizer.token_text(token)


def _entries(tokenizer: Tokenizer, position: PackedLogprobs | None) -> Object | None:
    if position is None:
        return None
    text = tokenizer.token_text
    return {
        str(token): {"logprob": finite(value), "rank": rank, "decoded_token": text(token)}
        for token, (value, rank) in position.scores().items()
    }
