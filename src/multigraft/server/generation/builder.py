"""The base class that turns the engine's outputs into a route's JSON."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from multigraft.api.outputs import RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.inputs import ProcessedRequest, Prompt
from multigraft.errors import MultigraftError
from multigraft.server.billing import Bill
from multigraft.server.openai.bodies import GenerationBody
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary

Object = dict[str, Any]

_CONSTRAINT = re.compile(r"^structured_outputs(\.(json_object|json|regex|choice|grammar))?(?= )")


class ResponseBuilder(ABC):
    """One request: what it asks of the engine, and how outputs become its response.

    Logprobs can run to millions, so a response holds iterators, which `json_pieces` writes out.
    """

    id_prefix: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, prompts: Sequence[Prompt]) -> None:
        self.body, self.model, self.prompts = body, model, prompts
        self.arrival_time = time.time()  # which the response moves back to that of the headers
        self.id = self.id_prefix + uuid.uuid4().hex
        self.bill = Bill(self.id, model[:255])
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0
        self.params: SamplingParams  # set from `checked_params`, off the event loop
        self.tokenizers: Mapping[int, Tokenizer] = {}  # by prompt, once they are checked
        self.created = int(time.time())
        self.digest: str | None = None
        self._begun_prompts: set[int] = set()

    @abstractmethod
    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams: ...

    @abstractmethod
    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        """The events of a stream for one output."""

    def last_chunks(self) -> Iterator[Object]:
        return iter(())

    def error_chunks(self, event: Object) -> Iterator[Object]:
        """The events that end a stream which has failed, given its protocol's error event."""
        yield event

    @abstractmethod
    def collect(self, prompt: int, delta: RequestOutput) -> None:
        """Keep an output for `whole`."""

    @abstractmethod
    def whole(self) -> Object: ...

    @property
    def markers(self) -> frozenset[str]:
        """The markers that the output is parsed for, which stay in its text even if special."""
        return frozenset()

    def prepare(self, processed: ProcessedRequest) -> None:  # noqa: B027
        """Do a prompt's slow work for the response. This runs on a worker thread."""

    def constraint_field(self) -> str:
        """The field of the body from which the output's constraint comes."""
        return next(iter(self.body.constraints()), "structured_outputs")

    def reword(self, error: Exception) -> None:
        """Name the field that the client sent, where the engine says `structured_outputs`."""
        if isinstance(error, MultigraftError) and _CONSTRAINT.match(str(error)):
            field = self.constraint_field()
            if field != "structured_outputs":
                error.args = (_CONSTRAINT.sub(field, str(error)),)

    def begin(self, prompt: int, output: RequestOutput) -> bool:
        """Count a prompt at its first output, and return whether this is that one."""
        if prompt in self._begun_prompts:
            return False
        self._begun_prompts.add(prompt)
        self.digest = output.adapter_digest
        self.num_prompt_tokens += len(output.prompt_token_ids)
        self.num_cached_tokens += output.num_cached_tokens
        return True
