"""A Llama of Llama-3-8B's shape, or another, as sparse files of zeros. This imports no engine."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Llama:
    vocab: int = 128256
    hidden: int = 4096
    inner: int = 14336
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    rank: int = 16  # of its adapters
    targets: tuple[str, ...] = ("_proj",)  # the endings of the modules that they change

    @property
    def words(self) -> range:
        """The ids after the single bytes."""
        return range(256, self.vocab)

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def linears(self) -> Shapes:
        modules = {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (self.kv_width, self.hidden),
            "self_attn.v_proj": (self.kv_width, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        layers = (f"model.layers.{index}" for index in range(self.layers))
        return {f"{layer}.{name}": size for layer in layers for name, size in modules.items()}

    @property
    def weights(self) -> Shapes:
        ends = "input_layernorm", "post_attention_layernorm"
        norms = (f"model.layers.{index}.{end}" for index in range(self.layers) for end in ends)
        shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (self.vocab, self.hidden))
        shapes |= self.linears | dict.fromkeys((*norms, "model.norm"), (self.hidden,))
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    @property
    def adapter_weights(self) -> Shapes:
        shapes = {}
        for name, (outputs, inputs) in self._adapted.items():
            shapes[f"base_model.model.{name}.lora_A.weight"] = self.rank, inputs
            shapes[f"base_model.model.{name}.lora_B.weight"] = outputs, self.rank
        return shapes

    @property
    def adapter_config(self) -> dict:
        targets = sorted({name.rpartition(".")[2] for name in self._adapted})
        sizes = {"r": self.rank, "lora_alpha": self.rank}
        return {"peft_type": "LORA", "target_modules": targets} | sizes

    @property
    def _adapted(self) -> Shapes:
        return {name: size for name, size in self.linears.items() if name.endswith(self.targets)}

    def write_model(self, folder: Path) -> None:
        folder.mkdir()
        config = {
            "model_type": "llama",
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 8192,
        }
        (folder / "config.json").write_text(json.dumps(config))
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{i:x}" for i in self.words)]
        tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text("{}")
        _write_tensors(folder / "model.safetensors", self.weights, 0)

    def write_adapter(self, folder: Path, number: int) -> None:
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(self.adapter_config))
        _write_tensors(folder / "adapter_model.safetensors", self.adapter_weights, 0x3C00 + number)


def num_values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _write_tensors(path: Path, shapes: Shapes, first_bits: int) -> None:
    """Each tensor's first value is set, so that adapters differ and none is without effect."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(data + end)
        for entry in entries.values():
            file.seek(data + entry["data_offsets"][0])
            file.write(first_bits.to_bytes(2, "little"))
