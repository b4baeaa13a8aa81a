"""Whole models that sentence-transformers has saved, against that library."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import processors
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.model import small
from tests.pooling.bases import assert_close, pooled, run, saved, start
from tests.pooling.files import changed

TEXTS = ["The Cat sat.", "A much longer text, which Goes on past the limit."]
PROMPTS = {"query": "Find: ", "document": ""}
PAIR_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)


def trunk(folder, template=None, adds_end=False):
    small.small_model("qwen3", folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = template
    if adds_end:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"$A {end}", f"$A $B {end}", [(end, tokenizer.eos_token_id)]
        )
    tokenizer.save_pretrained(folder)
    return str(folder)


def check_embeddings(folder, **params):
    reference = SentenceTransformer(str(folder), device="cpu")
    with start(folder, max_model_len=128) as llm:
        for text in TEXTS:
            assert_close(pooled(llm, text, **params), reference.encode(text, **params))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", Pooling.POOLING_MODES)
def test_every_mode(mode, include_prompt, tmp_path):
    parts = [Transformer(trunk(tmp_path / "a", adds_end=True)), Pooling(48, mode, include_prompt)]
    SentenceTransformer(modules=parts, prompts=PROMPTS).save(str(tmp_path / "b"))
    check_embeddings(tmp_path / "b", prompt_name="query")


@pytest.mark.parametrize("template", [None, PAIR_TEMPLATE])
def test_dense_layers_and_the_saved_settings(template, tmp_path):
    torch.manual_seed(0)
    parts = [Transformer(trunk(tmp_path / "a", template)), Pooling(48, "mean"), Dense(48, 20)]
    parts += [Dense(20, 12, bias=False, activation_function=torch.nn.Identity()), Normalize()]
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 8}
    model = SentenceTransformer(modules=parts, **options)
    model.max_seq_length = 100 if template else 24
    model.save(str(tmp_path / "b"))
    check_embeddings(tmp_path / "b")


def test_the_older_settings(tmp_path):
    parts = [Transformer(trunk(tmp_path / "a", adds_end=True)), Pooling(48, "lasttoken")]
    SentenceTransformer(modules=parts).save(str(tmp_path / "b"))
    files = {"sentence_bert_config.json": b'{"max_seq_length": 20, "do_lower_case": true}'}
    check_embeddings(changed(tmp_path / "b", tmp_path / "c", files))


def classifying(folder):
    first = Transformer(trunk(folder, adds_end=True), transformer_task="sequence-classification")
    return CrossEncoder(modules=[first], activation_fn=torch.nn.Tanh())


def answering(folder):
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    first = Transformer(trunk(folder, PAIR_TEMPLATE), transformer_task="text-generation", **options)
    parts = [first, LogitScore(true_token_id=20, false_token_id=30)]
    return CrossEncoder(modules=parts, prompts=PROMPTS, default_prompt_name="query")


def pooling(folder):
    last = Dense(48, 1, activation_function=None, module_output_name="scores")
    return CrossEncoder(modules=[Transformer(trunk(folder)), Pooling(48, "mean"), last])


@pytest.mark.parametrize("make", [classifying, answering, pooling])
def test_cross_encoders(make, tmp_path):
    torch.manual_seed(0)
    make(tmp_path / "a").save(str(tmp_path / "b"))
    reference = CrossEncoder(str(tmp_path / "b"), device="cpu")
    wanted = reference.predict([("Who sat?", text) for text in TEXTS], batch_size=1)
    with start(tmp_path / "b", max_model_len=128) as llm:
        found = [each.outputs.score for each in llm.score("Who sat?", TEXTS, use_tqdm=False)]
    assert found == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        *("gemma", "gemma2", "gemma3", "gpt2", "gpt_oss", "llama3", "mistral", "mixtral", "olmo3"),
        *("phi3", "qwen3", "qwen3_5", "qwen3_moe", "qwen3_next", "smollm3"),
    ],
)
def test_each_familys_classifier(family, tmp_path):
    module = saved(AutoModelForSequenceClassification, family, tmp_path / "model", num_labels=3)
    with start(tmp_path / "model") as llm:
        assert_close(pooled(llm, use_activation=False), run(module))


@pytest.mark.parametrize("family", sorted(small.SETTINGS.keys() - {"qwen1"}))
def test_each_familys_bare_trunk(family, tmp_path):
    module = saved(AutoModel, family, tmp_path / "model")
    with start(tmp_path / "model") as llm:
        assert_close(pooled(llm, task="token_embed", use_activation=False), run(module))
