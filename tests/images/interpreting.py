"""Run a model with images through the interpreter, from what transformers' processor gave."""

import numpy as np
import torch

from multigraft.backends.interface import ImageRows
from multigraft.model.vision.tower import Grid, Patches
from tests.backends import interpreter


def crops(vision, inputs):
    """The `Patches` of each crop in `ImageOracle.inputs`."""
    pixels, size = inputs["pixel_values"], vision.tower.patch_size
    if vision.family == "qwen3_5":
        grids = [Grid(*grid[1:]) for grid in inputs["image_grid_thw"].tolist()]
        values = pixels.split([grid.size for grid in grids])
        return [Patches(each.numpy(), grid) for each, grid in zip(values, grids, strict=True)]
    if vision.family == "gemma4":
        corners = inputs["image_position_ids"].amax(1).tolist()
        grids = [Grid(y + 1, x + 1) for x, y in corners]
    else:
        grid = Grid(*(length // size for length in pixels.shape[-2:]))
        pixels = torch.nn.functional.unfold(pixels.flatten(0, -4), size, stride=size).mT
        grids = [grid] * len(pixels)
    merge = vision.tower.merge_size
    return [
        Patches(_in_blocks(values[: grid.size].numpy(), grid, merge), grid)
        for values, grid in zip(pixels, grids, strict=True)
    ]


def _in_blocks(values, grid, size):
    blocks = values.reshape(grid.height // size, size, grid.width // size, size, -1)
    return blocks.swapaxes(1, 2).reshape(grid.size, -1)


def embed(model, patches):
    tower = model.vision.tower
    inputs = tower.inputs(patches, model.read(tower.table).astype(np.float32))
    return interpreter.encode(tower.ops, model.read, inputs)


def logits(model, inputs):
    vision, tokens = model.vision, inputs["input_ids"][0].numpy().copy()
    places = np.flatnonzero(tokens == vision.image_token)
    tokens[places] = vision.input_token
    images, positions = [], np.tile(np.arange(len(tokens)), (3, 1))
    for patches in crops(vision, inputs):
        rows = ImageRows(places[0], embed(model, patches))
        stop, places = rows.first + len(rows.embeddings), places[len(rows.embeddings) :]
        images.append(rows)
        if vision.has_mrope:
            grid = [length // vision.tower.merge_size for length in patches.grid]
            start = positions[0, rows.first]
            positions[:, rows.first : stop] = start + np.indices((1, *grid)).reshape(3, -1)
            positions[:, stop:] = start + max(grid) + np.arange(len(tokens) - stop)
    assert not places.size
    return interpreter.forward(
        model.program, model.read, tokens, images=images, rotary_positions=positions
    )


def largest_error(model, oracle, text, images, **processor_options):
    """Among the logits at all of a prompt's positions."""
    found = logits(model, oracle.inputs(text, images, **processor_options))
    return abs(found - oracle.logits(text, images, **processor_options)).max()
