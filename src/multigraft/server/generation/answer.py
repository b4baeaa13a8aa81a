"""The base class of a chat protocol that has one answer, made of blocks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.api.sampling_params import SamplingParams
from multigraft.server.generation.builder import GenerationBuilder, Object
from multigraft.server.generation.turn import AnswerReader, ChatTurn
from multigraft.text.tool_calls.events import Event
from multigraft.text.vocabulary import Vocabulary


class AnswerBuilder(GenerationBuilder):
    """A protocol translates its body into a `ChatTurn`, and the turn's events into its own."""

    def __init__(self, turn: ChatTurn, model: str) -> None:
        super().__init__(turn.body, model, [turn.chat])
        self.turn = turn
        self.reader: AnswerReader  # from the first output on
        self.last: CompletionOutput  # the latest, whose reasons are the answer's at its end
        self._texts: list[str] = []

    @abstractmethod
    def opening(self) -> Iterator[Object]:
        """A stream's first events. The prompt's tokens have been counted."""

    @abstractmethod
    def translate(self, event: Event) -> Iterator[Object]: ...

    @abstractmethod
    def answer(self, events: Sequence[Event]) -> Object:
        """The whole response."""

    def checked_params(self, vocabulary: Vocabulary) -> SamplingParams:
        return self.turn.checked_params(vocabulary)

    @property
    def markers(self) -> frozenset[str]:
        return self.turn.markers

    def constraint_field(self) -> str:
        return self.turn.constraint_field()

    def chunks(self, prompt: int, delta: RequestOutput) -> Iterator[Object]:
        if self._take(delta):
            yield from self.opening()
        for sample in delta.outputs:
            for event in self.reader.push(sample.text, sample.finished()):
                yield from self.translate(event)

    def collect(self, prompt: int, delta: RequestOutput) -> None:
        self._take(delta)
        self._texts += (sample.text for sample in delta.outputs)

    def whole(self) -> Object:
        return self.answer(self.reader.whole("".join(self._texts)))

    def _take(self, delta: RequestOutput) -> bool:
        if is_first := self.begin(0, delta):
            self.reader = self.turn.reader(delta.prompt or "")
        for self.last in delta.outputs:
            self.num_output_tokens += len(self.last.token_ids)
        return is_first
