"""Other providers' tools and schemas, as OpenAI has them."""

import re
from collections.abc import Iterator

from multigraft.jobs.providers.names import Object, listed, snake_case
from multigraft.server.anthropic.options import function_tool, tool_choice_fields
from multigraft.utils import checks


def functions(tools: object) -> Iterator[Object]:
    for index, tool in enumerate(listed(tools)):
        field = f"tools[{index}]"
        match fields := snake_case("a tool", tool):
            case {"type": "function"}:
                yield tool
            case {"name": _, "input_schema": _}:
                yield function_tool(field, fields)
            case {"tool_spec": {"inputSchema": {"json": schema}} as spec}:
                yield function_tool(field, spec | {"input_schema": schema})
            case {"function_declarations": declarations} if len(fields) == 1:
                for declaration in listed(declarations):
                    each = snake_case("a function declaration", declaration)
                    given = json_schema(each.get("parameters", {"type": "object"}))
                    schema = each.get("parameters_json_schema", given)
                    yield function_tool(field, each | {"input_schema": schema})
            case {"cache_point": _}:
                pass
            case _:
                raise checks.refuse("a tool", tool, "a function; a provider's own tools cannot run")


def tool_choice(choice: object) -> Object:
    """The fields that stand for Anthropic's or Bedrock's tool_choice."""
    match choice:
        case dict({"type": "any" | "auto" | "none" | "tool"}) as fields:
            return tool_choice_fields(fields)
        case "any" | {"any": _}:
            return tool_choice_fields({"type": "any"})
        case {"auto": _}:
            return tool_choice_fields({"type": "auto"})
        case {"tool": {"name": name}}:
            return tool_choice_fields({"type": "tool", "name": name})
    return {"tool_choice": choice}


def function_calling(config: object, tools: list[Object]) -> Object:
    """The fields that stand for Gemini's functionCallingConfig."""
    fields = snake_case("function_calling_config", config)
    mode = checks.choice("mode", fields.get("mode", "auto"), ("auto", "any", "none"))
    if names := listed(fields.get("allowed_function_names", [])):
        tools = [tool for tool in tools if _name(tool) in names]
    return {"tools": tools} | tool_choice(mode)


def json_schema(schema: object) -> Object:
    """Convert Gemini's Schema, which is OpenAPI's with capital types and integers as strings."""
    fields, result = snake_case("a schema", schema), {}
    is_nullable, order = fields.pop("nullable", False), listed(fields.pop("property_ordering", []))
    for name, value in fields.items():
        match name, value:
            case "type", str():
                value = value.lower()
            case "items", _:
                value = json_schema(value)
            case "any_of", _:
                value = [*map(json_schema, listed(value))]
            case "ref", str():
                value = value.replace("#/defs/", "#/$defs/")
            case "properties" | "defs" | "$defs", dict():
                keys = [key for key in order if isinstance(key, str) and key in value] + [*value]
                value = {key: json_schema(value[key]) for key in dict.fromkeys(keys)}
            case _, str() if re.match("(min|max)_", name) and re.fullmatch("[0-9]{1,19}", value):
                value = int(value)
        keyword = re.sub("_(.)", lambda match: match[1].upper(), name)
        result[f"${name}" if name in ("defs", "ref") else keyword] = value
    if "properties" in result:  # A request's author expects these and no others.
        result.setdefault("additionalProperties", False)
    return {"anyOf": [result, {"type": "null"}]} if is_nullable else result


def _name(tool: Object) -> object:
    spec = tool.get("function")
    return spec.get("name") if isinstance(spec, dict) else None
