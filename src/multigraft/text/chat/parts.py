"""Content as a list of parts, for the templates that want it so.

The checks and repairs of a chat work on strings. So content stays one string until the template
gets it, with `PART_BREAK` between two texts and `IMAGE` in the place of each image.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.inputs import ChatInputs, Render, new_nonce

CONTENT_FORMATS = ("auto", "string", "openai")
PART_BREAK, IMAGE = new_nonce(), new_nonce()  # No template or client ever sees them.
_BETWEEN_TEXTS = re.compile(f"({PART_BREAK}|{IMAGE})")
_READS_A_PART = re.compile(r"""\.text\b|['"]text['"]""")


def joined(content: str) -> str:
    return content.replace(PART_BREAK, "\n")


def map_parts(content: str, change: Callable[[str], str]) -> str:
    pieces = _BETWEEN_TEXTS.split(content)
    pieces[::2] = map(change, pieces[::2])
    return "".join(pieces)


def render_parts(
    render: Callable[..., str], lists_all: bool, inputs: ChatInputs, /, **given: Any
) -> str:
    """Content with an image becomes a list, and with `lists_all` so does any other.

    As in vLLM, a tool's result stays a string, which is all that most templates take there.
    """
    messages = [
        _with_parts(each) if _has_image(each) or (lists_all and each["role"] != "tool") else each
        for each in inputs.messages
    ]
    return render(inputs._replace(messages=messages), **given)


def render_inline(
    render: Callable[..., str], image: str, inputs: ChatInputs, /, **given: Any
) -> str:
    """For a template that takes strings, each image is the text `image` on a line of its own."""

    def inlined(message: dict[str, Any]) -> dict[str, Any]:
        parts = _with_parts(message)["content"]
        return message | {"content": "\n".join(part.get("text", image) for part in parts)}

    messages = [inlined(each) if _has_image(each) else each for each in inputs.messages]
    return render(inputs._replace(messages=messages), **given)


def needs_parts(template: str, render: Render) -> bool:
    """Whether a template writes a question only if it comes as a list of parts."""
    if not _READS_A_PART.search(template):
        return False
    text = new_nonce()
    return text not in _prompt(render, text) and takes_parts(render)


def takes_parts(render: Render) -> bool:
    """A template for strings fails on a list, or writes it as Python would."""
    prompt = _prompt(render, [{"type": "text", "text": (text := new_nonce())}])
    return text in prompt and f"'{text}'" not in prompt


def _prompt(render: Render, question: object) -> str:
    with suppress(InvalidRequestError):
        return render(ChatInputs([{"role": "user", "content": question}]))
    return ""


def _has_image(message: dict[str, Any]) -> bool:
    return IMAGE in message.get("content", "")


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content", "")
    keeps_empty = IMAGE not in content and (content or "tool_calls" not in message)
    parts = [
        {"type": "image"} if piece == IMAGE else {"type": "text", "text": piece}
        for piece in _BETWEEN_TEXTS.split(content)
        if piece != PART_BREAK and (piece or keeps_empty)
    ]
    return message | {"content": parts}
