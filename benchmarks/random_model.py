"""Write a checkpoint of random weights in a real model's shape, and print its folder."""

import argparse
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from load import MODEL
from make_adapters import FOLDER
from safetensors.numpy import save_file
from shape import ATTENTION, MLP, Shape, model_folder

CONFIGS = {
    "llama-8b-width": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    },
    "gemma-2b": {
        "model_type": "gemma",
        "vocab_size": 256000,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_hidden_layers": 18,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
}


def write(name: str) -> Path:
    folder, config = FOLDER / name, CONFIGS[name] | {"max_position_embeddings": 8192}
    if (folder / "config.json").exists():
        return folder
    hidden, noise = config["hidden_size"], np.random.default_rng(0).standard_normal(10**7 + 19)
    noise = (noise / hidden**0.5).astype(ml_dtypes.bfloat16)
    sizes = Shape(name, config).modules(ATTENTION + MLP)
    for table in ["model.embed_tokens", "lm_head"][: 2 - config["tie_word_embeddings"]]:
        sizes[table] = hidden, config["vocab_size"]
    tensors = {
        f"{module}.weight": np.resize(np.roll(noise, 997 * index), size[::-1])
        for index, (module, size) in enumerate(sizes.items())
    }
    norms = [
        f"layers.{layer}.{place}_layernorm"
        for layer in range(config["num_hidden_layers"])
        for place in ("input", "post_attention")
    ]
    tensors |= {f"model.{norm}.weight": np.ones(hidden, noise.dtype) for norm in (*norms, "norm")}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(MODEL) / file, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    print(write(parser.parse_args().name))
