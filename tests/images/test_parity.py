"""Through `LLM` in float32, each family's logprobs are those of transformers and PEFT."""

import pytest
import torch

from multigraft import SamplingParams
from tests.images.making import CONNECTOR, DECODER, FAMILIES, TOWER
from tests.images.parity import ask, error, open_llm, without_tower
from tests.oracle import largest_error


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


@pytest.mark.parametrize("language_model_only", [False, True])
def test_gemma4_reads_padding_for_given_and_generated_placeholders(
    language_model_only, image_model, image_oracle
):
    module = image_oracle("gemma4").module
    ids = [getattr(module.config, f"{kind}_token_id") for kind in ("image", "audio", "video")]
    tokens = [40, *ids, 41]
    params = SamplingParams(
        temperature=0, max_tokens=4, logprobs=20, prompt_logprobs=20, allowed_token_ids=ids
    )
    with open_llm(image_model("gemma4"), language_model_only=language_model_only) as llm:
        [output] = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    with torch.no_grad():
        logits = module(torch.tensor([[*tokens, *output.outputs[0].token_ids]])).logits[0, :-1]
    assert largest_error(output, logits.double().log_softmax(-1).numpy()) < 1e-3
