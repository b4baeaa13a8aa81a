"""Content as a list of text parts, for the templates that want it so.

The checks and repairs of a chat work on strings. So content stays one string, with `PART_BREAK`
between its parts, until the template gets it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.inputs import ChatInputs, Render, new_nonce

CONTENT_FORMATS = ("auto", "string", "openai")
PART_BREAK = new_nonce()  # No template or client ever sees it.
_READS_A_PART = re.compile(r"""\.text\b|['"]text['"]""")


def joined(content: str) -> str:
    return content.replace(PART_BREAK, "\n")


def map_parts(content: str, change: Callable[[str], str]) -> str:
    return PART_BREAK.join(map(change, content.split(PART_BREAK)))


def render_parts(render: Callable[..., str], inputs: ChatInputs, /, **given: Any) -> str:
    return render(inputs._replace(messages=[*map(_with_parts, inputs.messages)]), **given)


def needs_parts(template: str, render: Render) -> bool:
    """Whether a template writes a question only if it comes as a list of parts."""
    if not _READS_A_PART.search(template):
        return False
    question = {"role": "user", "content": (text := new_nonce())}

    def writes(message: dict[str, Any]) -> bool:
        with suppress(InvalidRequestError):
            return text in render(ChatInputs([message]))
        return False

    return not writes(question) and writes(_with_parts(question))


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a tool's result stays a string, which is all that most templates take there."""
    content = message.get("content", "")
    if message["role"] == "tool":
        return message
    texts = content.split(PART_BREAK) if content or "tool_calls" not in message else []
    return message | {"content": [{"type": "text", "text": text} for text in texts]}
