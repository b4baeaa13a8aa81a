"""Write seeded random LoRA adapters in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from harness.load import MODEL, Workload
from harness.shape import ATTENTION, Shape, short_name

FOLDER = Path.home() / ".cache/multigraft-yardstick"
RANKS = {"": 0, "a": 16, "wide": 64, "t": 8}


def targets(work: Workload) -> tuple[str, ...] | None:
    return ATTENTION if work.zipf else None


def write_adapter(
    folder: Path,
    shape: Shape,
    work: Workload,
    seed: int,
    magnitudes: dict | None = None,
    *,
    num_labels: int = 0,
    invocation: list[int] | None = None,
) -> None:
    """Write a LoRA adapter, or a DoRA adapter if each module's `magnitudes` are given.

    `num_labels` makes it a classifier, and `invocation` an activated LoRA.
    """
    rank, modules, tensors = RANKS[work.adapter_prefix], shape.modules(targets(work)), {}
    rng = np.random.default_rng([seed, rank])
    for module, (inputs, outputs) in modules.items():
        lora_a = rng.standard_normal((rank, inputs), np.float32) / inputs**0.5
        lora_b = rng.standard_normal((outputs, rank), np.float32) * 0.25 / rank**0.5
        tensors[f"base_model.model.{module}.lora_A.weight"] = lora_a.astype(np.float16)
        tensors[f"base_model.model.{module}.lora_B.weight"] = lora_b.astype(np.float16)
        if magnitudes:
            tensors[f"base_model.model.{module}.lora_magnitude_vector"] = magnitudes[module]
    if num_labels:
        width = shape.config["hidden_size"]
        head = rng.standard_normal((num_labels, width), np.float32) / width**0.5
        tensors["base_model.model.score.weight"] = head.astype(np.float16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if num_labels else "CAUSAL_LM",
        "base_model_name_or_path": shape.model,
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": [*dict.fromkeys(map(short_name, modules))],
        "bias": "none",
        "use_dora": bool(magnitudes),
    }
    settings |= {"modules_to_save": ["score"]} if num_labels else {}
    settings |= {"alora_invocation_tokens": invocation} if invocation else {}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))


def ensure_adapters(shape: Shape, work: Workload, magnitudes: dict | None = None) -> Path:
    """Write the workload's adapters, unless they are there, and return the folder of them all."""
    suffix = "" if shape.model == MODEL else f"-{Path(shape.model).name}"
    folder = FOLDER / f"adapters{suffix}{'-dora' if magnitudes else ''}"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(work.adapters):
        home = folder / f"{work.adapter_prefix}{index}"
        if not (home / "adapter_config.json").exists():
            write_adapter(home, shape, work, index, magnitudes)
    return folder
