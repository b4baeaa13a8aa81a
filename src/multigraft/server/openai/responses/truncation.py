"""`truncation="auto"`: drops a conversation's first turns until its prompt fits the context."""

from dataclasses import replace
from itertools import accumulate

from multigraft.api.lora_request import AdapterChoice
from multigraft.core.request import Tenant
from multigraft.engine.engine import Engine
from multigraft.server.generation.image_parts import Content, sent_images
from multigraft.server.generation.turn import ChatTurn
from multigraft.server.openai.responses.items import Messages
from multigraft.text.tokenizer import MAX_TEXT_BYTES
from multigraft.utils.deferred import Deferred

_OUTPUT_TOKENS = 1024  # that are left free, without max_output_tokens
_OUTPUT_SHARE = 0.5  # of the context, at most
_MAX_CHARS_A_TOKEN = 32  # on average. A longer conversation is cut without being tokenized.


def truncate(
    turn: ChatTurn, conversation: Messages, engine: Engine, adapter: AdapterChoice, tenant: Tenant
) -> Deferred[None]:
    """Keep the opening system messages and the last turn, and cut before a user's message."""
    messages, context = conversation.messages, engine.max_model_len
    wanted = turn.body.max_completion_tokens or turn.body.max_tokens or _OUTPUT_TOKENS
    room = context - min(wanted, int(context * _OUTPUT_SHARE))
    roles = [message["role"] for message in messages]
    first = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), 0)
    starts = [first, *(i for i, role in enumerate(roles) if role == "user" and i > first)]
    num_chars = [*accumulate(_num_chars(each["content"]) for each in reversed(messages))][::-1]
    most_chars = min(context * _MAX_CHARS_A_TOKEN, MAX_TEXT_BYTES // 4)

    def fits(start: int) -> Deferred[bool]:
        if num_chars[start] > most_chars:
            return False
        chat = replace(turn.chat, messages=messages[:first] + messages[start:])
        if 0 < engine.config.max_images < sent_images(chat.messages).num_images:
            return False
        tokens, _ = yield from engine.tokenize(chat, adapter, turn.body.add_special_tokens, tenant)
        return len(tokens) <= room

    # Most conversations fit whole, so that is tried first.
    low, high, middle = 0, len(starts) - 1, 0
    while low < high:
        low, high = (low, middle) if (yield from fits(starts[middle])) else (middle + 1, high)
        middle = (low + high) // 2
    conversation.drop(first, starts[low])


def _num_chars(content: Content | list[str] | None) -> int:
    """Of its text. An image's URL says nothing of its tokens."""
    parts = content if isinstance(content, list) else [content or ""]
    return sum(len(each.get("text", "") if isinstance(each, dict) else each) for each in parts)
