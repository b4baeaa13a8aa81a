"""What evaluations of text and of labels share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Generic, TypeVar

from multigraft.api.outputs import RequestOutput
from multigraft.engine.engine import Engine
from multigraft.engine.inputs import RawRequest
from multigraft.errors import AdapterError, EngineClosedError, InvalidRequestError
from multigraft.evaluation.checkpoints import Candidate
from multigraft.evaluation.examples import Example
from multigraft.evaluation.results import Result
from multigraft.evaluation.tokens import as_prompt
from multigraft.lora.blend import ResolvedAdapters
from multigraft.utils.deferred import run

T = TypeVar("T")


class Task(Generic[T]):
    """`T` is the examples as the adapters with one tokenizer and template read them."""

    num_passes = num_together = 1

    def __init__(self, engine: Engine, examples: Sequence[Example]) -> None:
        self.engine, self.examples = engine, examples
        self.on_output: Callable[[], object] = lambda: None
        self._prepared: dict[Hashable, T | InvalidRequestError] = {}

    def prepare(self, adapter: str | None) -> tuple[T, ResolvedAdapters]:
        """Check the adapter and every example. No weights are read."""
        resolved = run(self.engine.resolve_adapters(adapter))
        tokenizer, pooler = resolved.vocabulary.tokenizer, self.engine.pooler(resolved)
        settings = [ref.image_settings for ref, _ in resolved.blend if ref.image_settings]
        parts = tokenizer.chat_template, tokenizer.special_tokens, tokenizer.frames, settings
        key = tokenizer.fingerprint, repr(parts), pooler
        if key not in self._prepared:
            try:
                self._prepared[key] = self._prepare(adapter, resolved)
            except AdapterError:
                raise
            except InvalidRequestError as error:
                self._prepared[key] = error
        if isinstance(prepared := self._prepared[key], InvalidRequestError):
            raise prepared
        return prepared, resolved

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Fill in the results of adapters that are loaded. A failure goes into its own."""
        raise NotImplementedError

    def notes(self, results: Sequence[Result]) -> list[str]:
        return []

    def _prepare(self, adapter: str | None, resolved: ResolvedAdapters) -> T:
        raise NotImplementedError

    def _request(self, index: int, tokens: Sequence[int], params: Any, adapter: Any) -> RawRequest:
        prompt = as_prompt(self.examples[index], tokens)
        [request] = self.engine.new_requests([(prompt, params, adapter)])
        return replace(request, is_compact=True, is_transient=True)

    def _outputs(
        self, wanted: Sequence[tuple[Candidate, int, RawRequest]]
    ) -> Iterator[tuple[Candidate, int, RequestOutput]]:
        """`wanted` has the index of each request's example."""
        alive = {candidate for candidate, _, _ in wanted}
        handle = self.engine.generate([each[2] for each in wanted], streaming=False, raises=False)
        with closing(handle.outputs()) as outputs:
            for number, output in outputs:
                candidate, index, _ = wanted[number]
                if isinstance(output.error, EngineClosedError):
                    raise output.error
                if candidate in alive and output.error:
                    candidate.result.error = f"{output.error} ({self.examples[index].place})"
                    alive.remove(candidate)
                elif candidate in alive:
                    self.on_output()
                    yield candidate, index, output
                if not alive:
                    return


def by_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Neighbours share their prefixes, which is all that the cache keeps of transient requests."""
    return sorted(range(len(prompts)), key=lambda index: bytes(prompts[index]))
