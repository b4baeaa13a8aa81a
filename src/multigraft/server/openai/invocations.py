"""SageMaker's `/invocations`, which takes a chat or a completion."""

from typing import Annotated

from fastapi import Body
from pydantic import Discriminator, Tag
from starlette.datastructures import Headers
from starlette.types import Scope

from multigraft.server.http.routing import routed_path
from multigraft.server.openai.bodies import ChatBody, CompletionBody

INVOCATIONS_PATH = "/invocations"


def _kind(fields: object) -> str:
    return "Chat" if isinstance(fields, dict) and "messages" in fields else "Completion"


Invocation = Annotated[
    Annotated[
        Annotated[ChatBody, Tag("Chat")] | Annotated[CompletionBody, Tag("Completion")],
        Discriminator(_kind),
    ],
    Body(),
]


def adapter_in_header(scope: Scope) -> str | None:
    """SageMaker names an adapter in a header, which overrides the body's `model`."""
    if routed_path(scope) != INVOCATIONS_PATH:
        return None
    return Headers(scope=scope).get("x-amzn-sagemaker-adapter-identifier")
