"""Adapters that a careless reader would apply wrongly, or not at all."""

import json
import shutil

from safetensors.torch import load_file, save_file

from tests.oracle import Oracle

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OPTIONS = {
    "list": {"target_modules": ["q_proj", "down_proj"]},
    "regex": {"target_modules": r".*\.1\..*(v|up)_proj"},
    "all-linear": {},
    "rslora": {"use_rslora": True},
    "by-module": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 20}},
}
STRAY = "base_model.model.model.layers.0.nothing.lora_A.weight"
REFUSED = {"option": "use_future", "stray": STRAY}  # with the word that each error must have


def write(model, root):
    """Returns the names to serve, each with the folder that PEFT wrote for it."""
    oracle, usual = Oracle(model), {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    originals = {
        name: oracle.save_random_adapter(root / name, std=0.3, **usual | options)
        for name, options in OPTIONS.items()
    }
    plain = originals["wrapped"] = originals["list"]
    for name in ("wrapped", *REFUSED):
        shutil.copytree(plain, root / name)
    tensors, config = load_file(plain / WEIGHTS), json.loads((plain / CONFIG).read_text())
    save_file({f"_orig_mod.{name}": tensors[name] for name in tensors}, root / "wrapped" / WEIGHTS)
    save_file(tensors | {STRAY: tensors[min(tensors)].clone()}, root / "stray" / WEIGHTS)
    (root / "option" / CONFIG).write_text(json.dumps(config | {"use_future": True}))
    return originals
