"""One caller's requests on their way through the engine."""

import time
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from multigraft.api.outputs import CompletionOutput, RequestOutput
from multigraft.core.adapter import StaleAdapterError
from multigraft.engine.input_processor import InputProcessor
from multigraft.engine.inputs import ProcessedRequest, RawRequest
from multigraft.engine.loop_client import LoopClient
from multigraft.engine.output_queue import IndexedOutput, OutputQueue, wake
from multigraft.engine.shared_work import SharedWork
from multigraft.errors import (
    EngineClosedError,
    GenerationError,
    InvalidRequestError,
    MultigraftError,
    OverloadedError,
)
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils.deferred import Deferred, Wait, arun, run

if TYPE_CHECKING:
    from multigraft.media.pictures import Picture

# An adapter that is saved more often than the queue turns over would never be read in its turn.
# So a request that has found it rewritten this many times takes the weights along.
_REWRITES_BEFORE_HOLDING = 2
_SLICE_SECONDS = 0.02  # of processing, after which a caller that has left is noticed


class RequestHandle:
    """Read a handle with `outputs`, `aoutputs` or `poll`. Leaving a reader aborts the rest."""

    def __init__(
        self,
        requests: Sequence[RawRequest],
        input_processor: InputProcessor,
        current_loop: Callable[[], LoopClient],
        output_queue: OutputQueue,
        streaming: bool,
        raises: bool,
    ) -> None:
        self.tokenizers: dict[int, Tokenizer] = {}  # by request, once it has been processed
        self.on_processed: Callable[[ProcessedRequest], None] | None = None  # in `process`
        self.token_counts = output_queue.token_counts
        self._requests, self._input_processor = list(requests), input_processor
        self._current_loop, self._loop, self._queue = current_loop, current_loop(), output_queue
        self._streaming, self._raises = streaming, raises
        self._unprocessed = list(range(len(requests)))
        self._processed: OrderedDict[int, ProcessedRequest] = OrderedDict()
        self._num_rewrites: Counter[int] = Counter()
        self._pictures: dict[int, Sequence[Picture]] = {}  # by request, until its last output
        self._num_unfinished = 0  # whose last output has not been read
        self._aborted = False
        self._prompt_ids: dict[int, list[int]] = {}  # by request, until its last output
        self._ids: dict[int, int] = {}  # so that lists share one object for each id

    def process(self) -> Deferred[None]:
        """Process every request before any starts, so that a bad last one wastes no work."""
        self._loop.check_open()
        indices, self._unprocessed, shared = self._unprocessed, [], SharedWork()
        since = time.monotonic()
        for index in indices:
            if time.monotonic() - since > _SLICE_SECONDS:
                yield from _pause()
                since = time.monotonic()
            holds = self._num_rewrites[index] >= _REWRITES_BEFORE_HOLDING
            raw = self._requests[index]
            if pictures := self._pictures.pop(index, None):
                raw = replace(raw, pictures=pictures)
            try:
                each = yield from self._input_processor.process(raw, shared, holds)
            except (InvalidRequestError, OverloadedError) as error:
                failure = error.with_traceback(None)  # Its frames may hold millions of tokens.
            else:
                self._processed[index], self.tokenizers[index] = each, each.tokenizer
                if each.pictures:
                    self._pictures[index] = each.pictures
                if self.on_processed:
                    self.on_processed(each)
                continue
            if self._raises:
                raise self._blamed(index, failure)
            self._refuse(index, failure)
        # Only some are submitted at a time, so the most urgent must be among the first.
        by_priority = sorted(self._processed.items(), key=lambda item: item[1].request.priority)
        self._processed = OrderedDict(by_priority)

    def outputs(self) -> Generator[IndexedOutput, None, None]:
        try:
            while self._has_more():
                if self._unprocessed:
                    run(self.process())
                self._submit()
                yield from self._sort(self._queue.take())
        finally:
            self.abort()

    async def aoutputs(self) -> AsyncGenerator[IndexedOutput, None]:
        try:
            while self._has_more():
                if self._unprocessed:
                    await arun(self.process())
                self._submit()
                for output in self._sort(await self._queue.atake()):
                    yield output
        finally:
            self.abort()

    def poll(self) -> list[IndexedOutput]:
        """Start what can start, and return the outputs that have come, without waiting for more."""
        outputs: list[IndexedOutput] = []
        while True:
            if self._unprocessed:
                run(self.process())
            self._submit()
            if self._queue.items.empty():
                return outputs
            outputs += self._sort(self._queue.take())

    def abort(self) -> None:
        """Safe from any thread. A reader then gets each unfinished output, marked as aborted."""
        self._aborted = True
        if self._num_unfinished:
            self._loop.abort(self._queue)

    def fail(self, error: MultigraftError) -> None:
        """Make the reader raise now, whatever the engine does. Call it on the reader's thread."""
        self._refuse(0, error)
        wake([self._queue])

    def _blamed(self, index: int, error: MultigraftError) -> MultigraftError:
        if len(self._requests) > 1 and isinstance(error, InvalidRequestError | GenerationError):
            place = self._requests[index].place or f"the prompt at index {index}"
            cause, error = error.__cause__, type(error)(f"{error} ({place})")
            error.__cause__ = cause
        return error

    def _has_more(self) -> bool:
        return bool(self._unprocessed or self._processed or self._num_unfinished)

    def _submit(self) -> None:
        """Submit only enough to keep the batch full, so that a huge call leaves room for others."""
        if self._current_loop() is not self._loop:
            raise EngineClosedError("this call began before a fork; make it again in this process")
        room = max(2 * self._input_processor.config.max_num_seqs - self._num_unfinished, 0)
        ready = {index: self._processed.pop(index) for index in [*islice(self._processed, room)]}
        if ready:
            self._num_unfinished += len(ready)
            self._loop.submit(ready, self._queue, self._streaming)
            if self._aborted:
                self._loop.abort(self._queue)

    def _refuse(self, index: int, error: MultigraftError) -> None:
        raw = self._requests[index]
        text = raw.prompt if isinstance(raw.prompt, str) else None
        samples = [CompletionOutput(0, finish_reason="error")]
        output = RequestOutput(
            raw.request_id, text, [], None, samples, True, lora_request=raw.adapter, error=error
        )
        self._num_unfinished += 1
        self._queue.items.put((index, output))

    def _sort(self, outputs: list[IndexedOutput]) -> Iterable[IndexedOutput]:
        """A request whose adapter was rewritten while it waited is processed for the new files."""
        self._num_unfinished -= sum(output.finished for _, output in outputs)
        for index, output in outputs:
            if isinstance(output.error, StaleAdapterError):
                self._num_rewrites[index] += 1
                self._requests[index] = replace(self._requests[index], resolved=None)
                self._unprocessed.append(index)
            elif output.error and self._raises:
                raise self._blamed(index, output.error)
            else:
                if output.finished:
                    self._pictures.pop(index, None)
                if not self._requests[index].is_compact:
                    output.prompt_token_ids = self._listed(index, output)
                yield index, output

    def _listed(self, index: int, output: RequestOutput) -> list[int]:
        ids = output.prompt_token_ids
        listed = self._prompt_ids.pop(index, None) or [*map(self._ids.setdefault, ids, ids)]
        if not output.finished:
            self._prompt_ids[index] = listed
        return listed


def _pause() -> Deferred[None]:
    done: Future[None] = Future()
    done.set_result(None)
    yield Wait(done, None)
