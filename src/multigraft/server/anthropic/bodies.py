"""The request bodies of Anthropic's Messages API."""

from typing import Annotated, Any

from pydantic import Field

from multigraft.api.request_fields import FIELDS, IMAGE_OPTIONS, Accepted, Refused
from multigraft.server.openai.bodies import ModelName, Objects, Strings, Weights
from multigraft.server.openai.fields import CheckedFields

HARMLESS = frozenset(
    {"anthropic_beta", "anthropic_version", "betas", "billing_policy", "cache_control"}
    | {"diagnostics", "fallback_credit_token", "fallbacks", "inference_geo", "metadata"}
    | {"server_timeout_minutes", "service_tier", "speed", "stream_options"}
    | {"user_profile_id", "workspace_id"}
)
_ONE_ANSWER = Refused("a message holds one answer, so use /v1/chat/completions", (1,))
_NO_PLACE = "a message has no place for it, so use /v1/chat/completions"
_WHOLE_CHAT = Refused("send the whole conversation in messages")
_THINKING = Refused("use thinking and output_config.effort", ())
_PREFILL = "a last assistant message is always continued"
_TABLE: dict[str, Accepted | Refused] = {
    **FIELDS,  # Those of a chat that are not refused below are passed on as they are.
    **dict.fromkeys(HARMLESS, Accepted.HARMLESS),
    **dict.fromkeys(["n", "best_of"], _ONE_ANSWER),
    **dict.fromkeys(["echo", "logprobs", "top_logprobs"], Refused(_NO_PLACE)),
    "prompt_logprobs": Refused(_NO_PLACE, ()),
    **dict.fromkeys(["compaction", "resumption", "thread"], _WHOLE_CHAT),
    **dict.fromkeys(["container", "mcp_servers"], Refused("server tools cannot run here")),
    **dict.fromkeys(["include_reasoning", "reasoning_effort", "thinking_token_budget"], _THINKING),
    "add_generation_prompt": Refused(_PREFILL, ()),
    "continue_final_message": Refused(_PREFILL, ()),
    "max_completion_tokens": Refused("use max_tokens"),
    "parallel_tool_calls": Refused("use tool_choice.disable_parallel_tool_use", (True,)),
    "response_format": Refused("use output_config.format"),
    "stop": Refused("use stop_sequences"),
}


class OutputConfig(CheckedFields):
    table = {"task_budget": Refused("use max_tokens")}  # noqa: RUF012

    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(CheckedFields):
    table = _TABLE

    model: ModelName | None = None
    lora_weights: Weights | None = None
    messages: Annotated[Objects, Field(min_length=1)]
    system: Any = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Strings | None = None
    tools: Objects | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    context_management: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_extras(self) -> dict[str, Any]:
        """The fields that mean what they do in a chat, such as `temperature` and `seed`."""
        return {
            name: value
            for name, value in (self.model_extra or {}).items()
            if self.table.get(name) in (None, Accepted.HONOURED) or name in IMAGE_OPTIONS
        }


class CountBody(MessagesBody):
    table = _TABLE | {"truncate_prompt_tokens": Refused("the whole prompt is counted", ())}
