"""Classifiers and embedders on every family for which transformers has a class, against PEFT."""

import numpy as np
import pytest
import transformers

from multigraft import LLM, PoolingParams
from tests.model.small import SETTINGS, random_module, small_model
from tests.pooling import making

TOKENS = list(range(20, 60))
MAPPINGS = {
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "FEATURE_EXTRACTION": transformers.MODEL_MAPPING,
}
OPTIONS = {
    "target_modules": ["q_proj", "v_proj", "o_proj", "qkv_proj", "in_proj_qkv", "c_attn", "Wqkv"],
    "exclude_modules": r".*(vision|audio)_tower\.(encoder|layers).*",  # PEFT refuses Gemma 4's.
}


# Qwen 1 has no class in transformers at all.
@pytest.mark.parametrize("family", [*(name for name in SETTINGS if name != "qwen1"), "gpt2"])
def test_each_kind_equals_peft(family, tmp_path):
    module = random_module(family)
    base = small_model(family, tmp_path / family, module)
    tasks = [task for task, mapping in MAPPINGS.items() if type(module.config) in mapping]
    assert tasks
    with LLM(base, dtype="float32", num_threads=1, max_model_len=64) as llm:
        for task in tasks:
            is_embedder = task == "FEATURE_EXTRACTION"
            model = making.load(base, task, **{} if is_embedder else {"num_labels": 3})
            made = making.adapt(model, tmp_path / task, task, **OPTIONS)
            params = PoolingParams(
                use_activation=False, task="token_embed" if is_embedder else None
            )
            [output] = llm.encode({"prompt_token_ids": TOKENS}, params, lora_request=made.path)
            np.testing.assert_allclose(output.outputs.data, made(TOKENS), atol=1e-3, err_msg=task)
