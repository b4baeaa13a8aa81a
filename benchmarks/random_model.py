"""Write checkpoints of random weights in real models' shapes, and print their folders."""

import argparse
import json
import math
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from harness.load import MODEL
from harness.make_adapters import FOLDER
from harness.real_shapes import CONFIGS
from harness.shape import Shape, model_folder

from multigraft.model.operands import Weight
from multigraft.model.ops import Embed, Experts, Linear
from multigraft.model.program import weights

BF16 = ml_dtypes.bfloat16
# Every matrix is cut from one run of noise. Its length is a prime, so no two rows are the same.
NOISE_LENGTH = 10**7 + 19
# By the end of a vector's name. With these two, a recurrent state fades over some tens of tokens.
CONSTANTS = {"dt_bias": -4.0, "bias": 0.0, "A_log": 1.0}
TINY = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def ensure_model(name: str, home: Path = FOLDER) -> Path:
    if not (home / name / "tokenizer_config.json").exists():
        write_model(home / name, CONFIGS[name])
    return home / name


def write_model(folder: Path, config: dict) -> None:
    """The tokenizer is SmolLM2's, and is written last."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 8192} | config))
    shape = Shape.of(str(folder))
    stored = sorted((each for each in weights(shape.program) if each.is_stored), key=repr)
    scales, starts = deviations(shape), np.random.default_rng(0)
    # safetensors' own writer needs all of the tensors in memory.
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header(stored))
        for weight in stored:
            for piece in values(weight, scales.get(weight), starts.integers(NOISE_LENGTH)):
                file.write(piece.view(np.uint16))
    noise.cache_clear()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(MODEL) / name, folder / name)


def deviations(shape: Shape) -> dict[Weight, float]:
    """Each matrix keeps the size of its input, but for those that add to the residual stream.

    Those are smaller, so the stream stays mostly the token's own, and routers spread the tokens
    over their experts as trained ones do.
    """
    matrices = (weight for weight in weights(shape.program) if weight.shape[1:])
    scales = {weight: weight.shape[-1] ** -0.5 for weight in matrices}
    head = shape.program[-1].parts[0].weight
    for op in shape.program:
        if isinstance(op, Embed) and op.tokens != head:
            scales[op.tokens] = 1 / op.scale
        elif isinstance(op, Linear | Experts) and op.accumulate:
            for part in op.parts if isinstance(op, Linear) else (each[-1] for each in op.experts):
                scales[part.weight] *= (2 * shape.num_layers) ** -0.5
    return scales


def header(stored: list[Weight]) -> bytes:
    entries, end = {}, 0
    for weight in stored:
        start, end = end, end + 2 * math.prod(weight.shape)
        size = weight.shape[::-1] if weight.transposed else weight.shape
        entries[weight.name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def values(weight: Weight, deviation: float | None, start: int) -> Iterator[np.ndarray]:
    left = math.prod(weight.shape)
    if deviation is None:
        constants = (value for end, value in CONSTANTS.items() if weight.name.endswith(end))
        yield np.full(left, next(constants, 1.0) - weight.offset, BF16)
        return
    while left:
        yield (piece := noise(deviation)[start : start + left])
        start, left = 0, left - len(piece)


@cache
def noise(deviation: float) -> np.ndarray:
    normal = np.random.default_rng(0).standard_normal(NOISE_LENGTH, np.float32)
    return (normal * deviation).astype(BF16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CONFIGS)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="which holds the checkpoints")
    args = parser.parse_args()
    for name in args.names:
        print(ensure_model(name, args.folder), flush=True)
