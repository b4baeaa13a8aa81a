"""A classifier's labels, activation and pad token, from its config, its tokenizer and its base."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from multigraft.core.adapter import TextFiles
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.peft.head import has_classifier
from multigraft.lora.peft.plan import AdapterPlan
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.json_file import parse_object
from multigraft.model.model import Model
from multigraft.model.pooling.labels import classifier, pad_token_id
from multigraft.model.pooling.pooler import Kind, Pooler
from multigraft.model.pooling.sentence_files import MODULES

ReadFile = Callable[[str], bytes | None]  # None for a file that the adapter does not have

# Parsing a vocabulary takes a tenth of a second, and adapters often have the same one.
_pad_tokens = WeakKeyDictionary[TextFiles, int | None]()


def classifier_of(
    model: Model, plan: AdapterPlan, read: ReadFile, text: TextFiles | None
) -> Pooler:
    base, config = model.pooler, _object(read, CONFIG)
    width = plan.head.width if plan.head else base.width
    kind: Kind = "classify"
    if plan.task_type == "TOKEN_CLS" or (
        plan.task_type != "SEQ_CLS"
        and (base.kind == "token_classify" or "ForTokenClass" in str(config.get("architectures")))
    ):
        kind = "token_classify"
    with as_adapter_error(CONFIG):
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
    pads = pad, base.pad_token_id, pad_token_id(model.settings)
    return replace(pooler, pad_token_id=next((x for x in pads if x is not None), None))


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
    with as_adapter_error():
        return parse_object(name, read(name))


@contextmanager
def as_adapter_error(name: str = "") -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise AdapterError(f"{name}: {error}" if name else str(error)) from error
