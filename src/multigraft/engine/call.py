"""One caller's prompts on their way through the engine."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from itertools import islice

from multigraft.adapter import StaleAdapterError
from multigraft.engine.door import Order, Ticket, Verdict
from multigraft.engine.engine import Engine
from multigraft.engine.lanes import Turn
from multigraft.engine.mailbox import Letter, Mailbox, wake
from multigraft.errors import (
    EngineClosedError,
    GenerationError,
    InvalidRequestError,
    MultigraftError,
)
from multigraft.lora.catalog import Held
from multigraft.outputs import CompletionOutput, RequestOutput
from multigraft.text.tokenizer import Tokenizer

# An adapter that is saved more often than the queue turns over would never be read in its turn.
_CHECKS_BEFORE_HOLDING = 2
_MAX_CHECKS = 6  # of an order whose adapter's files change even while they are read

Turns = list[tuple[int, Turn[Verdict]]]  # with each order's index


class Call:
    """Read it with `letters` or `aletters`. Leaving either one aborts what is left."""

    def __init__(
        self,
        engine: Engine,
        orders: Sequence[Order],
        *,
        streaming: bool,
        raises: bool = True,
        mailbox: Mailbox | None = None,
    ) -> None:
        self.tokenizers: dict[int, Tokenizer] = {}  # of each order, as of its latest check
        self._engine, self._orders = engine, orders
        self._streaming, self._raises = streaming, raises
        self._inbox, self._mailbox = engine.inbox, mailbox or Mailbox()
        self._unchecked = list(range(len(orders)))
        self._checked: OrderedDict[int, Ticket] = OrderedDict()
        self._num_checks: Counter[int] = Counter()
        self._num_unanswered = 0  # whose last letter has not been read
        self._aborted = False

    def check(self) -> None:
        """Check every order before any starts, so that a bad last one wastes no work."""
        for index, turn in self.begin_check():
            self._accept(index, turn.take())

    async def acheck(self, turns: Turns | None = None) -> None:
        """The same, off the event loop. `turns` are those that `begin_check` has left."""
        for index, turn in await asyncio.to_thread(self.begin_check) if turns is None else turns:
            self._accept(index, await turn.atake())

    def begin_check(self) -> Turns:
        """Check the orders that need not wait for the tokenizer, and return the others."""
        self._inbox.check_open()
        indices, self._unchecked, turns = self._unchecked, [], []
        holds = any(self._num_checks[index] >= _CHECKS_BEFORE_HOLDING for index in indices)
        results = self._engine.door.check((self._orders[index] for index in indices), holds)
        for index, result in zip(indices, results, strict=True):
            self._num_checks[index] += 1
            if isinstance(result, Turn):
                turns.append((index, result))
            else:
                self._accept(index, result)
        return turns

    def letters(self) -> Generator[Letter, None, None]:
        try:
            while self._has_more():
                if self._unchecked:
                    self.check()
                self._feed()
                yield from self._open(self._mailbox.take())
        finally:
            self.abort()

    async def aletters(self) -> AsyncGenerator[Letter, None]:
        try:
            while self._has_more():
                if self._unchecked:
                    await self.acheck()
                self._feed()
                for letter in self._open(await self._mailbox.atake()):
                    yield letter
        finally:
            self.abort()

    def poll(self) -> list[Letter]:
        """Start what can start, and return the letters that have come, without waiting."""
        letters: list[Letter] = []
        while True:
            if self._unchecked:
                self.check()
            self._feed()
            if self._mailbox.letters.empty():
                return letters
            letters += self._open(self._mailbox.take())

    def abort(self) -> None:
        """Safe from any thread. A reader then gets each unfinished output, marked as aborted."""
        self._aborted = True
        if self._num_unanswered:
            self._inbox.abort(self._mailbox)

    def fail(self, error: MultigraftError) -> None:
        """Have a call that raises do so now, whatever the engine does. For its reader's thread."""
        self._answer(0, error)
        wake([self._mailbox])

    def _accept(self, index: int, verdict: Verdict) -> None:
        if isinstance(verdict, Ticket):
            self._checked[index], self.tokenizers[index] = verdict, verdict.tokenizer
        elif self._raises:
            raise self._blamed(index, verdict)
        else:
            self._answer(index, verdict)

    def _blamed(self, index: int, error: MultigraftError) -> MultigraftError:
        if len(self._orders) > 1 and isinstance(error, InvalidRequestError | GenerationError):
            cause, error = error.__cause__, type(error)(f"{error} (the prompt at index {index})")
            error.__cause__ = cause
        return error

    def _has_more(self) -> bool:
        return bool(self._unchecked or self._checked or self._num_unanswered)

    def _feed(self) -> None:
        """Only enough to keep the batch full, so that a huge call leaves room for other callers."""
        if self._engine.inbox is not self._inbox:
            raise EngineClosedError("this call began before a fork; make it again in this process")
        room = max(2 * self._engine.config.max_num_seqs - self._num_unanswered, 0)
        tickets = {index: self._checked.pop(index) for index in list(islice(self._checked, room))}
        if tickets:
            self._num_unanswered += len(tickets)
            self._inbox.submit(tickets, self._mailbox, self._streaming)
            for ref in {ref for ticket in tickets.values() for ref, _ in ticket.request.adapters}:
                if isinstance(ref.version, Held):  # No name leads to it, so no unload would.
                    self._inbox.retire(ref)
            if self._aborted:
                self._inbox.abort(self._mailbox)

    def _answer(self, index: int, error: MultigraftError) -> None:
        order = self._orders[index]
        text = order.prompt if isinstance(order.prompt, str) else None
        samples = [CompletionOutput(0, finish_reason="error")]
        output = RequestOutput(
            order.request_id, text, [], None, samples, True, lora_request=order.adapter, error=error
        )
        self._num_unanswered += 1
        self._mailbox.letters.put((index, output))

    def _open(self, letters: list[Letter]) -> Iterable[Letter]:
        self._num_unanswered -= sum(output.finished for _, output in letters)
        for index, output in letters:
            if (
                isinstance(output.error, StaleAdapterError)
                and self._num_checks[index] < _MAX_CHECKS
            ):
                self._unchecked.append(index)
            elif output.error and self._raises:
                raise self._blamed(index, output.error)
            else:
                yield index, output
