"""`/generate`, the route of vLLM's first server. Each text starts with the prompt."""

from collections.abc import Iterator

from multigraft.api.outputs import RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.builder import GenerationBuilder, Object
from multigraft.server.openai.bodies import GenerationBody
from multigraft.text.vocabulary import Vocabulary

MAX_ECHOED_CHARS = 2**23


class GenerateBody(GenerationBody):
    prompt: str
    max_tokens: int | None = 16


class GenerateBuilder(GenerationBuilder):
    id_prefix = "gen-"
    body: GenerateBody

    def __init__(self, body: GenerateBody, model: str) -> None:
        if (size := len(body.prompt) * (body.n or 1)) > MAX_ECHOED_CHARS:
            raise InvalidRequestError(
                f"n copies of the prompt have {size:,} characters, and a response may have "
                f"{MAX_ECHOED_CHARS:,}; lower n"
            )
        super().__init__(body, model, [body.prompt])
        self._texts = [""] * (body.n or 1)

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        return self.body.params({}, max_tokens=self.body.max_tokens, prompt_logprobs=None)

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        """Each line has all of the texts so far."""
        self.collect(prompt, delta)
        yield self.whole()

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        for sample in delta.outputs:
            self._texts[sample.index] += sample.text

    def whole(self) -> Object:
        return {"text": (self.body.prompt + text for text in self._texts)}
