"""Through `LLM` in float32, each family's logprobs are those of transformers and PEFT."""

import pytest

from tests.images.making import CONNECTOR, DECODER, FAMILIES, TOWER
from tests.images.parity import ask, error, open_llm, without_tower


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_with_two_images(family, image_model, image_oracle, image_adapter, tmp_path):
    oracle, whole = image_oracle(family), image_adapter(family)
    others = [image_adapter(family, parts, 1) for parts in ((TOWER, CONNECTOR), (DECODER,))]
    adapters = [None, whole, *others]
    with open_llm(image_model(family)) as llm:
        outputs = ask(llm, family, adapters)
    for adapter, output in zip(adapters, outputs, strict=True):
        assert error(oracle, family, output, adapter) < 1e-3
    assert error(oracle, family, outputs[1], without_tower(whole, tmp_path / "blind")) > 0.05
