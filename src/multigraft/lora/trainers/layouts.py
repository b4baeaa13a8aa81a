"""Give the tensors of other trainers the names and shapes that PEFT saves."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig
from multigraft.lora.peft.keys import ENDINGS, unwrapped, without_adapter_name
from multigraft.lora.peft.tensor_info import TensorInfo
from multigraft.lora.trainers.view import View
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mixture
from multigraft.model.spec import Spec

# mlx-lm and Tinker save A or B of all a layer's experts as one tensor of three axes.
_EXPERTS = re.compile(
    r"model\.layers\.(\d+)\.\w+\.(?:switch_mlp|experts)\.(\w+)\.lora_([abAB])(?:\.weight)?"
)
_EXPERT_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}
_MLX_ROLES = {"lora_a": "a", "lora_b": "b", "m": "magnitude"}
_TRANSPOSED = View(is_transposed=True)

Named = tuple[str, TensorInfo]  # The name is a path from the root of the bare model.


class TrainerLayout:
    """Yields an adapter's tensors as PEFT names them. `config` adds what the trainer omits."""

    def __init__(self, spec: Spec, config: PeftConfig, infos: Sequence[TensorInfo]) -> None:
        self._spec, self.config = spec, config
        paths = without_adapter_name([unwrapped(info.name) for info in infos])
        self._named = [(path, each) for path, each in zip(paths, infos, strict=True) if path]
        self._rename_head()
        self.paths = [path for path, _ in self._named]
        self._has_head = any(f".{spec.names.head}." in f".{path}" for path in self.paths)
        if config.origin.has_torchtune_config:
            self._read_torchtune()

    def __iter__(self) -> Iterator[Named]:
        for path, info in self._named:
            module, _, leaf = path.rpartition(".")
            if len(info.shape) == 3 and (experts := self._experts(path, info)):
                yield from experts
            elif leaf in _MLX_ROLES:
                yield from self._from_mlx(module, _MLX_ROLES[leaf], info)
            else:
                yield path, info

    def _rename_head(self) -> None:
        """Tinker calls the head unembed_tokens, and exports a tied head under the embedding's name.

        LoRA on an embedding itself has other names for A and B.
        """
        names, targets = self._spec.names, self.config.target_modules
        for alias in ("model.unembed_tokens", *[names.embed] * self._spec.tied_head):
            renamed = {f"{alias}.{ENDINGS[x]}": f"{names.head}.{ENDINGS[x]}" for x in "ab"}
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
        is_dora = any(path.endswith(ENDINGS["magnitude"]) for path in self.paths)
        self.config = replace(self.config, use_dora=is_dora)
        if not (blocks := self._spec.blocks(Attention)):
            return
        block, half = blocks[0], blocks[0].head_size // 2
        # Spec has no family's name. Gemma 3 has those norms too, and alone has an offset in them.
        is_qwen = block.qkv_bias or (block.query_key_norms and not self._spec.norms.offset)
        role, grid = ("b", (2, half)) if is_qwen else ("magnitude", (half, 2))
        endings = tuple(f".{name}.{ENDINGS[role]}" for name in ("q_proj", "k_proj"))
        if not any(path.endswith(endings) for path in self.paths):
            return
        if not (is_dora or self.config.origin.has_torchtune_copy):
            raise AdapterError(
                "its config is just as torchtune writes it, and torchtune reorders Qwen's q_proj "
                "and k_proj. If torchtune saved it, pass a local folder that also has its "
                'adapter_model.pt; otherwise add "task_type": "CAUSAL_LM" to the config'
            )
        self._named = [
            (path, info._replace(view=View(head_grid=grid)) if path.endswith(endings) else info)
            for path, info in self._named
        ]

    def _experts(self, path: str, info: TensorInfo) -> list[Named]:
        """A first axis of 1 holds an A or a B that all the experts share."""
        mixture, match = next(iter(self._spec.blocks(Mixture)), None), _EXPERTS.fullmatch(path)
        count, *shape = info.shape
        if not (mixture and match and match[2] in _EXPERT_PARTS):
            return []
        if count not in (1, mixture.num_experts):
            raise AdapterError(
                f"{info.name} is for {count} experts and the base has {mixture.num_experts}, "
                "so it was made for another model"
            )
        module = f"{mixture.experts}.{{}}.{mixture.parts[_EXPERT_PARTS[match[2]]]}"
        return [
            (
                f"{module.format(match[1], expert)}.{ENDINGS[match[3].lower()]}",
                info._replace(shape=tuple(shape), view=View(expert % count)),
            )
            for expert in range(mixture.num_experts)
        ]

    def _from_mlx(self, module: str, role: str, info: TensorInfo) -> Iterator[Named]:
        """mlx-lm multiplies on the right, so its A and B are the transposes of PEFT's."""
        names = self._spec.names
        if module.startswith("model."):
            module = names.trunk + module.removeprefix("model.")
        is_embedding = f".{module}".endswith(f".{names.embed}")
        if is_embedding or module == names.positions:
            if role == "magnitude":
                raise AdapterError(
                    f"{info.name} is mlx-lm's DoRA on an embedding, which is not supported; "
                    "run mlx_lm.fuse and serve its output as the model"
                )
            # In mlx-lm, a tied head is the adapted embedding.
            if is_embedding and self._spec.tied_head and not self._has_head:
                yield f"{names.head}.{ENDINGS['b' if role == 'a' else 'a']}", info
            role = f"table_{role}"
        transposed = info._replace(shape=info.shape[::-1], view=_TRANSPOSED)
        yield f"{module}.{ENDINGS[role]}", transposed
