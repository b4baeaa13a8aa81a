"""A request as a front gives it, and as the input processor hands it to the engine loop."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from multigraft.api.lora_request import AdapterChoice
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.core.request import NO_TENANT, Request, Tenant
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.lora.blend import ResolvedAdapters
from multigraft.text.chat.image_parts import ImageMarkup
from multigraft.text.detokenizer import TextRules
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from multigraft.media.pictures import Picture

MAX_LOGPROB_ENTRIES = 2**23  # in one request's output, at 8 bytes each until they are read


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)  # of `Tokenizer.render_chat`
    base_template: str | None = None  # replaces the base's, and yields to an adapter's own
    requires_tools: bool = True  # whether the model has to see `tools`, to choose among them
    mm_processor_kwargs: Mapping[str, Any] | None = None  # over the engine's
    image_markup: ImageMarkup | None = None  # The input processor sets it.

    def template(self, vocabulary: Vocabulary) -> Any:
        """The chat template that replaces the tokenizer's, or None."""
        if self.base_template and not vocabulary.has_own_template:
            return self.base_template
        return self.options.get("chat_template")

    def render(self, vocabulary: Vocabulary) -> str:
        own = {"requires_tools": self.requires_tools, "chat_template": self.template(vocabulary)}
        own["image_markup"] = self.image_markup
        return vocabulary.tokenizer.render_chat(self.messages, **{**self.options, **own})


@dataclass(frozen=True)
class Pair:
    """A query and a document, which a reranker reads as one prompt."""

    query: str
    document: str
    chat_template: str | None = None  # with the roles query and document
    chat_template_kwargs: Mapping[str, Any] | None = None
    base_template: str | None = None  # the server's; it counts only if it has those roles
    max_tokens_per_query: int = 0  # 0 for no limit
    max_tokens_per_doc: int = 0


@dataclass(frozen=True)
class Side:
    """One text of a pair, which an embedding model reads after its prompt for that role."""

    text: str
    role: Literal["query", "document"]
    max_tokens: int = 0


Prompt = str | Mapping[str, Any] | Sequence[int] | Chat | Pair | Side


class TokenizeOptions(NamedTuple):
    """How a prompt becomes tokens."""

    add_special_tokens: bool | None = None  # by default to a text, and not to a chat
    truncate_to: int | None = None  # -1 for as many tokens as fit; 0 not even where files say so
    cache_salt: str | None = None
    # Of a truncated prompt. By default generating keeps the end, and pooling asks the tokenizer.
    keeps_start: bool | None = None


@dataclass(frozen=True)
class RawRequest:
    """One prompt as the caller gave it. Nothing in it has been checked."""

    request_id: str
    prompt: Prompt
    params: SamplingParams | PoolingParams | None
    adapter: AdapterChoice
    tokenize: TokenizeOptions = field(default_factory=TokenizeOptions)
    markers: frozenset[str] = frozenset()  # that a parser will look for in the text
    resolved: ResolvedAdapters | None = None  # of `adapter`, if the front needed its vocabulary
    tenant: Tenant = NO_TENANT
    priority: int = 0  # It counts only under scheduling_policy="priority".
    arrival_time: float = field(default_factory=time.time)
    # Whether the outputs' token ids and offsets are arrays in place of lists, and the outputs that
    # a slow reader has not come to are merged. The caller must not change an array of the prompt.
    is_compact: bool = False
    place: str | None = None  # how an error names it, if not by its index in the call
    # In place of sampling, each of these is scored as the token after one of the prompt's last
    # positions. The sum of their logprobs is the output's `cumulative_logprob`.
    targets: Sequence[int] = ()
    is_transient: bool = False  # as in `Request`
    pictures: Sequence["Picture"] = ()  # its images, if it has been processed before


@dataclass(frozen=True)
class ProcessedRequest:
    """A checked request. It shares nothing that the caller can change."""

    raw: RawRequest
    request: Request
    params: SamplingParams
    tokenizer: Tokenizer
    text: str | None
    prompt_token_ids: Sequence[int]  # an array, which the handle turns into a list
    text_rules: TextRules | None = None  # unless the caller wants no text
    pooling: PoolingRules | None = None  # With these, `params` ask for no text.
    pictures: Sequence["Picture"] = ()
