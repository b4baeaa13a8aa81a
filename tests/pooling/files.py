"""Write sentence-transformers' files, as it did before version 5.4."""

import json
import shutil

import torch
from safetensors.torch import save_file


def modules(*kinds):
    return [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(("Transformer", *kinds))
    ]


MEAN = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "mean"}}


def add_files(folder, files):
    """Each dict changes a JSON file's keys, and any other value replaces the file."""
    for name, value in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if isinstance(value, dict) and path.exists():
            value = json.loads(path.read_text()) | value
        path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
    return folder


def changed(source, folder, files):
    return add_files(shutil.copytree(source, folder), files)


def add_mean(folder, inputs, model, **pooling):
    pooling |= {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    files = {"sentence_bert_config.json": inputs, "config_sentence_transformers.json": model}
    add_files(folder, MEAN | files | {"1_Pooling/config.json": pooling})


def add_mean_and_dense(folder, width):
    """Returns the Dense module's weight."""
    dense = {"out_features": 5, "bias": False}
    files = {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": dense}
    weight = torch.randn(5, width, generator=torch.Generator().manual_seed(0)) / 8
    add_files(folder, MEAN | files)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    return weight.numpy()
