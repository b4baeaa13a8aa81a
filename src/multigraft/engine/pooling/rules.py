"""What a request's `PoolingParams` mean for its adapters and its model."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from multigraft.api.pooling_params import PoolingParams
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.blend import Blend
from multigraft.model.model import Model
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
    "score": "gives one score; use /classify, /score, /v1/rerank, LLM.classify or LLM.score",
    "token_classify": "labels each token; use /pooling or LLM.encode",
}
_VERBS = {
    "generate": "write text",
    "embed": "give embeddings",
    "token_embed": "give embeddings",
    "classify": "classify a text",
    "token_classify": "label tokens",
    "score": "score a pair of texts",
}
_ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}
_SECONDS_A_WEIGHT, _WEIGHTS_A_VALUE = 3e-10, 16  # of a head, and what pooling a value costs in them


class Served(NamedTuple):
    """The pooler that a request's adapters bring, or else the model's."""

    pooler: Pooler
    head: Head  # the model's, if the pooler is too; an adapter's is known only once it is loaded
    subject: str  # for messages
    is_models: bool = False

    def refuse(self, task: str) -> InvalidRequestError:
        use = self.pooler.purpose
        if use == "classify" and self.pooler.width == 1:
            use = "score"
        return InvalidRequestError(f"{self.subject} cannot {_VERBS[task]}: it {_USES[use]}")


def served_by(blend: Blend, model: Model) -> Served:
    poolers = {ref.pooler for ref, _ in blend if ref.pooler}
    if len(poolers) > 1:
        raise AdapterError("the adapters of this blend pool in different ways; use one of them")
    subject = "this adapter" if blend else "this model"
    if poolers:
        return Served(poolers.pop(), (), subject)
    return Served(model.pooler, model.head, subject, is_models=True)


def require_generation(blend: Blend, model: Model) -> None:
    """Adapters that write text blend, whatever each would give for pooling."""
    parts: list[Blend] = [(each,) for each in blend]
    for part in parts or [blend]:
        if not (served := served_by(part, model)).pooler.generates:
            raise served.refuse("generate")


@dataclass(frozen=True, kw_only=True)
class PoolingRules:
    task: str
    pooler: Pooler
    head: Head
    method: Method
    width: int  # of each row, before the activation
    activation: str
    columns: tuple[int, ...] | None = None  # of a classifier's outputs, those that are kept
    truncate_dim: int | None = None  # cuts each row after the activation
    step_tag_id: int | None = None
    prompt_name: str | None = None
    truncate_to: int | None = None
    row_seconds: float = 0.0  # on the engine thread, for each token

    @property
    def labels(self) -> tuple[str, ...]:
        labels = self.pooler.labels
        return tuple(labels[each] for each in self.columns) if self.columns and labels else labels

    def prompt(self, role: str | None = None) -> str:
        """sentence-transformers' prompt for this request, or for a query or document."""
        prompts, name = dict(self.pooler.prompts), self.prompt_name
        if name is None and role:
            return next((prompts[each] for each in _ROLE_PROMPTS[role] if each in prompts), "")
        return prompts.get(name or self.pooler.default_prompt_name or "", "")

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


def compile_pooling(
    params: PoolingParams, served: Served, model: Model, reads_pairs: bool
) -> PoolingRules:
    pooler = served.pooler
    if pooler.refusal:
        raise InvalidRequestError(f"{served.subject} can only write text: {pooler.refusal}")
    if (task := params.task or pooler.kind) not in _TASKS[pooler.kind]:
        raise served.refuse(task)
    hidden_size, embeds = model.spec.hidden_size, pooler.kind == "embed"
    method = "ALL" if task.startswith("token_") else pooler.method
    for name, applies, where in (
        ("dimensions", embeds, "an embedding"),
        ("returned_token_ids", not embeds, "a classifier"),
        ("step_tag_id", method == "ALL", "the tasks token_classify and token_embed"),
    ):
        if (value := getattr(params, name)) is not None and not applies:
            raise checks.refuse(name, value, f"None, except for {where}")
    width = pooler.width or hidden_size
    dimensions = params.dimensions or (pooler.dimensions if embeds else None)
    weights = sum(each.weight.size for each in served.head) or pooler.width * hidden_size
    weights += _WEIGHTS_A_VALUE * max(width, hidden_size)
    # An adapter's only output is raw, as a reward is, but for a pair it is a reranker's score.
    by_default = pooler.use_activation or (reads_pairs and not served.is_models)
    uses_activation = by_default if params.use_activation is None else params.use_activation
    activation = "normalize" if params.use_activation and embeds else pooler.activation
    return PoolingRules(
        task=task,
        pooler=pooler,
        head=served.head,
        method=method,
        width=checks.integer("dimensions", dimensions, 1, width) if dimensions else width,
        activation=activation if uses_activation else "identity",
        columns=_columns(params.returned_token_ids, width),
        truncate_dim=None if dimensions else pooler.truncate_dim,
        step_tag_id=pooler.step_tag_id if params.step_tag_id is None else params.step_tag_id,
        prompt_name=_prompt_name(params.prompt_name, served),
        truncate_to=params.truncate_prompt_tokens,
        row_seconds=weights * _SECONDS_A_WEIGHT if method == "ALL" else 0.0,
    )


def require_scores(rules: PoolingRules, served: Served, reads_pairs: bool) -> None:
    """A score is a classifier's only output, or the cosine of two embeddings."""
    if rules.pooler.method == "ALL" or rules.pooler.kind == "token_classify":
        raise served.refuse("score")
    if rules.task.startswith("token_"):
        raise InvalidRequestError(
            f"a score needs one vector for a text; leave out the task {rules.task}"
        )
    if reads_pairs and rules.task == "embed":
        raise InvalidRequestError(
            f"{served.subject} scores by the cosine of two embeddings, so it takes no "
            "chat_template, chat_template_kwargs or instruction; leave them out, or use a reranker"
        )
    if reads_pairs and (count := len(rules.columns or range(rules.width))) != 1:
        raise InvalidRequestError(
            f"{served.subject} has {count:,} labels, and a score needs a classifier with one; "
            "use /classify or LLM.classify"
        )


def _columns(wanted: list[int] | None, width: int) -> tuple[int, ...] | None:
    if wanted is None:
        return None
    if not wanted or len(set(wanted)) < len(wanted) or max(wanted) >= width:
        raise checks.refuse("returned_token_ids", wanted, f"different integers below {width}")
    return tuple(wanted)


def _prompt_name(name: str | None, served: Served) -> str | None:
    """In sentence-transformers' files, the prompts query and document are empty if not given."""
    names = [each for each, _ in served.pooler.prompts]
    if name is None or name in names or (names and name in _ROLE_PROMPTS):
        return name
    expected = (
        f"one of {reprlib.repr(names)}" if names else f"None, as {served.subject} has no prompts"
    )
    raise checks.refuse("prompt_name", name, expected)
