"""Llama-3-8B's shape and adapters for it, as sparse files of zeros. This imports no engine."""

import json
import math
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, RANK = 128256, 4096, 14336, 32, 32, 8, 16
WORDS = range(256, VOCAB)  # the ids after the single bytes
_KV_WIDTH = HIDDEN // HEADS * KV_HEADS
_MODULES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (_KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (_KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
_LINEARS = {f"model.layers.{i}.{n}": size for i in range(LAYERS) for n, size in _MODULES.items()}
_NORMS = ("input_layernorm", "post_attention_layernorm")
_WEIGHTS = {
    "model.embed_tokens": (VOCAB, HIDDEN),
    **_LINEARS,
    **{f"model.layers.{i}.{name}": (HIDDEN,) for i in range(LAYERS) for name in _NORMS},
    "model.norm": (HIDDEN,),
    "lm_head": (VOCAB, HIDDEN),
}
WEIGHT_BYTES = 2 * sum(map(math.prod, _WEIGHTS.values()))


def write_model(folder: Path) -> None:
    folder.mkdir()
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{i:x}" for i in WORDS)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    _write_tensors(folder / "model.safetensors", _WEIGHTS, 0)


def write_adapter(folder: Path, number: int) -> None:
    """It has PEFT's default targets, which load quickly. A step launches the same for any."""
    folder.mkdir()
    targets = "q_proj", "v_proj"
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {}
    for name, (outputs, inputs) in _LINEARS.items():
        if name.endswith(targets):
            shapes[f"base_model.model.{name}.lora_A"] = RANK, inputs
            shapes[f"base_model.model.{name}.lora_B"] = outputs, RANK
    _write_tensors(folder / "adapter_model.safetensors", shapes, 0x3C00 + number)


def _write_tensors(path: Path, shapes: dict[str, tuple[int, ...]], first_bits: int) -> None:
    """Each tensor's first value is set, so that adapters differ and none is without effect."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(data + end)
        for entry in entries.values():
            file.seek(data + entry["data_offsets"][0])
            file.write(first_bits.to_bytes(2, "little"))
