"""What a benchmark needs to know of a model, from the engine's list of its ops."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import snapshot_download

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import ModelError
from multigraft.model.config import read_config
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from multigraft.model.files.json_file import read_json
from multigraft.model.ops import Attend, Experts, Linear, Program
from multigraft.model.program import build_program

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Shape:
    model: str  # a hub id or a folder
    config: dict
    num_layers: int
    program: Program
    quantized: Mapping = field(default_factory=dict)
    integer_format: str | None = None

    @classmethod
    def of(cls, model: str) -> "Shape":
        path = model_folder(model) / "config.json"
        spec, _ = read_config(path, None)
        return cls(model, read_json(path, ModelError), len(spec.layers), build_program(spec))

    def as_in(self, options: dict) -> "Shape":
        """The same model, with the weights that an engine with these options has."""
        config = EngineConfig(options["model"], quantization=options.get("quantization"))
        model = open_configured(config, Hub())
        formats = {"quantized": model.quantized, "integer_format": config.integer_format}
        return replace(self, program=model.program, **formats)

    @property
    def is_like_llama(self) -> bool:
        """Whether every layer has a KV cache of its own, and none has experts."""
        own = sum(isinstance(op, Attend) and op.kv_values > 0 for op in self.program)
        return own == self.num_layers and not any(isinstance(op, Experts) for op in self.program)

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Each projection's (inputs, outputs) in the last layer that has it, by its short name."""
        return {short_name(module): size for module, size in self.modules().items()}

    def modules(self, targets: tuple[str, ...] | None = None) -> dict[str, tuple[int, int]]:
        """The (inputs, outputs) of the targets, by full name.

        By default they are all linear modules but the head, the routers and the routed experts.
        """
        routers = {op.router for op in self.program if isinstance(op, Experts)}
        return {
            part.module: part.weight.shape[::-1]
            for op in self.program[:-1]
            if isinstance(op, Linear) and op.dst not in routers
            for part in op.parts
            if targets is None or short_name(part.module) in targets
        }


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
