"""Find how a whole checkpoint pools, from its config and the files beside it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from multigraft.errors import ModelError
from multigraft.model.causality import refuse_own_code
from multigraft.model.files.damage import describe_damage
from multigraft.model.files.stored import DTYPES, StoredTensor
from multigraft.model.pooling.labels import classifier
from multigraft.model.pooling.pooler import HEAD_NAMES, Dense, Floats, Head, Kind, Pooler
from multigraft.model.pooling.sentence_files import MODULES, file_names, read_sentence_files
from multigraft.model.quantized.tensor import Tensors
from multigraft.model.spec import Spec

Settings = Mapping[str, Any]

CLASSES = r"For(SequenceClassification|TokenClassification|(Process)?RewardModel)"
_METHODS = "from_2_way_softmax", "no_post_processing"
_QWEN_STEP_TAG = 151651  # <extra_0>, which ends each step for Qwen's process reward models
_QWEN_RERANKER = r"(?i)(.*/)?Qwen3-Reranker-[\d.]+B/?"
# The names of a head's layers. Qwen's reward models have two, with a ReLU between them.
_LAYERS = *((name,) for name in HEAD_NAMES), ("score.0", "score.2")


def describe(
    name: str, settings: Settings, spec: Spec, fetch: Callable[[Sequence[str]], Path] | None
) -> tuple[Pooler, Head]:
    """The pooler, and any layers that are not among the weights. `name` is the model's."""
    if answering := _from_tokens(settings):
        return answering, ()
    trained = _trained(settings)
    try:
        if fetch and (fetch([MODULES]) / MODULES).is_file():
            if not trained:
                refuse_own_code(settings, "AutoModel")
            pooler, head = read_sentence_files(_sentence_files(fetch), spec, trained)
            return replace(pooler, generates=not trained), head
    except ModelError as error:
        if trained:
            raise
        return Pooler(refusal=str(error)), ()  # It may still write text.
    if trained:
        return trained, ()
    if settings["model_type"] == "qwen3" and re.fullmatch(_QWEN_RERANKER, name):
        # Its first releases have no file that says what it is.
        pooler = replace(classifier({}, 1), answer_words=("yes", "no"), pair_format="qwen3")
        return replace(pooler, generates=True), ()
    try:
        refuse_own_code(settings, "AutoModel")
    except ModelError as error:
        return Pooler(refusal=str(error)), ()
    return Pooler(), ()


def is_trunk(settings: Settings) -> bool:
    """Whether the class that saved the checkpoint has no head at all."""
    return any(re.search(r"(?<!Head)(?<!Heads)Model$", name) for name in _classes(settings))


def head_tensors(tensors: Tensors) -> Tensors:
    return {k: each for k, each in tensors.items() if k.partition(".")[0] in HEAD_NAMES}


def read_head(tensors: Tensors, hidden_size: int, width: int) -> Head:
    """A classifier's own layers, from its `head_tensors`."""
    modules = tuple(sorted({name.rpartition(".")[0] for name in tensors}))
    if not tensors:
        raise ModelError(
            "config.json names a classifier, and the weights lack score.weight; for a reranker "
            "that answers with a token, give classifier_from_token and method in hf_overrides"
        )
    known = {f"{module}.{part}" for module in modules for part in ("weight", "bias")}
    if modules not in _LAYERS or not tensors.keys() <= known:
        raise ModelError(f"a head of {', '.join(sorted(tensors)[:8])} is not supported")

    def read(name: str, *shape: int) -> Floats:
        if not (tensor := tensors.get(name)) or tensor.shape != shape:
            found = f"has shape {tensor.shape}" if tensor else "is missing"
            raise ModelError(f"{name} {found}; the labels in config.json call for {shape}")
        if isinstance(tensor, StoredTensor) and tensor.dtype not in DTYPES:
            raise ModelError(f"{name} is {tensor.dtype}; only F32, F16 and BF16 are supported")
        return np.ascontiguousarray(tensor.read(), np.float32)

    def layer(module: str, outputs: int, activation: str) -> Dense:
        bias = read(f"{module}.bias", outputs) if f"{module}.bias" in tensors else None
        return Dense(read(f"{module}.weight", outputs, hidden_size), bias, activation)

    inner = (layer(module, hidden_size, "relu") for module in modules[:-1])
    return *inner, layer(modules[-1], width, "identity")


def configured_classifier(settings: Settings, kind: Kind = "classify") -> Pooler:
    """As in transformers, a config that gives no labels has two."""
    names, width = settings.get("id2label"), settings.get("num_labels")
    if type(width) is not int or width < 1:
        width = len(names) if names and isinstance(names, dict) else 2
    is_joined = any(settings.get(key) is False for key in ("use_sep_token", "use_pad_token"))
    pooler = classifier(settings, width, kind)
    return replace(pooler, pair_format="joined") if is_joined else pooler


def _classes(settings: Settings) -> list[str]:
    return [str(name) for name in settings.get("architectures") or ()]


def _trained(settings: Settings) -> Pooler | None:
    found = (match[1] for name in _classes(settings) if (match := re.search(CLASSES, name)))
    match kind := next(found, None):
        case None:
            return None
        case "RewardModel":
            return replace(classifier({}, 1, "token_classify"), use_activation=False)
        case "ProcessRewardModel":
            return replace(classifier({}, 2, "token_classify"), step_tag_id=_QWEN_STEP_TAG)
    refuse_own_code(settings, f"AutoModelFor{kind}")
    is_of_tokens = kind == "TokenClassification"
    return configured_classifier(settings, "token_classify" if is_of_tokens else "classify")


def _from_tokens(settings: Settings) -> Pooler | None:
    """vLLM's keys, with which a language model becomes a classifier."""
    words, method = settings.get("classifier_from_token"), settings.get("method")
    is_qwen = bool(settings.get("is_original_qwen3_reranker"))
    if words is None and not is_qwen:
        return None
    method = _METHODS[0] if is_qwen else method
    if method not in _METHODS:
        raise ModelError(
            f"classifier_from_token needs a method, {' or '.join(_METHODS)}, and has {method!r}"
        )
    is_pair = method == _METHODS[0]
    is_list = isinstance(words, list) and all(isinstance(word, str) for word in words)
    if not (words and is_list) or (is_pair and len(words) != 2):
        expected = 'two tokens, such as ["no", "yes"]' if is_pair else "a list of tokens"
        raise ModelError(f"classifier_from_token is {words!r}; expected {expected}")
    has_separator = any(settings.get(key) for key in ("use_sep_token", "use_pad_token"))
    return replace(
        classifier({"problem_type": settings.get("problem_type")}, 1 if is_pair else len(words)),
        generates=not any(re.search(CLASSES, name) for name in _classes(settings)),
        answer_words=tuple(reversed(words) if is_pair else words),
        pair_format="qwen3" if is_qwen else "tokenizer" if has_separator else "joined",
    )


def _sentence_files(fetch: Callable[[Sequence[str]], Path]) -> dict[str, bytes]:
    def read(name: str) -> bytes:
        try:
            if not (folder / name).is_file():  # Opening a pipe would hang.
                raise ModelError(f"{name} {describe_damage(folder / name)}")
            return (folder / name).read_bytes()
        except OSError as error:
            raise ModelError(f"{name} cannot be read: {error.strerror}") from error

    folder = fetch([MODULES])
    fetch(names := file_names(read(MODULES)))
    return {name: read(name) for name in names if os.path.lexists(folder / name)}
