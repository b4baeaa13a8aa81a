"""Long texts take turns at the tokenizer, and short ones do not wait for them."""

import asyncio
import threading

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.text.tokenizer import Tokenizer
from tests.engine.rig import PATIENCE_SECONDS, Rig, greedy, tokens, until

# In few characters and many bytes, so that their length alone does not refuse them.
LONG, HUGE = "🦜" * (4 << 10) + "!", "🦜" * (64 << 10) + "!"


@pytest.mark.parametrize(("text", "at_once"), [(LONG, 4), (HUGE, 1)], ids=["long", "huge"])
def test_a_crowd_of_long_texts_holds_up_no_short_one(tiny_model, monkeypatch, text, at_once):
    real, entered, released = Tokenizer.encode, [], threading.Event()

    def encode(self, given, *options, **named):
        if given is text:
            entered.append(given)
            released.wait(PATIENCE_SECONDS)
        return real(self, given, *options, **named)

    async def crowd():
        """More than an event loop has worker threads."""
        leaving = [asyncio.create_task(rig.llm.agenerate(text)) for _ in range(40)]
        await asyncio.to_thread(until, lambda: len(entered) >= at_once)
        blocking = asyncio.create_task(asyncio.to_thread(rig.generate, text))
        assert tokens((await rig.llm.agenerate("Hi", greedy()))[0]) == wanted
        assert len(entered) == at_once
        for task in leaving:
            task.cancel()
        await asyncio.wait(leaving)
        released.set()
        with pytest.raises(InvalidRequestError, match=r"tokens.*max_model_len"):
            await blocking

    monkeypatch.setattr(Tokenizer, "encode", encode)
    before = set(threading.enumerate())
    with Rig(tiny_model) as rig:
        wanted = rig.answer("Hi")
        asyncio.run(crowd())
        assert len(entered) == at_once + 1
    # Another engine in this process may have started a thread for its sweeps.
    until(
        lambda: {each.name for each in {*threading.enumerate()} - before} <= {"multigraft-loader"}
    )
