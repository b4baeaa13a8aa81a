"""Each tower, and its decoder with images, against transformers through the interpreter."""

import pytest

from multigraft.model.hub import Hub
from multigraft.model.load import open_model
from tests.images import interpreting
from tests.images.making import FAMILIES, VARIANTS, picture, prompt


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_logits_with_two_images_equal_transformers(family, image_model, image_oracle):
    model, oracle = open_model(str(image_model(family)), Hub(), None, None), image_oracle(family)
    request = prompt(family, 2), [picture(0), picture(1, (30, 70))]
    found = interpreting.logits(model, oracle.inputs(*request))
    assert abs(found - oracle.logits(*request)).max() < 1e-4
