"""The base class that turns the engine's outputs into a route's JSON."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from multigraft.api.logprobs import PackedLogprobs, packed
from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.inputs import ProcessedRequest, Prompt
from multigraft.errors import MultigraftError
from multigraft.server.billing import Bill
from multigraft.server.openai.bodies import GenerationBody
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary

Object = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_CONSTRAINT = re.compile(r"^structured_outputs(\.(json_object|json|regex|choice|grammar))?(?= )")


class ResponseBuilder(ABC):
    """One request: what it asks of the engine, and how outputs become its response.

    Logprobs can run to millions, so a response holds iterators, which `json_pieces` writes out.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, prompts: Sequence[Prompt]) -> None:
        self.body, self.model, self.prompts = body, model, prompts
        self.arrival_time = time.time()  # which the response moves back to that of the headers
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.bill = Bill(self.id, model[:255])
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0
        self.params: SamplingParams  # set from `checked_params`, off the event loop
        self.tokenizers: Mapping[int, Tokenizer] = {}  # by prompt, once they are checked
        self._created = int(time.time())
        self._digest: str | None = None
        self._begun_prompts: set[int] = set()
        self._begun_choices: set[int] = set()
        self._collected: dict[int, RequestOutput] = {}  # by prompt, with the samples set apart
        self._samples: dict[int, dict[int, CompletionOutput]] = {}

    @property
    def markers(self) -> frozenset[str]:
        """The markers that the output is parsed for, which stay in its text even if special."""
        return frozenset()

    def prepare(self, processed: ProcessedRequest) -> None:  # noqa: B027
        """Do a prompt's slow work for the response. This runs on a worker thread."""

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        options = self.body.stream_options
        fields = self.top_fields(delta) if self._begin(prompt, delta) else {}
        for sample in map(self.counted, delta.outputs):
            self.num_output_tokens += len(sample.token_ids)
            for choice in self._choices(prompt, delta, sample):
                chunk = self._frame(self.chunk_object, [choice]) | fields
                if options and options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield chunk
                fields = {}

    def last_chunks(self) -> Iterator[Object]:
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._frame(self.chunk_object, []) | {"usage": self._usage()}

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        """Keep a delta for `whole`. Its arrays join those of the deltas before it."""
        deltas, delta.outputs = delta.outputs, []
        if self._begin(prompt, delta):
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
            choice
            for prompt, output in sorted(self._collected.items())
            for index in sorted(self._samples[prompt])
            for choice in self._choices(prompt, output, self._samples[prompt].pop(index))
        )
        frame = self._frame(self.whole_object, choices)
        return frame | self.top_fields(self._collected[0]) | {"usage": self._usage()}

    @abstractmethod
    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams: ...

    @abstractmethod
    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        """Yield a whole choice, or its deltas in a stream."""

    def prompt_fields(self, prompt: int, output: RequestOutput) -> Object:
        """What vLLM adds about a prompt, if the request asks for it."""
        fields: Object = {}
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
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return tokenizer.token_text(token)

    def counted(self, sample: CompletionOutput) -> CompletionOutput:
        """The part of a sample that the client gets."""
        return sample

    def constraint_field(self) -> str:
        """The field of the body from which the output's constraint comes."""
        return next(iter(self.body.constraints()), "structured_outputs")

    def reword(self, error: Exception) -> None:
        """Name the field that the client sent, where the engine says `structured_outputs`."""
        if isinstance(error, MultigraftError) and _CONSTRAINT.match(str(error)):
            field = self.constraint_field()
            if field != "structured_outputs":
                error.args = (_CONSTRAINT.sub(field, str(error)),)

    def _begin(self, prompt: int, output: RequestOutput) -> bool:
        """Count a prompt at its first output, and return whether this is that one."""
        if prompt in self._begun_prompts:
            return False
        self._begun_prompts.add(prompt)
        self._digest = output.adapter_digest
        self.num_prompt_tokens += len(output.prompt_token_ids)
        self.num_cached_tokens += output.num_cached_tokens
        return True

    def _choices(
        self, prompt: int, output: RequestOutput, sample: CompletionOutput
    ) -> Iterator[Object]:
        index = prompt * self.params.n + sample.index
        is_first = index not in self._begun_choices
        self._begun_choices.add(index)
        return self.choices(index, output, sample, is_first)

    def _frame(self, kind: str, choices: Iterable[Object]) -> Object:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self.model,
            "system_fingerprint": self._digest,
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


def _entries(tokenizer: Tokenizer, position: PackedLogprobs | None) -> Object | None:
    if position is None:
        return None
    text = tokenizer.token_text
    return {
        str(token): {"logprob": finite(value), "rank": rank, "decoded_token": text(token)}
        for token, (value, rank) in position.scores().items()
    }
