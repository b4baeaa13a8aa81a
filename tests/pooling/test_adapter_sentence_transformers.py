"""Adapters that sentence-transformers saved, against its own output."""

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from multigraft import LLM, PoolingParams

TEXTS = ["The cat sat on the mat.", "A much longer text, about nothing at all, that goes on."]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, dtype="float32", num_threads=1) as engine:
        yield engine


def train(model, task):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    model.add_adapter(peft.LoraConfig(task_type=task, **options))
    return model.eval()


@pytest.mark.parametrize(
    ("mode", "has_dense", "task"),
    [("mean", True, "FEATURE_EXTRACTION"), ("lasttoken", False, None), ("max", False, None)],
)
def test_an_embedder(llm, tiny_model, tmp_path, mode, has_dense, task):
    trunk = modules.Transformer(str(tiny_model))
    last = [modules.Dense(64, 24), modules.Normalize()] if has_dense else []
    parts = [trunk, modules.Pooling(64, mode), *last]
    model = train(SentenceTransformer(modules=parts, prompts={"query": "Find: "}), task)
    model.save_pretrained(str(tmp_path), create_model_card=False)
    for name in (None, "query"):
        params = PoolingParams(prompt_name=name)
        outputs = llm.embed(TEXTS, pooling_params=params, lora_request=tmp_path)
        expected = model.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose([x.outputs.embedding for x in outputs], expected, atol=1e-3)


def test_a_cross_encoder_that_scores_yes_and_no(llm, tiny_model, tmp_path):
    model = train(CrossEncoder(str(tiny_model)), "CAUSAL_LM")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}Relevant?"
    model[0].processor.chat_template = template
    model.save_pretrained(str(tmp_path), create_model_card=False)
    outputs = llm.score("Where is the cat?", TEXTS, lora_request=tmp_path)
    expected = CrossEncoder(str(tmp_path)).predict([("Where is the cat?", x) for x in TEXTS])
    np.testing.assert_allclose([x.outputs.score for x in outputs], expected, atol=1e-3)
