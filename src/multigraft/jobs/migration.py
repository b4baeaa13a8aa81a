"""The other digests that a stored output of format 1 may hold for an unchanged adapter."""

from collections.abc import Sequence
from dataclasses import replace

from multigraft.lora.peft.modules import ModuleTensors
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.peft.tensor_info import TensorInfo
from multigraft.model.model import Model


class _IgnoringLayouts(AdapterReader):
    def structure_digest(
        self, modules: Sequence[ModuleTensors], infos: Sequence[TensorInfo]
    ) -> bytes:
        alike = [replace(each, is_swapped=False, is_grouped=False) for each in modules]
        for each in alike:
            each.tensors = {role: info._replace(view=None) for role, info in each.tensors.items()}
        return super().structure_digest(alike, infos)


def first_release_readers(model: Model) -> list[AdapterReader]:
    """The first release read all trainers' layouts alike, and a stored tied head as untied."""
    models = [model, model.untied()] if model.spec.tied_head else [model]
    return [_IgnoringLayouts(each, None, None) for each in models]
