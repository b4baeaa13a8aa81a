"""What an adapter gives in place of text, by its tensors, the files beside them and its base."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from multigraft.core.adapter import Adapter, AdapterRef, TextFiles
from multigraft.errors import AdapterError
from multigraft.lora.peft.head import has_classifier
from multigraft.lora.peft.limits import HOST_VALUE_COST
from multigraft.lora.peft.plan import AdapterPlan
from multigraft.lora.source.classifier import ReadFile, as_adapter_error, classifier_of
from multigraft.lora.source.pooling_files import is_pooling_file
from multigraft.model.model import Model
from multigraft.model.pooling.answers import answer_head
from multigraft.model.pooling.pooler import Head, Pooler
from multigraft.model.pooling.sentence_files import MODULES, file_names, read_sentence_files


@dataclass(frozen=True)
class Pooling:
    model: Model
    pooler: Pooler | None = None  # None for the model's
    dense: Head = ()  # sentence-transformers' modules

    def digest(self, of_weights: str) -> str:
        if not self.pooler or self.pooler.refusal:
            return of_weights
        return hashlib.sha256((of_weights + self.pooler.digest(self.dense)).encode()).hexdigest()

    def ref(self, ref: AdapterRef) -> AdapterRef:
        if not self.pooler:
            return ref
        size = HOST_VALUE_COST * sum(x.weight.size + len(x.weight) for x in self.dense)
        ref = replace(ref, pooler=self.pooler, num_values=ref.num_values + size)
        if not self.pooler.width:
            return ref
        feature = "dense" if self.pooler.kind == "embed" else "classifier"
        return replace(ref, features=ref.features | {feature}, blends=False)

    def adapter(self, adapter: Adapter) -> Adapter:
        return replace(adapter, digest=self.digest(adapter.digest), head=self._head(adapter.head))

    def _head(self, trained: Head) -> Head:
        if self.dense or (self.pooler and not self.pooler.width):
            return self.dense
        if self.pooler and self.pooler.answer_tokens:
            with as_adapter_error(MODULES):
                return answer_head(self.model, self.pooler.answer_tokens)
        return trained or (self.model.head if self.pooler else ())


def pooling_of(model: Model, plan: AdapterPlan, read: ReadFile, text: TextFiles | None) -> Pooling:
    """An adapter that writes text goes on doing so, whatever keeps it from pooling."""
    base = model.pooler
    try:
        pooler, dense = _pooler(model, plan, read, text)
    except AdapterError as error:
        if not (plan.has_lm_head and base.generates):
            raise
        return Pooling(model, Pooler(refusal=str(error)))
    # An embedder keeps its pooler, or its digest would depend on whether the base writes text.
    is_embedder = pooler.kind == "embed" and not plan.has_lm_head
    if pooler == base and not (plan.head or dense or is_embedder):
        return Pooling(model)
    return Pooling(model, pooler, dense)


def _pooler(
    model: Model, plan: AdapterPlan, read: ReadFile, text: TextFiles | None
) -> tuple[Pooler, Head]:
    """Only an adapter that classifies has its config.json read, since others may have strays."""
    pooler = base = model.pooler
    dense: Head = ()
    if plan.head or (has_classifier(model) and not base.generates):
        pooler = classifier_of(model, plan, read, text)
    elif not plan.has_lm_head:
        pooler = replace(base, generates=False) if base.kind == "embed" else Pooler(generates=False)
    if (modules := read(MODULES)) is not None:
        with as_adapter_error():
            files = {x: data for x in _module_files(modules) if (data := read(x)) is not None}
            trained = pooler if pooler.kind != "embed" else None
            pooler, dense = read_sentence_files(files, model.spec, trained)
        pooler = replace(pooler, generates=plan.has_lm_head and base.generates)
    if pooler.reads_lm_head and plan.changes_lm_head:
        raise AdapterError(
            "it changes the LM head, from whose rows a reranker's scores are made; "
            "merge it with PEFT and serve that as the model"
        )
    return pooler, dense


def _module_files(modules: bytes) -> Iterator[str]:
    for name in file_names(modules):
        if "/" in name and not is_pooling_file(name):
            raise AdapterError(
                f"{MODULES} has a module in {name.partition('/')[0]!r}; expected a folder that is "
                "named as sentence-transformers names it, such as 1_Pooling or 2_Dense"
            )
        yield name
