"""What a transformers config says about a classifier: its labels and its activation."""

import reprlib
from collections.abc import Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.pooling.pooler import Kind, Pooler

_PROBLEMS = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_TORCH_ACTIVATIONS = {"Identity": "identity", "ReLU": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}


def classifier(config: Mapping[str, Any], width: int, kind: Kind = "classify") -> Pooler:
    """The pooler of a head with `width` outputs. The caller puts a file's name before an error."""
    return Pooler(
        kind=kind,
        generates=False,
        method="LAST" if kind == "classify" else "ALL",
        width=width,
        activation=_activation(config, width),
        labels=_labels(config.get("id2label"), width),
        pad_token_id=pad_token_id(config) if kind == "classify" else None,
    )


def pad_token_id(config: Mapping[str, Any]) -> int | None:
    text, pad = config.get("text_config"), config.get("pad_token_id")
    pad = text.get("pad_token_id") if pad is None and isinstance(text, dict) else pad
    return pad if type(pad) is int else None


def torch_activation(key: str, name: object) -> str:
    """The activation that the path of a class in `torch.nn` stands for."""
    package, _, last = str(name).rpartition(".")
    if not package.startswith("torch.") or last not in _TORCH_ACTIVATIONS:
        raise ModelError(
            f"{key} is {str(name)[:100]!r}; expected torch.nn's {', '.join(_TORCH_ACTIVATIONS)}"
        )
    return _TORCH_ACTIVATIONS[last]


def _activation(config: Mapping[str, Any], width: int) -> str:
    # Before version 5.4, sentence-transformers kept a cross-encoder's activation in config.json.
    section = config.get("sentence_transformers")
    if isinstance(section, dict) and (name := section.get("activation_fn")):
        return torch_activation("activation_fn", name)
    if name := config.get(key := "sbert_ce_default_activation_function"):
        return torch_activation(key, name)
    problem = config.get("problem_type") or "single_label_classification"
    if not isinstance(problem, str) or problem not in _PROBLEMS:
        raise ModelError(
            f"problem_type is {reprlib.repr(problem)}; expected one of {', '.join(_PROBLEMS)}"
        )
    return "sigmoid" if width == 1 and problem != "regression" else _PROBLEMS[problem]


def _labels(names: object, width: int) -> tuple[str, ...]:
    if not names:
        return tuple(f"LABEL_{index}" for index in range(width))
    keys = [str(index) for index in range(width)]
    if not isinstance(names, dict) or names.keys() != set(keys):
        raise ModelError(
            f"id2label is {reprlib.repr(names)}, and the head has {width} outputs; expected a "
            f"name for each id from 0 to {width - 1}"
        )
    return tuple(str(names[key]) for key in keys)
