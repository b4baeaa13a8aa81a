"""Give the tensors of other trainers the names and shapes that PEFT saves."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig
from multigraft.lora.peft.keys import ENDINGS, is_outside_decoder, unwrapped, without_adapter_name
from multigraft.lora.peft.tensor_info import Named, TensorInfo
from multigraft.lora.trainers.gguf import GgufLayout
from multigraft.lora.trainers.modules import Targets
from multigraft.lora.trainers.names import ModuleNameMap
from multigraft.lora.trainers.view import View
from multigraft.model.blocks.attention import Attention
from multigraft.model.model import Model

# mlx-lm and Tinker save A or B of all a layer's experts as one tensor of three axes.
_EXPERTS = re.compile(
    r"(?:(?:model|language_model|backbone)\.)+layers\.(\d+)\.(?:\w+\.)?"
    r"(?:switch_mlp|switch_glu|experts)\.(\w+)\.lora_([abAB])(?:\.weight)?"
)
# Each projection's place in an expert, by the number of projections that an expert has.
_EXPERT_PARTS = {
    3: {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2},
    2: {"up_proj": 0, "w1": 0, "fc1": 0, "down_proj": 1, "w2": 1, "fc2": 1},
}
_HEAD_ALIASES = "model.unembed_tokens", "model.lm_head"
_MLX_ROLES = {"lora_a": "a", "lora_b": "b", "m": "magnitude"}
_TRANSPOSED = View(is_transposed=True)


class TrainerLayout:
    """Yields an adapter's tensors as PEFT names them. `config` adds what the trainer omits."""

    def __init__(
        self, model: Model, targets: Targets, config: PeftConfig, infos: Sequence[TensorInfo]
    ) -> None:
        self._spec = spec = model.spec
        self.targets, self.config = targets, config
        self.ranks: dict[str, int] = {}  # by module, where the config has none
        if (architecture := config.origin.gguf_architecture) is not None:
            gguf = GgufLayout(model, targets, architecture, infos)
            self._named, self.targets, self.ranks = gguf.named, gguf.targets, gguf.ranks
        else:
            paths = without_adapter_name([unwrapped(info.name) for info in infos])
            self._named = [(path, each) for path, each in zip(paths, infos, strict=True) if path]
        inside = (path for path, _ in self._named if not is_outside_decoder(path))
        self.name_map = ModuleNameMap(inside, spec.names, targets, config.task_type == "CAUSAL_LM")
        self._rename_head()
        self._paths = [path for path, _ in self._named]
        self._has_head = any(f".{spec.names.head}." in f".{path}" for path in self._paths)
        if config.origin.has_torchtune_config:
            self._read_torchtune()

    def __iter__(self) -> Iterator[Named]:
        for path, info in self._named:
            module, _, leaf = path.rpartition(".")
            if len(info.shape) != 2 and (experts := self._experts(path, info)) is not None:
                yield from experts
            elif leaf in _MLX_ROLES:
                yield from self._from_mlx(module, _MLX_ROLES[leaf], info)
            else:
                yield path, info

    def _rename_head(self) -> None:
        """Tinker has the head in the trunk, and exports a tied head under the embedding's name.

        LoRA on an embedding itself has other names for A and B.
        """
        names, targets = self._spec.names, self.config.target_modules
        pair = ENDINGS["a"], ENDINGS["b"]
        aliases: dict[str, tuple[str, ...]] = dict.fromkeys(
            _HEAD_ALIASES, (*pair, "base_layer.weight")
        )
        if self._spec.tied_head:
            aliases[names.embed] = pair
        for own, endings in aliases.items():
            alias = self.name_map.to_trainer(own)
            renamed = {f"{alias}.{ending}": f"{names.head}.{ending}" for ending in endings}
            if not any(path in renamed for path, _ in self._named):
                continue
            self._named = [(renamed.get(path, path), info) for path, info in self._named]
            if isinstance(targets, tuple):
                targets = tuple(names.head if f".{alias}".endswith(f".{x}") else x for x in targets)
                self.config = replace(self.config, target_modules=targets)

    def _read_torchtune(self) -> None:
        """torchtune's export does not record DoRA, and reorders B's rows in q_proj and k_proj.

        torchtune trains most families with interleaved rotary pairs, and does not reorder DoRA's
        magnitudes. Qwen is trained in transformers' order, so there B has to be put back.
        """
        is_dora = any(path.endswith(ENDINGS["magnitude"]) for path in self._paths)
        self.config = replace(self.config, use_dora=is_dora)
        blocks = self._spec.blocks(Attention)
        if len(blocks) < len(self._spec.layers) or any(
            each.sinks or each.value_norm or each.whole_norms for each in blocks
        ):
            return  # torchtune has no hybrid model, gpt-oss, Gemma 4 or OLMo.
        block, half = blocks[0], blocks[0].head_size // 2
        # Spec has no family's name. Gemma 3 has those norms too, and alone has an offset in them.
        is_qwen = block.qkv_bias or (block.query_key_norms and not self._spec.norms.offset)
        role, grid = ("b", (2, half)) if is_qwen else ("magnitude", (half, 2))
        endings = tuple(f".{name}.{ENDINGS[role]}" for name in ("q_proj", "k_proj"))
        if not any(path.endswith(endings) for path in self._paths):
            return
        if not (is_dora or self.config.origin.has_torchtune_copy):
            raise AdapterError(
                "its config is just as torchtune writes it, and torchtune reorders Qwen's q_proj "
                "and k_proj. If torchtune saved it, pass a local folder that also has its "
                'adapter_model.pt; otherwise add "task_type": "CAUSAL_LM" to the config'
            )
        for place, (path, info) in enumerate(self._named):
            if path.endswith(endings) and not is_outside_decoder(path):
                self._named[place] = path, info._replace(view=View(head_grid=grid))

    def _experts(self, path: str, info: TensorInfo) -> list[Named] | None:
        """A first axis of 1 holds an A or a B that all the experts share."""
        match = _EXPERTS.fullmatch(path)
        if not (match and (columns := self._expert_modules.get(match[1]))):
            return None
        part = _EXPERT_PARTS[len(columns)].get(match[2])
        if part is None and match[2] == "w3" and not info.size:
            return []  # Tinker saves an empty one for experts that have no gate.
        if part is None or len(info.shape) != 3:
            return None
        modules, (count, *shape) = columns[part], info.shape
        if count not in (1, len(modules)):
            raise AdapterError(
                f"{info.name} is for {count} experts and the base has {len(modules)}, "
                "so it was made for another model"
            )
        return [
            (
                f"{module}.{ENDINGS[match[3].lower()]}",
                info._replace(shape=tuple(shape), view=View(expert % count)),
            )
            for expert, module in enumerate(modules)
        ]

    @cached_property
    def _expert_modules(self) -> dict[str, list[tuple[str, ...]]]:
        """By layer, and then by the place in an expert, the modules of all the experts."""
        found: dict[str, list[tuple[str, ...]]] = {}
        for stack in self.targets.values():
            if stack.experts:
                layer = next(filter(str.isdigit, stack.name.split(".")))
                found.setdefault(layer, []).extend(zip(*stack.experts, strict=True))
        return found

    def _from_mlx(self, module: str, role: str, info: TensorInfo) -> Iterator[Named]:
        """mlx-lm multiplies on the right, so its A and B are the transposes of PEFT's."""
        names = self._spec.names
        if module.startswith("model."):
            module = names.trunk + module.removeprefix("model.")
        target = self.targets.get(self.name_map.to_engine(module))
        if target and target.kind == "table":
            if role == "magnitude":
                raise AdapterError(
                    f"{info.name} is mlx-lm's DoRA on an embedding, which is not supported; "
                    "run mlx_lm.fuse and serve its output as the model"
                )
            # In mlx-lm, a tied head is the adapted embedding.
            if target.name == names.embed and self._spec.tied_head and not self._has_head:
                yield f"{names.head}.{ENDINGS['b' if role == 'a' else 'a']}", info
            role = f"table_{role}"
        transposed = info._replace(shape=info.shape[::-1], view=_TRANSPOSED)
        yield f"{module}.{ENDINGS[role]}", transposed
