"""What an adapter gives in place of text, by its tensors, the files beside them and its base."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from multigraft.core.adapter import Adapter, AdapterRef, TextFiles
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.peft.head import has_classifier
from multigraft.lora.peft.plan import HEAD_VALUE_COST, AdapterPlan
from multigraft.lora.source.pooling_files import is_pooling_file
from multigraft.model.files import CONFIG
from multigraft.model.load import Model
from multigraft.model.pooling.answers import answer_head
from multigraft.model.pooling.labels import classifier
from multigraft.model.pooling.pooler import Head, Kind, Pooler
from multigraft.model.pooling.sentence_files import MODULES, file_names, read_sentence_files

ReadFile = Callable[[str], bytes | None]  # None for a file that the adapter does not have

# Parsing a vocabulary takes a tenth of a second, and adapters often have the same one.
_pad_tokens = WeakKeyDictionary[TextFiles, int | None]()


@dataclass(frozen=True)
class Pooling:
    model: Model
    pooler: Pooler | None = None  # None for the model's
    dense: Head = ()  # sentence-transformers' modules
    is_hashed: bool = False  # whether the adapter's own files or tensors decide the pooler

    def digest(self, of_weights: str) -> str:
        if not (self.pooler and self.is_hashed):
            return of_weights
        usual = asdict(Pooler())  # A field that is added later then changes no digest.
        fields = {key: value for key, value in asdict(self.pooler).items() if value != usual[key]}
        layers = [(x.weight.shape, x.bias is None, x.activation) for x in self.dense]
        digest = hashlib.sha256(json.dumps([of_weights, fields, layers], sort_keys=True).encode())
        for layer in self.dense:
            digest.update(layer.weight.tobytes())
            digest.update(b"" if layer.bias is None else layer.bias.tobytes())
        return digest.hexdigest()

    def ref(self, ref: AdapterRef) -> AdapterRef:
        if not self.pooler:
            return ref
        size = HEAD_VALUE_COST * sum(x.weight.size + len(x.weight) for x in self.dense)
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
            with _as_adapter_error(MODULES):
                return answer_head(self.model, self.pooler.answer_tokens)
        return trained or (self.model.head if self.pooler else ())


def pooling_of(model: Model, plan: AdapterPlan, read: ReadFile, text: TextFiles | None) -> Pooling:
    """Only an adapter that classifies has its config.json read, since others may have strays."""
    base, dense = model.pooler, Head()
    pooler, modules = base, read(MODULES)
    if plan.head or (has_classifier(model) and not base.generates):
        pooler = _classifier(model, plan, read, text)
    elif not plan.has_lm_head:
        pooler = replace(base, generates=False) if base.kind == "embed" else Pooler(generates=False)
    if modules is not None:
        with _as_adapter_error():
            files = {x: data for x in _module_files(modules) if (data := read(x)) is not None}
            trained = pooler if pooler.kind != "embed" else None
            pooler, dense = read_sentence_files(files, model.spec.hidden_size, trained)
        pooler = replace(pooler, generates=plan.has_lm_head and base.generates)
    if pooler.reads_lm_head and plan.changes_lm_head:
        if modules is None and base.generates:
            return Pooling(model, Pooler())
        raise AdapterError(
            "it changes the LM head, from which a reranker's score is taken as the base has it; "
            "merge it with PEFT and serve that as the model"
        )
    if max(pooler.answer_tokens, default=0) >= model.spec.vocab_size:
        raise AdapterError(f"{MODULES} scores tokens that {model.name} does not have")
    if pooler == base and not (plan.head or dense):
        return Pooling(model)
    return Pooling(model, pooler, dense, is_hashed=True)


def _module_files(modules: bytes) -> Iterator[str]:
    for name in file_names(modules):
        if "/" in name and not is_pooling_file(name):
            raise AdapterError(
                f"{MODULES} has a module in {name.partition('/')[0]!r}; expected a folder that is "
                "named as sentence-transformers names it, such as 1_Pooling or 2_Dense"
            )
        yield name


def _classifier(model: Model, plan: AdapterPlan, read: ReadFile, text: TextFiles | None) -> Pooler:
    base, config = model.pooler, _object(read, CONFIG)
    width = plan.head.width if plan.head else base.width
    kind: Kind = "classify"
    if plan.task_type == "TOKEN_CLS" or (
        plan.task_type != "SEQ_CLS"
        and (base.kind == "token_classify" or "ForTokenClass" in str(config.get("architectures")))
    ):
        kind = "token_classify"
    with _as_adapter_error(CONFIG):
        if (count := config.get("num_labels")) not in (None, width):
            raise ModelError(f"num_labels is {str(count)[:100]}, and the head has {width} outputs")
        pooler = classifier(config, width, kind)
    pad = pooler.pad_token_id
    if has_classifier(model) and (base.kind, base.width) == (kind, width):
        # The head goes on from the base's, and so does all that the config leaves unsaid.
        pooler = replace(
            base,
            labels=pooler.labels if config.get("id2label") else base.labels,
            activation=pooler.activation if config.get("problem_type") else base.activation,
        )
    elif width == 1 and not _names_activation(config) and read(MODULES) is None:
        # transformers trains one output as a regression, and a reward model's scale has a meaning.
        pooler = replace(pooler, use_activation=False)
    if kind == "token_classify":
        return pooler
    if pad is None and text:
        pad = _pad_tokens[text] if text in _pad_tokens else _tokenizer_pad(read)
        _pad_tokens[text] = pad
    text_config = model.settings.get("text_config") or {}
    pads = pad, base.pad_token_id, *(x.get("pad_token_id") for x in (text_config, model.settings))
    return replace(pooler, pad_token_id=next((x for x in pads if type(x) is int), None))


def _names_activation(config: Mapping[str, Any]) -> bool:
    keys = "problem_type", "sentence_transformers", "sbert_ce_default_activation_function"
    return any(map(config.get, keys))


def _tokenizer_pad(read: ReadFile) -> int | None:
    settings = _object(read, "tokenizer_config.json")
    pad = settings.get("pad_token") or _object(read, "special_tokens_map.json").get("pad_token")
    if not isinstance(pad := pad.get("content") if isinstance(pad, dict) else pad, str):
        return None
    try:
        return next((int(token) for name, token in _tokens(settings, read) if name == pad), None)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise AdapterError("its tokenizer's lists of tokens are damaged; save it again") from None


def _tokens(settings: Mapping[str, Any], read: ReadFile) -> Iterator[tuple[str, Any]]:
    """The tokenizer's tokens with their ids, from its small files first."""
    yield from ((x["content"], i) for i, x in (settings.get("added_tokens_decoder") or {}).items())
    if whole := _object(read, "tokenizer.json"):
        yield from ((x["content"], x["id"]) for x in whole.get("added_tokens") or ())
        vocabulary = whole["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram's, with a score beside each token
            vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
        yield from vocabulary.items()
    else:
        yield from (_object(read, "vocab.json") | _object(read, "added_tokens.json")).items()


def _object(read: ReadFile, name: str) -> dict[str, Any]:
    try:
        value = {} if (data := read(name)) is None else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"its {name} is not valid JSON ({error}); save it again") from error
    if not isinstance(value, dict):
        raise AdapterError(f"its {name} holds no JSON object; save it again")
    return value


@contextmanager
def _as_adapter_error(name: str = "") -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise AdapterError(f"{name}: {error}" if name else str(error)) from error
