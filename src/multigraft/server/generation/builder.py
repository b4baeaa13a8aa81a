"""The base classes that turn the engine's outputs into a route's JSON."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from multigraft.api.outputs import RequestOutput
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import ProcessedRequest, Prompt, RawRequest
from multigraft.errors import MultigraftError
from multigraft.lora.blend import ResolvedAdapters
from multigraft.server.billing import Bill
from multigraft.server.openai.bodies import GenerationBody, RequestBody
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import Deferred

Object = dict[str, Any]

_CONSTRAINT = re.compile(r"^structured_outputs(\.(json_object|json|regex|choice|grammar))?(?= )")
_TRACED_PARAMS = ("temperature", "top_p", "max_tokens", "n")


class ResponseBuilder(ABC):
    """One request: what it asks of the engine, and how outputs become its response.

    Values can run to millions, so a response holds iterators, which `json_pieces` writes out.
    """

    id_prefix: ClassVar[str]

    def __init__(self, body: RequestBody, model: str, prompts: Sequence[Prompt]) -> None:
        self.body, self.model, self.prompts = body, model, prompts
        self.is_streamed, self.num_samples = False, len(prompts)
        self.arrival_time = time.time()  # which the response moves back to that of the headers
        self.id = self.id_prefix + uuid.uuid4().hex
        self.bill = Bill(self.id, model[:255])
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0
        self.params: SamplingParams | PoolingParams  # set by `check`, or before
        self.tokenizers: Mapping[int, Tokenizer] = {}  # by prompt, once they are checked
        self.created = int(time.time())
        self.digest: str | None = None
        self._begun_prompts: set[int] = set()

    def check(self, engine: Engine, resolved: ResolvedAdapters) -> None:  # noqa: B027
        """Fit the request to its adapters. This runs on a worker thread."""

    def planned(self, engine: Engine, requests: list[RawRequest]) -> Deferred[list[RawRequest]]:
        """What the engine is to run, given a request for each prompt."""
        yield from ()
        return requests

    def prepare(self, processed: ProcessedRequest) -> None:  # noqa: B027
        """Do a prompt's slow work for the response. This runs on a worker thread."""

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        """The events of a stream for one output."""
        return iter(())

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

    def reword(self, error: Exception) -> None:  # noqa: B027
        """Name the field that the client sent, where the engine has another name for it."""

    def begin(self, prompt: int, output: RequestOutput) -> bool:
        """Count a prompt at its first output, and return whether this is that one."""
        if prompt in self._begun_prompts:
            return False
        self._begun_prompts.add(prompt)
        self.digest = output.adapter_digest
        self.num_prompt_tokens += len(output.prompt_token_ids)
        self.num_cached_tokens += output.num_cached_tokens
        return True


class GenerationBuilder(ResponseBuilder):
    """A request for text."""

    body: GenerationBody
    params: SamplingParams

    def __init__(self, body: GenerationBody, model: str, prompts: Sequence[Prompt]) -> None:
        super().__init__(body, model, prompts)
        self.is_streamed, self.num_samples = bool(body.stream), len(prompts) * (body.n or 1)

    @abstractmethod
    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams: ...

    def check(self, engine: Engine, resolved: ResolvedAdapters) -> None:
        engine.require_generation(resolved)  # A classifier may have no chat template to render.
        self.params = self.checked_params(resolved.vocabulary)
        shown = {name: getattr(self.params, name) for name in _TRACED_PARAMS}
        self.bill.params = {name: value for name, value in shown.items() if value is not None}

    def constraint_field(self) -> str:
        """The field of the body from which the output's constraint comes."""
        return next(iter(self.body.constraints()), "structured_outputs")

    def reword(self, error: Exception) -> None:
        if isinstance(error, MultigraftError) and _CONSTRAINT.match(str(error)):
            field = self.constraint_field()
            if field != "structured_outputs":
                error.args = (_CONSTRAINT.sub(field, str(error)),)
