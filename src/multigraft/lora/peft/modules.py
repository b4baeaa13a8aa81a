"""Group an adapter's tensors by module, and check their names against its config."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import CLASSIFYING_TASKS, PeftConfig
from multigraft.lora.peft.head import has_classifier, is_of_head, plan_head, without_head
from multigraft.lora.peft.keys import (
    ENDINGS,
    PREFIX,
    Key,
    is_of_tower,
    is_outside_decoder,
    parse_key,
    saved_module_of,
)
from multigraft.lora.peft.matching import TargetMatcher
from multigraft.lora.peft.target_modules import STACKS, Kind, TargetModule
from multigraft.lora.peft.tensor_info import Named, TensorInfo
from multigraft.lora.trainers.gguf import gguf_scale
from multigraft.lora.trainers.layouts import TrainerLayout
from multigraft.lora.trainers.modules import trainer_targets
from multigraft.model.model import Model

TUNED = {"a", "b", "b_bias", "table_a", "table_b", "magnitude", "ia3"}
_NUMBER = re.compile(r"\.\d+\b")  # of a layer or an expert
_SWAP_FIXED = (0, 19, 1)  # Earlier releases of PEFT took every stack for a transposed one.


@dataclass
class ModuleTensors:
    """All that an adapter holds for one module."""

    target: TargetModule
    shape: tuple[int, ...]  # of the module's weight in the trainer's model
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by role
    rank: int = 0
    scale: float = 1.0
    tokens: tuple[int, ...] = ()  # the rows that the tensor `tokens` replaces
    is_saved: bool = False  # through `modules_to_save`
    scales_input: bool = False  # under IA3
    is_swapped: bool = False  # a stack whose A is as wide as the outputs, and B as the inputs
    is_grouped: bool = False  # a stack whose B has each expert's columns side by side

    @property
    def lora_roles(self) -> tuple[str, str]:
        return ("table_a", "table_b") if self.target.kind == "table" else ("a", "b")


class TensorMapper:
    """Assigns each of an adapter's tensors to a module, reports it as unused, or refuses it."""

    def __init__(
        self,
        model: Model,
        targets: dict[str, TargetModule],
        config: PeftConfig,
        infos: Sequence[TensorInfo],
    ) -> None:
        self.modules: dict[str, ModuleTensors] = {}
        self.unused_tensors: list[str] = []
        self.tower_tensors: list[Named] = []
        layout = TrainerLayout(model, targets, config, infos)
        self._model, self._config, self._name_map = model, layout.config, layout.name_map
        self._names, self._ranks = model.spec.names, layout.ranks
        self.matcher = TargetMatcher(layout.config)
        self._ties = config.ensure_weight_tying and model.spec.tied_head
        named = list(self._in_use(layout))
        self.head = plan_head([x for x in named if is_of_head(x[0])], config, self.matcher, model)
        is_classifier = bool(self.head) or config.task_type in CLASSIFYING_TASKS
        self.has_lm_head = not (is_classifier or layout.name_map.is_bare)  # in the trainer's model
        keyed = [(path, parse_key(path), info) for path, info in named if not is_of_head(path)]
        tuned = {self._name_map.to_engine(key.module) for _, key, _ in keyed if key}
        self._targets = trainer_targets(model.spec, layout.targets, tuned)
        if is_classifier and not self.head and not has_classifier(model):
            raise without_head(model)
        if not self.has_lm_head:
            self._targets = {k: v for k, v in self._targets.items() if k != self._names.head}
        for path, key, info in keyed:
            self._add(info, path, key)
        self._tuned = [name for name, m in self.modules.items() if not TUNED.isdisjoint(m.tensors)]
        self.is_tuned = bool(self._tuned or (self.head and self.head.rank))  # outside the tower
        if not (self.is_tuned or self.tower_tensors):
            raise self._without_tensors()
        kinds = {module.target.kind for module in self.modules.values()}
        self._has_single_experts = "expert" in kinds
        # Unsloth has named stacks in the config even where the model that it trained had none.
        self._may_have_stacks = "stack" in kinds or not config.origin.is_unsloth
        for name, target in self._targets.items():
            if target.kind != "parameter":
                self._fill(self.modules.get(name) or ModuleTensors(target, target.weight.shape))
        self._orient([module for module in self.modules.values() if module.target.kind == "stack"])

    @cached_property
    def _trained_kinds(self) -> set[str]:
        return set(map(_kind, self._tuned))

    def _without_tensors(self) -> AdapterError:
        kind = "IA3" if self._config.peft_type == "IA3" else "LoRA"
        if self.unused_tensors:
            return AdapterError(
                f"its only {kind} tensors are for modules that change no answer of this model, "
                f"such as {self.unused_tensors[0]}; target the language model's modules"
            )
        return AdapterError(
            f"it holds no {kind} tensors; save it with PEFT's save_pretrained, and under "
            "DeepSpeed ZeRO-3 or FSDP gather the weights first"
        )

    def _orient(self, stacks: Sequence[ModuleTensors]) -> None:
        """Shapes outrank peft_version, which a converter may copy. Square stacks show nothing."""
        origin = self._config.origin
        is_old = origin.peft_version is not None and origin.peft_version < _SWAP_FIXED
        is_swapped = is_old and not any(module.target.weight.transposed for module in stacks)
        for module in stacks:
            outputs, inputs = module.shape
            if outputs != inputs and (a := module.tensors.get("a")):
                is_swapped = a.shape[1:] == (outputs,)
                break
        for module in stacks:
            module.is_swapped = is_swapped
            module.is_grouped = module.target.name.rpartition(".")[2] in origin.grouped_stacks

    def _in_use(self, layout: TrainerLayout) -> Iterator[Named]:
        dropped = tuple(f"{self._name_map.to_trainer(name)}." for name in self._names.unused)
        vision = self._model.vision
        for path, info in layout:
            if vision and is_of_tower(path) and not vision.is_unused(vision.own_name(path) or ""):
                self.tower_tensors.append((path, info))
            elif is_outside_decoder(path) or path.startswith(dropped):
                self.unused_tensors.append(info.name)
            else:
                yield path, info

    def _add(self, info: TensorInfo, path: str, key: Key | None) -> None:
        target = key and self._target(key.module, key.depth)
        if key and target and (key.role != "frozen" or self._is_tied(target)):
            role = key.role
        elif target := self._find(path.replace(".base_layer", ""), "parameter"):
            role = "weight"
        elif (saved := saved_module_of(path)) and self._is_saved(saved):
            return  # PEFT saves spare copies beside the trained one, and no answer depends on them.
        else:
            raise self._misfit(info, key)
        module = self.modules.setdefault(target.name, ModuleTensors(target, target.weight.shape))
        if (first := module.tensors.setdefault(role, info)) is not info:
            raise AdapterError(f"{first.name} and {info.name} name one tensor; remove one")

    def _misfit(self, info: TensorInfo, key: Key | None) -> AdapterError:
        if key and (target := self._find(f"{key.module}.weight", "parameter")):
            return unchangeable(info, target)
        example = next(each.name for each in self._targets.values() if each.kind == "linear")
        return AdapterError(
            f"{info.name} is not a tensor that an adapter can have on {self._model.name}; "
            f"expected names such as {PREFIX}{example}.{ENDINGS['a']}. "
            "Use the base it was made for, or merge it with PEFT and serve that as the model"
        )

    def _find(self, name: str, kind: Kind) -> TargetModule | None:
        target = self._targets.get(self._name_map.to_engine(name))
        return target if target and target.kind == kind else None

    def _target(self, module_name: str, depth: int) -> TargetModule | None:
        if target := self._targets.get(self._name_map.to_engine(module_name)):
            return None if target.kind == "parameter" else target
        # Stacks share one module, so only the nesting of PEFT's layers tells them apart.
        names = [f"{module_name}.{stack}" for stack in ("weight", *reversed(STACKS))]
        names = [name for name in names if self._find(name, "stack")]
        names = [name for name in names if self.matcher.has_parameter(name)] or names
        return self._find(names[depth], "stack") if depth < len(names) else None

    def _is_tied(self, target: TargetModule) -> bool:
        return self._model.spec.tied_head and target.name in (self._names.embed, self._names.head)

    def _is_saved(self, module_name: str) -> bool:
        if self._ties and self._name_map.to_engine(module_name) == self._names.head:
            return self.matcher.saves_embeddings
        return self.matcher.is_saved(module_name)

    def _fill(self, module: ModuleTensors) -> None:
        target, tensors = module.target, module.tensors
        name = self._name_map.to_trainer(target.name)
        module.is_saved = self._is_saved(name)
        module.tokens = self.matcher.tokens(name, is_embedding=target.name == self._names.embed)
        needed = self._tuned_roles(module, name)
        if extra := min(TUNED.intersection(tensors).difference(needed), default=None):
            raise not_targeted(tensors[extra])
        # A tied head may take its weight and its trained tokens from the embedding.
        if not (self._is_tied(target) and target.name == self._names.head):
            needed += ["tokens"] if module.tokens else []
            if module.is_saved and target.kind not in ("stack", "expert", "slice", "part"):
                needed.append("weight")
        needed += ["bias"] if module.is_saved and target.bias else []
        if missing := [role for role in needed if role not in tensors]:
            raise AdapterError(
                f"{PREFIX}{name}.{ENDINGS[missing[0]]} is missing, though the config targets its "
                "module; save the adapter again, and check that it was made for this model"
            )
        if tensors or target.by_token or target.name == self._names.head:
            self.modules[target.name] = module

    def _tuned_roles(self, module: ModuleTensors, name: str) -> list[str]:
        """The roles that PEFT's layer has in this module. Also sets the rank and the scale."""
        config, kind = self._config, module.target.kind
        parameter = name if kind == "stack" else f"{name}.weight"
        if module.is_saved or kind == "norm" or (kind == "stack" and not self._may_have_stacks):
            return []
        if kind in ("stack", "router", "linear") and self.matcher.has_parameter(parameter):
            module.rank, module.scale = self.matcher.rank_and_scale(parameter)
            return ["a", "b"]
        if not self._is_target(module, name):
            return []
        roles = tuned_roles(module, name, self.matcher)
        if rank := self._ranks.get(module.target.name):
            module.rank, module.scale = rank, gguf_scale(config, rank)
        return roles

    def _is_target(self, module: ModuleTensors, name: str) -> bool:
        target, is_present = module.target, not TUNED.isdisjoint(module.tensors)
        if target.kind == "stack":
            return False
        # Since transformers 5, experts and routers are not the linear layers that a name can match.
        if target.kind in ("expert", "router") and not (is_present or self._has_single_experts):
            # Gemma 4's router still is one, which shows in the tensors of other layers.
            is_linear = target.kind == "router" and _kind(target.name) in self._trained_kinds
            if self._config.target_parameters or not is_linear:
                return False
        # PEFT picks absent targets by the model's type, and drops a tied head from the list.
        if not self._config.target_modules or (self._ties and target.name == self._names.head):
            return is_present
        return self.matcher.has_module(name, lambda: _kind(target.name) in self._trained_kinds)


def tuned_roles(module: ModuleTensors, name: str, matcher: TargetMatcher) -> list[str]:
    """The roles of PEFT's layer in a module that is a target. Also sets the rank and the scale."""
    config = matcher.config
    if config.peft_type == "IA3":
        if config.feedforward_modules is not None:
            module.scales_input = matcher.is_feedforward(name)
        elif vector := module.tensors.get("ia3"):
            module.scales_input = vector.shape[:1] == (1,)
        return ["ia3"]
    module.rank, module.scale = matcher.rank_and_scale(name)
    extras = {"magnitude": config.use_dora, "b_bias": config.lora_bias}
    return [*module.lora_roles, *(role for role, is_on in extras.items() if is_on)]


def not_targeted(info: TensorInfo) -> AdapterError:
    return AdapterError(
        f"{info.name} is for a module or an option that the config does not target or turn on, "
        "so PEFT would ignore it; use the config it was trained with"
    )


def unchangeable(info: TensorInfo, target: TargetModule) -> AdapterError:
    return AdapterError(
        f"{info.name} changes {target.name}, and an adapter can change only linear layers, "
        "embeddings and norms; leave it untrained, or merge with PEFT and serve that as the model"
    )


def _kind(module_name: str) -> str:
    """The module's name without the numbers of its layer and its expert."""
    return _NUMBER.sub("", module_name)
