"""The bodies of the pooling routes, with the names that vLLM has had for each field."""

from typing import Annotated, Any, Literal

from pydantic import Field

from multigraft.api.pooling_params import PoolingParams, Task
from multigraft.engine.inputs import Pair, Prompt
from multigraft.engine.pooling.scoring import pairs
from multigraft.errors import InvalidRequestError
from multigraft.server.openai.bodies import (
    MAX_PROMPTS,
    ChatFields,
    Objects,
    Prompts,
    RequestBody,
    Strings,
    checked_template,
    compact,
    listed_prompts,
    one_of,
)
from multigraft.server.openai.fields import invalid
from multigraft.server.pooling.encoding import DtypeName, Endianness
from multigraft.server.pooling.fields import POOLING_FIELDS
from multigraft.server.settings import ServerSettings

QUERY_FIELDS = ("queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")
_ACTIVATION_FIELDS = ("use_activation", "activation", "normalize", "softmax")
_CHAT_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs")

Texts = Annotated[str | Strings, one_of("a string or a list of strings")]
Documents = Annotated[
    str | Annotated[list[str | dict[Literal["text"], str]], Field(fail_fast=True)],
    one_of('a list of strings, or of objects with only a "text"'),
]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class PoolingBody(RequestBody):
    table = POOLING_FIELDS

    dimensions: int | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    softmax: bool | None = None

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._either(_ACTIVATION_FIELDS)

    def params(self, **own: Any) -> PoolingParams:
        activates = self._either(_ACTIVATION_FIELDS)
        return PoolingParams(dimensions=self.dimensions, use_activation=activates, **own)

    def _either(self, names: tuple[str, ...]) -> Any:
        """The value of a field that has several names, or None."""
        given = [name for name in names if getattr(self, name) is not None]
        for name in given[1:]:
            if getattr(self, name) != getattr(self, given[0]):
                raise invalid(name, f"is another name for {given[0]}; send only one of them")
        return getattr(self, given[0]) if given else None


class InputBody(PoolingBody, ChatFields):
    """Texts or token ids in `input`, or else one conversation."""

    input: Prompts | None = None
    messages: Objects | None = None  # type: ignore[assignment]
    add_generation_prompt: bool = False
    prompt_name: str | None = None

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if (self.input is None) == (self.messages is None):
            raise invalid("input", "send either this field or messages")
        for name in _CHAT_FIELDS if self.messages is None else ():
            if getattr(self, name):
                raise invalid(name, "has no effect on input; send messages, or leave it out")

    def take_prompts(self, settings: ServerSettings) -> list[Prompt]:
        if self.messages is not None:
            return [self.chat(settings)]
        prompts = listed_prompts(self.input)
        _check_count("input", len(prompts))
        self.input = None  # Its lists take ten times the memory of the arrays.
        return [*map(compact, prompts)]


class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: DtypeName = "float32"
    endianness: Endianness = "native"


class TaskBody(EmbeddingBody):
    task: Task | None = None


class InvocationBody(TaskBody):
    """Without a `task`, it is answered as the route for its model's kind would answer it."""


class PairsBody(PoolingBody):
    instruction: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    def _pairs(self, queries: object, documents: Any, settings: ServerSettings) -> list[Pair]:
        for name, texts in ("queries", queries), ("documents", documents):
            _check_count(name, len(texts) if isinstance(texts, list) else 1)
        own = dict(self.chat_template_kwargs or {})
        if self.instruction is not None:
            own["instruction"] = self.instruction
        template = own.pop("chat_template", None) or self.chat_template
        return pairs(
            queries,
            documents,
            chat_template=checked_template(template, settings.chat),
            chat_template_kwargs=own,
            base_template=settings.chat_template,
            max_tokens_per_query=self.max_tokens_per_query or 0,
            max_tokens_per_doc=self.max_tokens_per_doc or 0,
        )


class ScoreBody(PairsBody):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        for names in QUERY_FIELDS, _DOCUMENT_FIELDS:
            if self._either(names) is None:
                raise invalid(names[0], f"Field required, or one of {', '.join(names[1:])}")

    def pairs(self, settings: ServerSettings) -> list[Pair]:
        return self._pairs(self._either(QUERY_FIELDS), self._either(_DOCUMENT_FIELDS), settings)


class RerankBody(PairsBody):
    query: str
    documents: Documents
    top_n: Count | None = None  # 0 is all of them
    return_documents: bool | None = None

    def pairs(self, settings: ServerSettings) -> list[Pair]:
        given = [self.documents] if isinstance(self.documents, str) else self.documents
        texts = [each if isinstance(each, str) else each.get("text") for each in given]
        return self._pairs(self.query, texts, settings)


def _check_count(name: str, count: int) -> None:
    if count > MAX_PROMPTS:
        raise InvalidRequestError(
            f"{name} holds {count:,} prompts, and a request may have {MAX_PROMPTS:,}; split it"
        )
