"""What an adapter's tensors for the vision tower are for, by their names and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from multigraft.errors import AdapterError
from multigraft.lora.peft.features import WITHOUT_STRENGTH, features_of
from multigraft.lora.peft.limits import HOST_VALUE_COST, Limits
from multigraft.lora.peft.modules import ModuleTensors, TensorMapper
from multigraft.lora.peft.shapes import check_shapes, count_values
from multigraft.lora.tower.modules import TowerTargets, tower_modules


@dataclass(frozen=True)
class TowerPlan:
    modules: Sequence[ModuleTensors] = ()
    refusal: str = ""  # why its tensors cannot be applied, which leaves the adapter to text

    @property
    def num_values(self) -> int:
        return HOST_VALUE_COST * sum(map(count_values, self.modules))

    @property
    def ranks(self) -> Mapping[str, int]:
        return {module.target.name: module.rank for module in self.modules if module.rank}

    @property
    def features(self) -> set[str]:
        return {"vision", *features_of(self.modules)} if self.modules else set()

    @property
    def blends(self) -> bool:
        return WITHOUT_STRENGTH.isdisjoint(self.features)


def plan_tower(
    targets: TowerTargets, mapper: TensorMapper, model: str, limits: Limits, num_others: int
) -> TowerPlan:
    """`num_others` are the values that the rest of the adapter takes of its budget."""
    try:
        if mapper.matcher.config.alora_invocation_tokens:
            raise AdapterError(
                "it is an activated LoRA with tensors for the vision tower, which has no "
                "invocation tokens to wait for; train it on the language model alone"
            )
        plan = TowerPlan(tower_modules(targets, mapper.tower_tensors, mapper.matcher))
        for module in plan.modules:
            check_shapes(module, model)
        limits.check(plan.ranks, num_others + plan.num_values)
    except AdapterError as error:
        return TowerPlan(refusal=str(error))
    return plan
