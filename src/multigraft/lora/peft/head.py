"""A classifier's head among an adapter's tensors. Its LoRA is merged, since the head is small."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig
from multigraft.lora.peft.keys import ENDINGS, PREFIX, parse_key
from multigraft.lora.peft.matching import TargetMatcher
from multigraft.lora.peft.tensor_info import Named, TensorInfo
from multigraft.model.model import Model
from multigraft.model.pooling.pooler import HEAD_NAMES, Dense, Floats, Head

_COPY = re.compile(r"\.modules_to_save(?:\.(?!lora_|base_layer\.)[^.]+(?=\.))?(?=\.)")
_FROZEN = ".original_module."
_ROLES = "weight", "bias", "a", "b", "b_bias", "magnitude"


@dataclass(frozen=True)
class HeadTensors:
    tensors: Mapping[str, TensorInfo]  # by role; without a weight, they change the base's head
    width: int
    rank: int
    scale: float

    def read(self, arrays: Mapping[str, Floats], base: Head) -> Head:
        given = {role: arrays[info.name].astype(np.float32) for role, info in self.tensors.items()}
        if "weight" in given:
            weight, bias = given["weight"], given.get("bias")
        elif len(base) == 1:
            weight, bias = base[0].weight, given.get("bias", base[0].bias)
        else:
            raise AdapterError("it has LoRA on a head that is no single layer in the base")
        if self.rank:
            weight = weight + self.scale * np.einsum("or,ri->oi", given["b"], given["a"])
        if "magnitude" in given:
            weight = weight * (given["magnitude"] / np.linalg.norm(weight, axis=1))[:, None]
        if "b_bias" in given:
            bias = self.scale * given["b_bias"] + (0 if bias is None else bias)
        return (Dense(np.ascontiguousarray(weight, np.float32), bias),)


def has_classifier(model: Model) -> bool:
    """A reranker that answers yes or no has no trained head, only rows of its LM head."""
    return model.pooler.kind != "embed" and not model.pooler.reads_lm_head


def may_classify(settings: Mapping[str, Any]) -> bool:
    """By a config alone. Reward models are often saved with the task of a causal LM."""
    modules = f"{settings.get('modules_to_save')} {settings.get('target_modules')}"
    return settings.get("task_type") != "CAUSAL_LM" or any(x in modules for x in HEAD_NAMES)


def is_of_head(path: str) -> bool:
    return path.partition(".")[0] in HEAD_NAMES


def plan_head(
    named: Sequence[Named], config: PeftConfig, matcher: TargetMatcher, model: Model
) -> HeadTensors | None:
    if not (tensors := _by_role(named)):
        return None
    name, inputs = named[0][0].partition(".")[0], model.spec.hidden_size
    if weight := tensors.get("weight"):
        if len(weight.shape) != 2 or not weight.size:
            raise AdapterError(
                f"{weight.name} has shape {weight.shape}, as one process's shard does; under "
                "DeepSpeed ZeRO-3 or FSDP, gather the weights before saving"
            )
        width = weight.shape[0]
    elif not has_classifier(model):
        raise without_head(model)
    else:
        width = model.pooler.width
    needed: dict[str, tuple[int, ...]] = {}
    rank, scale = 0, 1.0
    if tensors.keys() - {"weight", "bias"}:
        rank, scale = matcher.rank_and_scale(name)
        needed = {"a": (rank, inputs), "b": (width, rank)}
        needed |= {"magnitude": (width,)} if config.use_dora else {}
        needed |= {"b_bias": (width,)} if config.lora_bias else {}
    if missing := [role for role in needed if role not in tensors]:
        raise AdapterError(
            f"{PREFIX}{name}.{ENDINGS[missing[0]]} is missing; save the adapter again"
        )
    shapes = {"weight": (width, inputs), "bias": (width,), **needed}
    for role, info in tensors.items():
        if info.shape != shapes.get(role):
            raise AdapterError(
                f"{info.name} has shape {info.shape}; a head of {width} outputs on {model.name} "
                f"needs {shapes.get(role, 'no such tensor')}, so it was made for another model "
                "or another config"
            )
    return HeadTensors(tensors, width, rank, scale)


def without_head(model: Model) -> AdapterError:
    return AdapterError(
        f"it was trained as a classifier, but its head was not saved and {model.name} has none, "
        "so the head's weights are lost. Train it again with task_type SEQ_CLS or TOKEN_CLS and "
        "get_peft_model, or serve the classifier that it was trained on as the model. If it "
        'writes text, set "task_type": "CAUSAL_LM" in its config'
    )


def _by_role(named: Sequence[Named]) -> dict[str, TensorInfo]:
    """Releases of PEFT save the trained copy under the head's name, under its own, or both."""
    found: dict[str, tuple[str, TensorInfo]] = {}
    for path, info in sorted(named, key=lambda each: bool(_COPY.search(each[0]))):
        if _FROZEN in path:
            continue
        key = parse_key(_COPY.sub("", path))
        if not key or key.module not in HEAD_NAMES or key.role not in _ROLES:
            raise AdapterError(
                f"{info.name} is not a tensor of a head that is one linear layer, with or without "
                "LoRA; train the adapter on one of transformers' own classes for classification"
            )
        first_path, first = found.setdefault(key.role, (path, info))
        if first is not info and bool(_COPY.search(path)) == bool(_COPY.search(first_path)):
            raise AdapterError(f"{first.name} and {info.name} name one tensor; remove one")
    return {role: info for role, (_, info) in found.items()}
