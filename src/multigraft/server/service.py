"""Takes an answer through the engine, within the bound on the queue."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from multigraft.engine.call import Call
from multigraft.engine.door import Order
from multigraft.engine.engine import Engine
from multigraft.engine.mailbox import Letter
from multigraft.errors import OverloadedError
from multigraft.outputs import RequestOutput
from multigraft.server.answer import Answer, Object
from multigraft.server.bodies import ChatBody, CompletionBody
from multigraft.server.chat import ChatCompletion
from multigraft.server.completions import Completion
from multigraft.server.metrics import Metrics
from multigraft.server.models import Models
from multigraft.server.settings import Settings


class Service:
    """It belongs to one event loop."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings = engine, settings
        self.models = Models(engine, settings)
        self.metrics = Metrics(engine, self.models.base_names[0])
        self._is_closing = False
        self._num_prompts = 0  # waiting or running

    def check_health(self) -> None:
        self.engine.check_health()
        if self._is_closing:
            raise OverloadedError("the server is closing")

    def refuse_more(self) -> None:
        self._is_closing = True

    def answer(self, body: CompletionBody | ChatBody) -> Answer:
        model = body.model or self.models.base_names[0]
        if isinstance(body, CompletionBody):
            return Completion(body, model, self.engine.door)
        return ChatCompletion(body, model, self.engine.door, self.settings)

    async def whole(self, answer: Answer) -> Object:
        deltas: list[list[RequestOutput]] = [[] for _ in answer.prompts]
        async with aclosing(self.deltas(answer)) as letters:
            async for prompt, delta in letters:
                deltas[prompt].append(delta)
        return answer.whole([RequestOutput.joined(each) for each in deltas])

    async def deltas(self, answer: Answer) -> AsyncGenerator[Letter, None]:
        self.check_health()
        count, limit = len(answer.prompts), self.settings.max_num_queued_reqs
        if self._num_prompts and self._num_prompts + count > limit:
            raise OverloadedError(
                f"{self._num_prompts:,} prompts are waiting or running, and "
                f"--max-num-queued-reqs is {limit:,}; try again later"
            )
        self._num_prompts += count
        try:
            call = await asyncio.to_thread(self._checked_call, answer)
            adapters = [*(answer.body.lora_weights or {answer.model} - {*self.models.base_names})]
            with self.metrics.watching(adapters) as observe:
                async with aclosing(call.aletters()) as letters:
                    async for letter in letters:
                        observe(*letter)
                        yield letter
        finally:
            self._num_prompts -= count

    def _checked_call(self, answer: Answer) -> Call:
        body = answer.body
        adapter, encoding = self.models.choose(body.model, body.lora_weights), body.encoding()
        orders = [
            Order(f"{answer.id}-{index}", prompt, answer.params, adapter, encoding)
            for index, prompt in enumerate(answer.prompts)
        ]
        call = Call(self.engine, orders, streaming=True)
        call.check()
        return call
