"""Each tower, and its decoder with images, against transformers through the interpreter."""

from dataclasses import replace

import pytest

from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.ops import Attend, AttendAll, Clamp
from multigraft.model.vision.tower import Grid, stages
from tests.images import interpreting
from tests.images.making import FAMILIES, picture, prompt


@pytest.fixture
def opened(image_model):
    return lambda family: open_model(str(image_model(family)), Hub(), None, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_with_two_images_equal_transformers(family, opened, image_oracle):
    request = prompt(family, 2), [picture(0), picture(1, (30, 70))]
    assert interpreting.largest_error(opened(family), image_oracle(family), *request) < 1e-4


def without_clamps(model):
    ops = tuple(
        replace(op, low=replace(op.low, factor=1e9), high=replace(op.high, factor=1e9))
        if isinstance(op, Clamp)
        else op
        for op in model.vision.tower.ops
    )
    return replace(model, vision=replace(model.vision, tower=replace(model.vision.tower, ops=ops)))


def attending(is_bidirectional):
    def change(op):
        return replace(op, is_bidirectional=is_bidirectional) if isinstance(op, Attend) else op

    return lambda model: replace(model, program=tuple(map(change, model.program)))


def seeing(**changes):
    return lambda model: replace(model, vision=replace(model.vision, **changes))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3", attending(False)),
        ("gemma4", attending(False)),
        ("gemma4", attending(True)),
        ("gemma4", seeing(input_token=0)),
        ("gemma4", without_clamps),
        ("qwen3_5", seeing(has_mrope=False)),
    ],
)
def test_the_tiny_models_show_the_loss_of_a_feature(family, change, opened, image_oracle):
    model, request = change(opened(family)), (prompt(family), [picture()])
    assert interpreting.largest_error(model, image_oracle(family), *request) > 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_no_stage_writes_what_its_attention_reads_from_other_rows(family, opened):
    for attention, *others in stages(opened(family).vision.tower.ops)[1:]:
        assert isinstance(attention, AttendAll)
        assert all(attention.qkv not in (op.replaces, *op.reads) for op in others)


@pytest.mark.parametrize(
    ("family", "grid", "expected"),
    [
        ("gemma3", Grid(12, 12), "only 10 by 10"),
        ("gemma4", Grid(2, 162), "at most 160"),
        ("smolvlm", Grid(5, 5), "multiples of 2"),
    ],
)
def test_a_grid_that_the_tower_cannot_take_is_refused(family, grid, expected, opened):
    with pytest.raises(ModelError, match=f"{grid.height} by {grid.width} patches.*{expected}"):
        opened(family).vision.tower.table_rows(grid)
