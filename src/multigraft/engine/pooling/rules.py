"""What a request's `PoolingParams` mean for its adapters and its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from multigraft.api.pooling_params import PoolingParams
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.blend import Blend
from multigraft.model.load import Model
from multigraft.model.pooling.pooler import Head, Method, Pooler
from multigraft.utils import checks

MAX_POOLED_VALUES = 2**25  # in one request's output, at 4 bytes each

_TASKS = {
    "embed": ("embed", "token_embed"),
    "classify": ("classify", "token_classify"),
    "token_classify": ("token_classify",),
}
_USES = {
    "generate": "writes text; use /v1/chat/completions, /v1/completions or LLM.generate",
    "embed": "gives embeddings; use /v1/embeddings or LLM.embed",
    "classify": "is a classifier; use /classify or LLM.classify",
    "token_classify": "labels each token; use /pooling or LLM.encode",
}
_VERBS = {
    "generate": "write text",
    "embed": "give embeddings",
    "token_embed": "give embeddings",
    "classify": "classify a text",
    "token_classify": "label tokens",
}


class Served(NamedTuple):
    """The pooler that a request's adapters bring, or else the model's."""

    pooler: Pooler
    head: Head  # the model's, if the pooler is too; an adapter's is known only once it is loaded
    subject: str  # for messages

    def refuse(self, task: str) -> InvalidRequestError:
        use = _USES["generate" if self.pooler.generates else self.pooler.kind]
        return InvalidRequestError(f"{self.subject} cannot {_VERBS[task]}: it {use}")


def served_by(blend: Blend, model: Model) -> Served:
    poolers = {ref.pooler for ref, _ in blend if ref.pooler}
    if len(poolers) > 1:
        raise AdapterError("the adapters of this blend pool in different ways; use one of them")
    subject = "this adapter" if blend else "this model"
    if poolers:
        return Served(poolers.pop(), (), subject)
    return Served(model.pooler, model.head, subject)


@dataclass(frozen=True, kw_only=True)
class PoolingRules:
    task: str
    pooler: Pooler
    head: Head
    method: Method
    width: int  # of each row of the output
    activation: str

    def positions(self, tokens: Sequence[int], num_prefixed: int) -> range:
        """The tokens whose hidden states count. The first `num_prefixed` are a named prompt's."""
        stop = len(tokens)
        if self.method == "ALL":
            if stop * self.width > MAX_POOLED_VALUES:
                raise InvalidRequestError(
                    f"{stop:,} tokens give {stop * self.width:,} values, and a request may have "
                    f"{MAX_POOLED_VALUES:,}; shorten the prompt"
                )
            return range(stop)
        first = 0 if self.pooler.pools_prompt else min(num_prefixed, stop - 1)
        if self.method == "CLS":
            return range(first, first + 1)
        if self.method != "LAST":
            return range(first, stop)
        while stop > 1 and tokens[stop - 1] == self.pooler.pad_token_id:
            stop -= 1
        return range(stop - 1, stop)


def compile_pooling(params: PoolingParams, served: Served, model: Model) -> PoolingRules:
    pooler = served.pooler
    if (task := params.task or pooler.kind) not in _TASKS[pooler.kind]:
        raise served.refuse(task)
    width = pooler.width or model.spec.hidden_size
    if params.dimensions is not None:
        if pooler.kind != "embed":
            raise checks.refuse("dimensions", params.dimensions, "None, except for an embedding")
        width = checks.integer("dimensions", params.dimensions, 1, width)
    activation = "identity" if params.use_activation is False else pooler.activation
    if params.use_activation and pooler.kind == "embed":
        activation = "normalize"
    return PoolingRules(
        task=task,
        pooler=pooler,
        head=served.head,
        method="ALL" if task.startswith("token_") else pooler.method,
        width=width,
        activation=activation,
    )
