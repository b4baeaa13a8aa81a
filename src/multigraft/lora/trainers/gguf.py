"""Undo what llama.cpp's convert_lora_to_gguf.py does to an adapter's tensors.

It changes B's rows and A's columns as it changes those of the weight that they belong to.
"""

import math
import reprlib
from collections.abc import Iterator, Sequence

import numpy as np

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig
from multigraft.lora.peft.keys import ENDINGS
from multigraft.lora.peft.target_modules import Place, TargetModule
from multigraft.lora.peft.tensor_info import Named, TensorInfo
from multigraft.lora.trainers.modules import Targets
from multigraft.lora.trainers.view import GgufView
from multigraft.model.gguf.names import ARCHITECTURES, gguf_name
from multigraft.model.gguf.places import Order, Part, gguf_places, is_of
from multigraft.model.model import Model
from multigraft.model.operands import Weight

_A, _B = ".lora_a", ".lora_b"


class GgufLayout:
    """A file's tensors under PEFT's names, with the ranks that their shapes show."""

    def __init__(
        self, model: Model, targets: Targets, architecture: str, infos: Sequence[TensorInfo]
    ) -> None:
        if not is_of(architecture, model.spec):
            raise AdapterError(
                f"its general.architecture is {reprlib.repr(architecture)}, and {model.name} is "
                f"{model.spec.model_type}, so it was made for another model"
            )
        self._model, self._infos = model, {info.name: info for info in infos}
        self._places = gguf_places(architecture, model.spec, model.program)
        self._unused = {
            "blk.{}.{}.weight".format(*gguf_name(module, ARCHITECTURES[architecture])): module
            for module in model.spec.names.unused
        }
        self.targets = dict(targets)  # with parts in place of a layer that the converter splits
        self.ranks: dict[str, int] = {}  # by module
        self._wholes = targets
        self.named = [named for info in infos for named in self._convert(info)]

    def _convert(self, info: TensorInfo) -> Iterator[Named]:
        name = info.name.removesuffix(_A).removesuffix(_B)
        if module := self._unused.get(name):
            yield f"{module}.{ENDINGS['a']}", info
        elif name not in self._places:
            raise AdapterError(
                f"{info.name} is not a tensor that an adapter can have on {self._model.name}; "
                "use the base it was made for"
            )
        elif name == info.name:
            yield self._norm(info, self._places[name][0].weight)
        elif missing := {name + _A, name + _B} - self._infos.keys():
            raise AdapterError(f"{min(missing)} is missing; convert the adapter again")
        elif info.name == name + _A:
            yield from self._pair(name, info, self._infos[name + _B])
        elif info.name != name + _B:
            raise AdapterError(f"{info.name} is neither A nor B; convert the adapter again")

    def _norm(self, info: TensorInfo, weight: Weight) -> Named:
        target = self._wholes.get(weight.name.rpartition(".")[0])
        if not target or target.kind != "norm":
            raise AdapterError(
                f"{info.name} is a whole weight, and a GGUF LoRA may have only those of norms; "
                "pass the adapter as PEFT saved it"
            )
        return weight.name, _viewed(info, info.shape, GgufView(shift=weight.offset))

    def _pair(self, name: str, a: TensorInfo, b: TensorInfo) -> Iterator[Named]:
        parts, rank = self._places[name], b.shape[-1]
        target = self._wholes.get(parts[0].weight.module)
        if not target or target.kind not in ("linear", "router", "expert", "table"):
            raise AdapterError(f"{a.name} is LoRA on a weight that is no linear layer or embedding")
        if target.kind == "table":
            rows, width = target.weight.shape
            self._check(a, (rows, rank) if target.by_token else (rank, rows))
            self._check(b, (width, rank))
            self.ranks[target.name] = rank
            view = GgufView(is_transposed=target.by_token)
            yield f"{target.name}.{ENDINGS['table_a']}", _viewed(a, (rank, rows), view)
            yield f"{target.name}.{ENDINGS['table_b']}", b
            return
        outputs, inputs = sum(len(part.rows) for part in parts), target.weight.shape[1]
        if is_stacked := "_exps." in name:
            count = len(parts) // (2 if "gate_up" in name else 1)
            outputs //= count
            # A first axis of 1 holds an A or a B that all the experts share.
            self._check(a, (count, rank, inputs), (1, rank, inputs))
            self._check(b, (count, outputs, rank), (1, outputs, rank))
        else:
            self._check(a, (rank, inputs))
            self._check(b, (outputs, rank))
        start = 0
        for part in parts:
            (expert, first), length = divmod(start, outputs), len(part.rows)
            of_a, of_b = (expert % x.shape[0] if is_stacked else None for x in (a, b))
            is_whole = length == part.weight.shape[0]
            module = part.weight.module if is_whole else self._split(name, part)
            span = (first, first + length) if length < outputs else None
            view = GgufView(of_a, columns=_inverse(part.columns))
            yield f"{module}.{ENDINGS['a']}", _viewed(a, (rank, inputs), view)
            view = GgufView(of_b, span, _inverse(part.rows) if is_whole else None)
            yield f"{module}.{ENDINGS['b']}", _viewed(b, (length, rank), view)
            self.ranks[module], start = rank, start + length

    def _split(self, name: str, part: Part) -> str:
        """Make a target of some outputs of a layer, and return its name."""
        whole, (outputs, inputs) = part.weight.module, part.weight.shape
        module = f"{whole}.{name.split('.')[-2]}"
        weight, place = Weight(module, (len(part.rows), inputs)), Place(whole, part.rows, outputs)
        self.targets.pop(whole, None)
        self.targets[module] = TargetModule(module, "part", weight, place=place)
        return module

    def _check(self, info: TensorInfo, *shapes: tuple[int, ...]) -> None:
        if info.shape not in shapes:
            raise AdapterError(
                f"{info.name} has shape {info.shape}; {self._model.name} needs {shapes[0]}, "
                "so it was made for another model"
            )


def gguf_scale(config: PeftConfig, rank: int) -> float:
    """llama.cpp takes an alpha of 0 to mean that there is none."""
    alpha = config.lora_alpha
    return alpha / (math.sqrt(rank) if config.use_rslora else rank) if alpha else 1.0


def _inverse(order: range | Order | None) -> tuple[int, ...] | None:
    is_in_order = order is None or isinstance(order, range)
    return None if is_in_order else tuple(np.argsort(np.asarray(order)).tolist())


def _viewed(info: TensorInfo, shape: tuple[int, ...], view: GgufView) -> TensorInfo:
    return info if view == GgufView() else info._replace(shape=shape, view=view)
