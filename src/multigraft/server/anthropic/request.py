"""A Messages request as the chat that has the same tokens, and that chat's errors in its words."""

import re
from collections.abc import Iterator
from itertools import groupby

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.server.anthropic import blocks, options
from multigraft.server.anthropic.blocks import Object
from multigraft.server.anthropic.bodies import MessagesBody
from multigraft.server.generation.late_system import AgentChatBody
from multigraft.utils import checks

_ROLES = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}
_KINDS = [*dict.fromkeys(kind for kinds in _ROLES.values() for kind in kinds)]
_MESSAGE = re.compile(r"(?:^|(?<=leaves out )|(?<=, at ))messages\[(\d+)\](?:\.[\w.\[\]]*\w)?")
_RENAMED = (
    (r"^(tools\[\d+\])\.function\.parameters", r"\1.input_schema"),
    (r"^(tools\[\d+\]|tool_choice)\.function", r"\1"),
    (r"^stop\b", "stop_sequences"),
    (
        r"^thinking_token_budget is (\d+); expected None",
        r"thinking has a budget; expected adaptive",
    ),
    (r"^reasoning_effort is 'none'", "thinking is disabled"),
)


class MessagesRequest:
    """It keeps nothing of the body but what the chat holds, since only that much is reserved."""

    def __init__(self, body: MessagesBody) -> None:
        _check_edits((body.context_management or {}).get("edits") or [])
        self.wants_no_tokens = body.max_tokens == 0  # It only fills the prefix cache.
        self.omits_thinking = (body.thinking or {}).get("display") == "omitted"
        self.format_field = "output_format" if body.output_format else "output_config.format"
        found = [*_messages(body)]
        self._origins, messages = [field for field, _ in found], [each for _, each in found]
        fields = {
            "model": body.model,
            "lora_weights": body.lora_weights,
            "messages": messages,
            "max_tokens": 1 if self.wants_no_tokens else body.max_tokens,
            "stop": body.stop_sequences,
        }
        fields |= blocks.prefill_fields(messages) | _tools(body) | _thinking(body)
        try:
            self.chat = AgentChatBody.model_validate(
                body.chat_extras() | fields | self._format(body)
            )
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None

    def reword(self, error: Exception) -> None:
        """Name the fields that the client sent, in place of the chat's."""
        if isinstance(error, MultigraftError):
            text = _MESSAGE.sub(self._origin, str(error), count=1)
            for pattern, name in _RENAMED:
                text = re.sub(pattern, name, text)
            if "maximum context length" in text[:80]:  # Claude Code then shortens its history.
                text = f"prompt is too long: {text}"
            error.args = (re.sub("^response_format", self.format_field, text),)

    def _origin(self, field: re.Match[str]) -> str:
        index = int(field[1])
        return self._origins[index] if index < len(self._origins) else field[0]

    def _format(self, body: MessagesBody) -> Object:
        given = body.output_config.format if body.output_config else None
        if given and body.output_format:
            raise InvalidRequestError("output_format and output_config.format are one; send one")
        given = body.output_format or given
        return {} if given is None else options.format_fields(self.format_field, given)


def _messages(body: MessagesBody) -> Iterator[tuple[str, Object]]:
    """Each message of the chat, after the field that it comes from."""
    if body.system is not None and (text := blocks.system_text("system", body.system)):
        yield "system", {"role": "system", "content": text}
    # As at Anthropic, neighbours with one role are one turn.
    for role, group in groupby(_shown(body.messages), lambda each: each[1]["role"]):
        turn = [*group]
        parts = [part for field, message in turn for part in _blocks(field, message)]
        for message in blocks.turn_messages({"role": role}, parts):
            yield turn[0][0], message


def _shown(messages: list[Object]) -> Iterator[tuple[str, Object]]:
    roles = [each.get("role") for each in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    for index, (role, message) in enumerate(zip(roles, messages, strict=True)):
        field = f"messages[{index}]"
        if not isinstance(role, str) or role not in _ROLES:
            raise checks.refuse(f"{field}.role", role, "user, assistant or system")
        if message.get("output_config"):
            raise InvalidRequestError(f"{field}.output_config is not supported; use output_config")
        if message.get("tool_calls"):
            raise InvalidRequestError(f"{field}.tool_calls is not supported; use tool_use blocks")
        is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
        is_blank = role == "assistant" and message.get("content") in ("", [])
        if not is_cleared and not (is_blank and 0 < index == len(messages) - 1):
            yield field, message


def _blocks(field: str, message: Object) -> Iterator[tuple[str, Object]]:
    role = message["role"]
    for place, block in blocks.typed_blocks(f"{field}.content", message.get("content")):
        if (kind := block.get("type")) in _KINDS and kind not in _ROLES[role]:
            expected = f"{' or '.join(_ROLES[role])}, for the role {role}"
            raise checks.refuse(f"{place}.type", kind, expected)
        yield place, block


def _tools(body: MessagesBody) -> Object:
    fields = {} if body.tool_choice is None else options.tool_choice_fields(body.tool_choice)
    if body.tools:
        named = ((f"tools[{index}]", tool) for index, tool in enumerate(body.tools))
        return fields | {"tools": [options.function_tool(*each) for each in named]}
    if (kind := (body.tool_choice or {}).get("type")) in ("any", "tool"):
        raise checks.refuse("tool_choice.type", kind, "none or auto, because there are no tools")
    return fields


def _thinking(body: MessagesBody) -> Object:
    fields: Object = {"reasoning_effort": body.output_config and body.output_config.effort}
    if body.thinking is not None:
        fields |= options.thinking_fields(body.thinking)
    variables = fields.get("chat_template_kwargs", {}) | (body.chat_template_kwargs or {})
    return fields | {"chat_template_kwargs": variables or None}


def _check_edits(edits: object) -> None:
    """Claude Code sends an edit that clears nothing."""
    for index, edit in enumerate(checks.items("context_management.edits", edits)):
        match edit:
            case {"type": str(kind), "keep": "all" | {"type": "all"}} if "clear_thinking" in kind:
                continue
        raise InvalidRequestError(
            f"context_management.edits[{index}] is not supported; shorten messages in the client"
        )
