"""The fields of a body that give the output a form."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from multigraft import checks
from multigraft.errors import InvalidRequestError
from multigraft.structured import StructuredOutputsParams, structured_outputs


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise checks.refuse("response_format.json_schema", None, "an object with a schema")
        return {"json": self.json_schema.content}


class Constrained(BaseModel):
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraints(self) -> dict[str, dict[str, Any]]:
        """Fields of `StructuredOutputsParams`, by the field of the body that asks for them."""
        found = {"response_format": self.response_format and self.response_format.constraint()}
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found[f"guided_{kind}"] = {kind: value}
        found["structured_outputs"] = {
            key: value
            for key, value in (self.structured_outputs or {}).items()
            if value is not None
        }
        return {field: values for field, values in found.items() if values}

    def constraint(self) -> StructuredOutputsParams | None:
        """`structured_outputs` may hold only options, for the form that another field gives."""
        found, merged = self.constraints(), dict[str, Any]()
        for values in found.values():
            if merged and values.keys() & {"json", "regex", "choice", "grammar", "json_object"}:
                raise InvalidRequestError(f"{' and '.join(found)} each give a form; send only one")
            merged |= values
        options = {"whitespace_pattern": self.guided_whitespace_pattern}
        return structured_outputs("structured_outputs", options | merged) if merged else None
