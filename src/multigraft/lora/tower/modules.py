"""Group an adapter's tensors for the vision tower by module, and check them against its config."""

import math
from collections.abc import Sequence

from multigraft.errors import AdapterError
from multigraft.lora.peft.keys import ENDINGS, PREFIX, parse_key, saved_module_of
from multigraft.lora.peft.matching import TargetMatcher
from multigraft.lora.peft.modules import (
    TUNED,
    ModuleTensors,
    not_targeted,
    tuned_roles,
    unchangeable,
)
from multigraft.lora.peft.target_modules import TargetModule, find_target_modules
from multigraft.lora.peft.tensor_info import Named, TensorInfo
from multigraft.lora.trainers.view import Reshaped, View
from multigraft.model.vision.tower import Vision


class TowerTargets:
    """A tower's modules and parameters."""

    def __init__(self, vision: Vision) -> None:
        tower, self._own_name = vision.tower, vision.own_name
        table = TargetModule(tower.table.module, "table", tower.table)
        targets = [*find_target_modules(tower.ops).values(), table]
        self._modules = {x.name: x for x in targets if not _is_bare(x)}
        self._parameters = {x.name: x for x in targets if _is_bare(x)}
        # `target_parameters` saves LoRA on a bare matrix under the name of the module that has it.
        self._owners = {
            x.name.rpartition(".")[0]: x for x in self._parameters.values() if x.kind == "linear"
        }

    def find(self, path: str, info: TensorInfo) -> tuple[TargetModule, str, str]:
        """The tensor's target, the trainer's name for that, and the tensor's role."""
        path = path.replace(".base_layer.", ".")
        if target := self._parameters.get(self._own_name(path) or ""):
            return target, path, "weight"
        if (key := parse_key(path)) and (name := self._own_name(key.module)):
            if target := self._modules.get(name):
                return target, key.module, key.role
            if key.role in ("a", "b") and (target := self._owners.get(name)):
                return target, key.module + target.name.removeprefix(name), key.role
            if target := self._parameters.get(f"{name}.weight"):
                raise unchangeable(info, target)
        raise AdapterError(
            f"{info.name} fits no module of the vision tower; use the base it was made for, or "
            "merge it with PEFT and serve that as the model"
        )


def tower_modules(
    targets: TowerTargets, named: Sequence[Named], matcher: TargetMatcher
) -> list[ModuleTensors]:
    """A module that the config targets may have no tensors, as under a text model's class."""
    modules: dict[str, ModuleTensors] = {}
    names: dict[str, str] = {}  # in the trainer's model
    for path, info in named:
        if saved_module_of(path):  # PEFT saves spare copies beside the trained one.
            continue
        target, name, role = targets.find(path, info)
        module = modules.setdefault(target.name, ModuleTensors(target, target.weight.shape))
        if role in module.tensors:
            first = module.tensors[role].name
            raise AdapterError(f"{first} and {info.name} name one tensor; remove one")
        module.tensors[role] = _as_matrix(info, role, target)
        names[target.name] = name
    for name, module in modules.items():
        _fill(module, names[name], matcher)
    return [module for _, module in sorted(modules.items())]


def _fill(module: ModuleTensors, name: str, matcher: TargetMatcher) -> None:
    target, tensors = module.target, module.tensors
    module.is_saved = matcher.is_saved(name)
    module.tokens = matcher.tokens(name, is_embedding=False)
    needed = [] if TUNED.isdisjoint(tensors) else _needed_roles(module, name, matcher)
    if extra := min(TUNED.intersection(tensors).difference(needed), default=None):
        raise not_targeted(tensors[extra])
    needed += ["tokens"] if module.tokens else []
    if missing := [role for role in needed if role not in tensors]:
        raise AdapterError(
            f"{PREFIX}{name}.{ENDINGS[missing[0]]} is missing; save the adapter again"
        )
    if module.rank and target.weight.transposed:  # PEFT takes a bare matrix as it is stored.
        tensors["a"], tensors["b"] = _transposed(tensors["b"]), _transposed(tensors["a"])


def _needed_roles(module: ModuleTensors, name: str, matcher: TargetMatcher) -> list[str]:
    target = module.target
    if module.is_saved or target.kind == "norm":
        return []
    if matcher.has_parameter(parameter := name if _is_bare(target) else f"{name}.weight"):
        module.rank, module.scale = matcher.rank_and_scale(parameter)
        return ["a", "b"]
    # Unsloth matches Gemma 4's clipped layers, and adapts the linear layer inside each.
    for spelling in () if _is_bare(target) else (name, name.removesuffix(".linear"), target.name):
        if not matcher.config.target_modules or matcher.has_module(spelling, lambda: True):
            return tuned_roles(module, spelling, matcher)
    return []


def _as_matrix(info: TensorInfo, role: str, target: TargetModule) -> TensorInfo:
    """A convolution whose stride is its kernel is a linear layer on each patch."""
    shape = info.shape
    if target.kind == "parameter":
        shape = target.weight.shape if info.size == math.prod(target.weight.shape) else shape
    elif len(shape) <= 2:
        return info
    elif target.kind == "table":  # Gemma 4 stacks a table for each axis.
        shape = math.prod(shape[:-1]), shape[-1]
    elif role in ("magnitude", "ia3"):
        shape = (info.size,) if role == "magnitude" else (info.size, 1)
    else:
        shape = shape[0], math.prod(shape[1:])
    return info._replace(shape=shape, view=Reshaped(shape))


def _transposed(info: TensorInfo) -> TensorInfo:
    if info.view:
        raise AdapterError(f"{info.name} is not a matrix as PEFT saves it; save the adapter again")
    return info._replace(shape=info.shape[::-1], view=View(is_transposed=True))


def _is_bare(target: TargetModule) -> bool:
    """Whether it is a parameter with no layer of its own, as Gemma 3's projector is."""
    return target.kind == "parameter" or target.weight.module == target.weight.name
