"""The base class that turns the engine's outputs into a route's JSON."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from multigraft.api.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.inputs import Prompt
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

    Logprobs can run to millions, so a response holds them as functions for `to_json` to call.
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

    @property
    def markers(self) -> frozenset[str]:
        """The markers that the output is parsed for, which stay in its text even if special."""
        return frozenset()

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        options = self.body.stream_options
        for fields, choice in self._choices(prompt, delta):
            chunk = self._frame(self.chunk_object, [choice]) | fields
            if options and options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk

    def last_chunks(self) -> Iterator[Object]:
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._frame(self.chunk_object, []) | {"usage": self._usage()}

    def whole(self, outputs: Sequence[RequestOutput]) -> Object:
        pairs = [pair for each in enumerate(outputs) for pair in self._choices(*each)]
        frame = self._frame(self.whole_object, [choice for _, choice in pairs])
        return frame | pairs[0][0] | {"usage": self._usage()}

    @abstractmethod
    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams: ...

    @abstractmethod
    def choices(
        self, index: int, output: RequestOutput, sample: CompletionOutput, is_first: bool
    ) -> Iterator[Object]:
        """Yield a whole choice, or its deltas in a stream."""

    def prompt_fields(self, output: RequestOutput) -> Object:
        """What vLLM adds about a prompt, if the request asks for it."""
        fields: Object = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None and output.prompt_logprobs:
            fields["prompt_logprobs"] = [
                each and partial(_entries, each) for each in output.prompt_logprobs
            ]
        return fields

    def top_fields(self, output: RequestOutput) -> Object:
        """The fields that a response, or its first chunk, has beside its choices."""
        return {}

    def token_name(self, token: int, entry: Logprob) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return entry.decoded_token or ""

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

    def _choices(self, prompt: int, output: RequestOutput) -> Iterator[tuple[Object, Object]]:
        fields: Object = {}
        if prompt not in self._begun_prompts:
            self._begun_prompts.add(prompt)
            self._digest, fields = output.adapter_digest, self.top_fields(output)
            self.num_prompt_tokens += len(output.prompt_token_ids)
            self.num_cached_tokens += output.num_cached_tokens
        for sample in map(self.counted, output.outputs):
            index = prompt * self.params.n + sample.index
            is_first = index not in self._begun_choices
            self._begun_choices.add(index)
            self.num_output_tokens += len(sample.token_ids)
            for choice in self.choices(index, output, sample, is_first):
                yield fields, choice
                fields = {}

    def _frame(self, kind: str, choices: list[Object]) -> Object:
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


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)


def _entries(position: Logprobs) -> Object:
    return {
        str(token): {"logprob": finite(e), "rank": e.rank, "decoded_token": e.decoded_token}
        for token, e in position.items()
    }
