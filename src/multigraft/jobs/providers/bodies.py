"""The request bodies of other providers' batch APIs, as OpenAI's.

A field is translated, known to be harmless or refused by name, since the server would ignore it.
"""

import reprlib
from collections.abc import Iterator

from multigraft.api.request_fields import FIELDS
from multigraft.errors import InvalidRequestError
from multigraft.jobs.providers import messages, tools
from multigraft.jobs.providers.names import Object, snake_case
from multigraft.server.anthropic.blocks import prefill_fields
from multigraft.server.anthropic.options import format_fields, thinking_fields
from multigraft.utils import checks

_GROUPS = frozenset(  # objects whose fields OpenAI has at the top level
    {"additional_model_request_fields", "generation_config", "inference_config", "output_config"}
    | {"text_generation_config", "thinking_config", "tool_config"}
)
_RENAMED = {
    "candidate_count": "n",
    "contents": "messages",
    "effort": "reasoning_effort",
    "format": "output_format",
    "input_text": "prompt",
    "max_gen_len": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_token_count": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "system_instruction": "system",
}
_HARMLESS = frozenset(
    {"anthropic_beta", "anthropic_version", "cache_control", "include_thoughts", "inference_geo"}
    | {"labels", "request_metadata", "safety_settings", "schema_version"}
)


def from_mistral(body: Object) -> Object:
    """Mistral's body is OpenAI's, with a few more fields."""
    body = body.copy()
    if body.pop("safe_prompt", None):
        raise InvalidRequestError("safe_prompt is not supported; write a system message")
    if (seed := body.pop("random_seed", None)) is not None:
        body["seed"] = seed
    match body.get("messages"):
        case [*_, {"role": "assistant", "prefix": True}]:  # Mistral's answer starts with it.
            body |= {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    return body | ({"tool_choice": "required"} if body.get("tool_choice") == "any" else {})


def translate(given: Object) -> Object:
    """A body of Anthropic's Messages, Gemini's generateContent, or Bedrock's for any model."""
    body = dict(_flatten("the request", given))
    if "messages" in body:
        system = [messages.system_message(text)] if (text := body.pop("system", None)) else []
        body["messages"] = turns = [*system, *messages.chat_messages(body["messages"])]
        body |= prefill_fields(turns)
    elif isinstance(prompt := body.get("prompt"), str):
        body.setdefault("max_tokens", None)  # The default of 16 is OpenAI's alone.
        if prompt.lstrip().startswith(("<|begin_of_text|>", "<s>")):
            body["add_special_tokens"] = False
    for translate_part in (_tools, _format, _thinking, _logprobs):
        body.update(translate_part(body))
    if body.pop("response_modalities", ["TEXT"]) != ["TEXT"]:
        raise InvalidRequestError("response_modalities may only be TEXT")
    if unknown := sorted(body.keys() - FIELDS.keys()):
        raise InvalidRequestError(f"{reprlib.repr(unknown[0])} is not supported; leave it out")
    return body


def _flatten(name: str, fields: object) -> Iterator[tuple[str, object]]:
    for key, value in snake_case(name, fields).items():
        if key in _GROUPS:
            yield from _flatten(key, value)
        elif key not in _HARMLESS:
            yield _RENAMED.get(key, key), value


# Each function below pops a provider's fields from the body, and returns OpenAI's for them.


def _tools(body: Object) -> Object:
    fields = tools.tool_choice(body.pop("tool_choice")) if "tool_choice" in body else {}
    if functions := [*tools.functions(body.pop("tools", []))]:
        fields["tools"] = functions
    if config := body.pop("function_calling_config", None):
        fields |= tools.function_calling(config, functions)
    return fields


def _format(body: Object) -> Object:
    kinds = ("text/plain", "application/json", "text/x.enum")
    kind = checks.choice("response_mime_type", body.pop("response_mime_type", kinds[0]), kinds)
    schema = body.pop("response_json_schema", None)
    if "response_schema" in body:
        schema = tools.json_schema(body.pop("response_schema"))
    if "output_format" in body:
        return format_fields("format", snake_case("format", body.pop("output_format")))
    if kind == "text/x.enum":
        choices = snake_case("response_schema", schema).get("enum", [])
        return {"structured_outputs": {"choice": choices}}
    if schema is not None:
        return format_fields("format", {"schema": schema})
    return {"response_format": {"type": "json_object"}} if kind == "application/json" else {}


def _thinking(body: Object) -> Object:
    if "thinking_level" in body:
        return {"reasoning_effort": str(body.pop("thinking_level")).lower()}
    match body.pop("thinking", None), body.pop("thinking_budget", None):
        case None, None:
            return {}
        case None, (0 | -1) as budget:
            return thinking_fields({"type": "adaptive" if budget else "disabled"})
        case None, budget:
            return thinking_fields({"type": "enabled", "budget_tokens": budget})
        case thinking, None:
            return thinking_fields(thinking)
    raise InvalidRequestError("thinking and thinking_budget each set the reasoning; send one")


def _logprobs(body: Object) -> Object:
    if "response_logprobs" not in body:
        return {}
    return {"top_logprobs": body.pop("logprobs", None), "logprobs": body.pop("response_logprobs")}
