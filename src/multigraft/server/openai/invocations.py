"""SageMaker's `/invocations`, whose fields show which route's body it has."""

from typing import Annotated

from fastapi import Body
from pydantic import Discriminator, Tag
from starlette.datastructures import Headers
from starlette.types import Scope

from multigraft.server.http.routing import routed_path
from multigraft.server.openai.bodies import ChatBody, CompletionBody
from multigraft.server.pooling.bodies import QUERY_FIELDS, InvocationBody, RerankBody, ScoreBody

INVOCATIONS_PATH = "/invocations"

_MARKS = {
    "query": "Rerank",
    **dict.fromkeys(QUERY_FIELDS, "Score"),
    **dict.fromkeys(("input", "task", "encoding_format"), "Pooling"),
}


def _kind(fields: object) -> str:
    if not isinstance(fields, dict):
        return "Completion"
    given = {name for name in _MARKS if fields.get(name) is not None}
    if "messages" in fields:
        return "Pooling" if given & {"task", "encoding_format"} else "Chat"
    kinds = (kind for name, kind in _MARKS.items() if name in given)
    return "Completion" if "prompt" in fields else next(kinds, "Completion")


Invocation = Annotated[
    Annotated[
        Annotated[ChatBody, Tag("Chat")]
        | Annotated[CompletionBody, Tag("Completion")]
        | Annotated[InvocationBody, Tag("Pooling")]
        | Annotated[ScoreBody, Tag("Score")]
        | Annotated[RerankBody, Tag("Rerank")],
        Discriminator(_kind),
    ],
    Body(),
]


def adapter_in_header(scope: Scope) -> str | None:
    """SageMaker names an adapter in a header, which overrides the body's `model`."""
    if routed_path(scope) != INVOCATIONS_PATH:
        return None
    return Headers(scope=scope).get("x-amzn-sagemaker-adapter-identifier")
