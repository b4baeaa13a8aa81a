"""The body of `/v1/responses`, and the chat that asks for the same."""

from typing import Annotated, Any, Literal

from pydantic import Field

from multigraft.api.request_fields import (
    IMAGE_OPTIONS,
    RESPONSES_FIELDS,
    RESPONSES_REASONING,
    RESPONSES_TEXT,
)
from multigraft.errors import InvalidRequestError
from multigraft.server.generation.builder import Object
from multigraft.server.generation.late_system import AgentChatBody
from multigraft.server.openai.bodies import (
    ChatBody,
    GenerationBody,
    NumLogprobs,
    Objects,
    Strings,
    one_of,
)
from multigraft.server.openai.constraints import ResponseFormat
from multigraft.server.openai.fields import CheckedFields, invalid
from multigraft.text.tool_calls.tools import MAX_TOOLS
from multigraft.utils import checks

_LOGPROBS = "message.output_text.logprobs"
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_ONLY_FUNCTIONS = "function, since the server runs no tool of its own and has no other kind"
_SHARED_WITH_CHAT = (
    *GenerationBody.model_fields,
    *("parallel_tool_calls", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "mm_processor_kwargs"),
)


class ReasoningOptions(CheckedFields):
    table = RESPONSES_REASONING

    effort: str | None = None


class TextOptions(CheckedFields):
    table = RESPONSES_TEXT

    format: ResponseFormat | None = None


class ResponsesBody(GenerationBody):
    table = RESPONSES_FIELDS

    input: Annotated[str | Objects | None, one_of("a string or a list of objects")] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: Strings | None = None
    top_logprobs: NumLogprobs | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool | None = None
    tools: Annotated[Objects, Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | dict[str, Any] | None,
        one_of("none, auto, required or an object"),
    ] = None
    parallel_tool_calls: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        for name, neutral in ("n", 1), ("echo", False), ("prompt_logprobs", None):
            if getattr(self, name) not in (None, neutral):
                raise invalid(name, "not supported here; use /v1/chat/completions")
        if self.response_format:
            raise invalid("response_format", "not supported here; use text.format")

    def chat_body(self, messages: list[Object]) -> ChatBody:
        """Every value has been validated, here or as an item."""
        fields: Object = {name: getattr(self, name) for name in _SHARED_WITH_CHAT}
        fields |= {name: getattr(self, name, None) for name in IMAGE_OPTIONS}
        fields |= {
            "messages": messages,
            "tools": [_chat_tool(*each) for each in enumerate(self.tools or ())] or None,
            "tool_choice": _chat_choice(self.tool_choice),
            "response_format": self.text and self.text.format,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or _LOGPROBS in (self.include or ()),
            "top_logprobs": self.top_logprobs,
        }
        return AgentChatBody.model_construct(**fields)

    def echoed(self) -> Object:
        """The fields that a response repeats."""
        given = self.text and self.text.format
        text_format = given.model_dump(by_alias=True, exclude_none=True) if given else {}
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "metadata": self.metadata or {},
            "max_output_tokens": self.max_output_tokens,
            "truncation": self.truncation or "disabled",
            "top_logprobs": self.top_logprobs or 0,
            "text": {"format": {"type": "text"} | text_format},
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "tools": [{"type": "function", "strict": False} | tool for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "background": False,
        }


def _chat_tool(index: int, tool: Object) -> Object:
    """A function without `strict` is not strict, since no grammar fits some ordinary schemas."""
    if tool.get("type", "function") != "function":
        raise checks.refuse(f"tools[{index}].type", tool["type"], _ONLY_FUNCTIONS)
    if tool.get("defer_loading"):
        raise checks.refuse(f"tools[{index}].defer_loading", True, "false; tools are not searched")
    if "function" in tool:
        raise InvalidRequestError(
            f"tools[{index}] has a chat's shape; move the fields of its function up beside type"
        )
    # The keys keep their order, since most templates write the tool as it is.
    function = {k: v for k, v in tool.items() if k in _FUNCTION_KEYS and v is not None}
    return {"type": "function", "function": function}


def _chat_choice(choice: str | Object | None) -> str | Object | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _named("tool_choice", choice)
    if not isinstance(tools := choice.get("tools"), list) or len(tools) > MAX_TOOLS:
        raise checks.refuse("tool_choice.tools", tools, f"a list of up to {MAX_TOOLS} functions")
    named = [_named(f"tool_choice.tools[{index}]", tool) for index, tool in enumerate(tools)]
    allowed = {"mode": choice.get("mode", "auto"), "tools": named}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named(field: str, choice: object) -> Object:
    match choice:
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": kind} if kind != "function":
            raise checks.refuse(f"{field}.type", kind, _ONLY_FUNCTIONS)
    raise checks.refuse(field, choice, '{"type": "function", "name": ...}')
