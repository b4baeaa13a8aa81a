"""The flags that shape every chat's prompt, and every response of OpenAI's API."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Option

from multigraft.text.chat.parts import CONTENT_FORMATS
from multigraft.utils import checks

CHAT_HTTP_FLAGS = ("enable_force_include_usage", "enable_tokenizer_info_endpoint")
_KWARGS = "--default-chat-template-kwargs"
# These are arguments of the rendering itself, so with one of them every chat would fail.
_NOT_VARIABLES = (
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
    *("messages", "tokenize", "tools"),
)


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Each field has its flag's name."""

    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template_content_format: str = "auto"
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    enable_force_include_usage: bool = False
    enable_tokenizer_info_endpoint: bool = False

    def changing_answers(self) -> dict[str, Any]:
        """The options, away from their defaults, that change a successful response's body."""
        usual, others = vars(ChatOptions()), ("trust_request_chat_template", *CHAT_HTTP_FLAGS)
        return {k: v for k, v in vars(self).items() if k not in others and v != usual[k]}


def read_chat_options(
    *,
    default_chat_template_kwargs: Annotated[
        str | None,
        Option(metavar="JSON", help="Variables of the chat template, unless a request sets them."),
    ] = None,
    chat_template_content_format: Annotated[
        str, Option(help="How a template gets content: auto, string, or openai for text parts.")
    ] = "auto",
    trust_request_chat_template: Annotated[
        bool, Option(help="Let a request bring its own chat_template.")
    ] = False,
    exclude_tools_when_tool_choice_none: Annotated[
        bool, Option(help="Leave tools out of the prompt when tool_choice is none.")
    ] = False,
    response_role: Annotated[str, Option(help="The role of a chat's answer.")] = "assistant",
    return_tokens_as_token_ids: Annotated[
        bool, Option(help="Spell logprobs' tokens as token_id:123, unless a request says not to.")
    ] = False,
    enable_force_include_usage: Annotated[
        bool, Option(help="Put usage in every chunk of every stream.")
    ] = False,
    enable_tokenizer_info_endpoint: Annotated[
        bool, Option(help="Serve /tokenizer_info, which shows the base's chat template.")
    ] = False,
) -> ChatOptions:
    if not isinstance(response_role, str) or not response_role:
        raise checks.refuse("--response-role", response_role, "a name such as assistant")
    return ChatOptions(
        default_chat_template_kwargs=_variables(default_chat_template_kwargs),
        chat_template_content_format=checks.choice(
            "--chat-template-content-format", chat_template_content_format, CONTENT_FORMATS
        ),
        trust_request_chat_template=checks.flag(
            "--trust-request-chat-template", trust_request_chat_template
        ),
        exclude_tools_when_tool_choice_none=checks.flag(
            "--exclude-tools-when-tool-choice-none", exclude_tools_when_tool_choice_none
        ),
        response_role=response_role,
        return_tokens_as_token_ids=checks.flag(
            "--return-tokens-as-token-ids", return_tokens_as_token_ids
        ),
        enable_force_include_usage=checks.flag(
            "--enable-force-include-usage", enable_force_include_usage
        ),
        enable_tokenizer_info_endpoint=checks.flag(
            "--enable-tokenizer-info-endpoint", enable_tokenizer_info_endpoint
        ),
    )


CHAT_FLAGS = inspect.signature(read_chat_options).parameters


def _variables(given: object) -> dict[str, Any]:
    """A command line gives JSON text, and a config file may give the object itself."""
    if given is None:
        return {}
    try:
        variables = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, TypeError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise checks.refuse(_KWARGS, given, 'a JSON object such as {"enable_thinking": false}')
    for name in _NOT_VARIABLES:
        if name in variables:
            expected = "a variable that the template reads, such as enable_thinking"
            raise checks.refuse(f"a key of {_KWARGS}", name, expected)
    return variables
