"""Linear layers that a trainer's own model has in place of those of transformers."""

from collections.abc import Collection, Iterator, Mapping

from multigraft.lora.peft.target_modules import Place, TargetModule
from multigraft.model.blocks.block import Block
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.blocks.recurrent import GatedDeltaNet, Mamba2
from multigraft.model.operands import Weight
from multigraft.model.spec import Spec

Targets = Mapping[str, TargetModule]
_Parts = tuple[tuple[str, int], ...]  # each one's name and number of outputs, from the top


def trainer_targets(spec: Spec, targets: Targets, tuned: Collection[str]) -> Targets:
    """The targets as they were in the model that has the modules in `tuned`."""
    if not (unknown := {name for name in tuned if name not in targets}):
        return targets
    splits = (_split(block) for layer in spec.layers for block in layer)
    for split in dict.fromkeys(filter(None, splits)):
        parts = {part.name: part for part in _parts(*split, len(spec.layers), targets)}
        if not unknown.isdisjoint(parts):
            wholes = {part.place.module for part in parts.values() if part.place}
            targets = {name: each for name, each in targets.items() if name not in wholes} | parts
    if any("_projs." in name for name in unknown):
        kept = {name: t for name, t in targets.items() if t.kind not in ("stack", "expert")}
        targets = kept | {each.name: each for each in _single_experts(targets)}
    return targets


def _parts(module: str, parts: _Parts, num_layers: int, targets: Targets) -> Iterator[TargetModule]:
    for index in range(num_layers):
        if whole := targets.get(module.format(index)):
            start, (outputs, inputs) = 0, whole.weight.shape
            for part, length in parts:
                name = part.format(index)
                place = Place(whole.name, range(start, start + length), outputs)
                yield TargetModule(name, "part", Weight(name, (length, inputs)), place=place)
                start += length


def _split(block: Block) -> tuple[str, _Parts] | None:
    """A fused projection that some trainer splits, and its parts."""
    if isinstance(block, GatedDeltaNet):  # Tinker's
        keys, stem = block.num_key_heads * block.key_size, f"{block.module}.in_proj_"
        values = block.num_value_heads * block.value_size
        return f"{stem}qkv", ((f"{stem}q", keys), (f"{stem}k", keys), (f"{stem}v", values))
    if isinstance(block, Mamba2):  # Tinker's, which leaves B, C and dt as they are
        inner, stem = block.num_heads * block.head_size, block.module
        return f"{stem}.in_proj", ((f"{stem}.gate_proj", inner), (f"{stem}.x_proj", inner))
    if isinstance(block, Mlp) and block.up[0].endswith(".shared_mlp.input_linear"):  # mlx-lm's
        stem, inner = block.up[0].replace("shared_mlp.input_linear", "mlp"), block.inner_size
        return block.up[0], ((f"{stem}.gate_proj", inner), (f"{stem}.up_proj", inner))
    return None


def _single_experts(targets: Targets) -> Iterator[TargetModule]:
    """To quantize gpt-oss, Unsloth makes each stack a list of layers, such as `down_projs`."""
    for stack in targets.values():
        for index, modules in enumerate(stack.experts):
            yield stack._replace(name=f"{stack.name}s.{index}", kind="slice", experts=(modules,))
