"""Anthropic's tools, thinking and formats, as the fields of a chat. Batch files use this too."""

import json

from multigraft.server.anthropic.blocks import Object
from multigraft.utils import checks

_THINKS = {"enable_thinking": True}


def function_tool(field: str, tool: Object) -> Object:
    if tool.get("type") not in (None, "custom"):
        # An error would cut a long type short, and its end is only a date.
        expected = "custom, with an input_schema; Anthropic's own tools cannot run here"
        raise checks.refuse(f"{field}.type", str(tool["type"]).rstrip("_0123456789"), expected)
    if not isinstance(schema := tool.get("input_schema"), dict):
        raise checks.refuse(f"{field}.input_schema", schema, "the JSON schema of an object")
    if tool.get("defer_loading"):
        raise checks.refuse(f"{field}.defer_loading", True, "false, as there is no tool search")
    if (callers := tool.get("allowed_callers")) not in (None, ["direct"]):
        raise checks.refuse(f"{field}.allowed_callers", callers, "['direct'], as no code is run")
    kept = {
        key: tool[key] for key in ("name", "description", "strict") if tool.get(key) is not None
    }
    if not isinstance(description := kept.get("description", ""), str):
        raise checks.refuse(f"{field}.description", description, "a string")
    if examples := tool.get("input_examples"):  # Templates have no other place for them.
        text = json.dumps(examples, ensure_ascii=False)
        kept["description"] = f"{description}\n\nExample inputs: {text}".lstrip()
    return {"type": "function", "function": kept | {"parameters": schema}}


def tool_choice_fields(choice: Object) -> Object:
    chosen: object
    match choice:
        case {"type": "auto" | "none" as chosen}:
            pass
        case {"type": "any"}:
            chosen = "required"
        case {"type": "tool", "name": str(name)}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise checks.refuse(
                "tool_choice", choice, "the type auto, any, none, or tool and a name"
            )
    name = "disable_parallel_tool_use"
    is_single = checks.flag(f"tool_choice.{name}", choice.get(name) or False)
    return {"tool_choice": chosen} | ({"parallel_tool_calls": False} if is_single else {})


def thinking_fields(thinking: object) -> Object:
    match thinking:
        case {"type": "disabled"}:
            return {"reasoning_effort": "none"}
        case {"type": "adaptive"}:
            return {"chat_template_kwargs": _THINKS}
        case {"type": "enabled", "budget_tokens": given}:
            budget = checks.integer("thinking.budget_tokens", given, 0)
            return {"thinking_token_budget": budget, "chat_template_kwargs": _THINKS}
    raise checks.refuse("thinking", thinking, "enabled with a budget, adaptive or disabled")


def format_fields(field: str, given: Object) -> Object:
    checks.choice(f"{field}.type", given.get("type", "json_schema"), ["json_schema"])
    if not isinstance(schema := given.get("schema"), dict):
        raise checks.refuse(f"{field}.schema", schema, "a JSON Schema")
    named = {"name": "response", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}
