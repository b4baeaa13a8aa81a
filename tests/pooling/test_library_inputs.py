"""Prompts, pairs and cuts against sentence-transformers itself, and Qwen3-Reranker's own recipe."""

import shutil

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from multigraft import LLM, PoolingParams
from tests.pooling import making
from tests.pooling.files import add_mean
from tests.pooling.inputs import LONG, SCORE_TEMPLATE, framed

TEXTS = ["Where is my PARCEL?", "ΟΔΥΣΣΕΥΣ İstanbul", LONG, " x"]
PROMPTS = {"query": "Query: ", "document": "Passage:\n", "topic": "About "}


@pytest.mark.parametrize("form", ["plain", "lower case", "without prompt", "chat"])
def test_embeddings_and_their_scores(tiny_model, tmp_path, form):
    framed(tiny_model, folder := tmp_path / "model")
    inputs = {"max_seq_length": 48, "do_lower_case": form == "lower case"}
    if form == "chat":
        entry = {"method": "forward", "method_output_name": "last_hidden_state"}
        inputs |= {
            "modality_config": {"text": entry, "message": entry | {"format": "flat"}},
            "module_output_name": "token_embeddings",
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        }
    else:
        (folder / "chat_template.jinja").unlink()
    model = {"prompts": PROMPTS, "default_prompt_name": "topic"}
    add_mean(folder, inputs, model, include_prompt=form != "without prompt")
    reference = SentenceTransformer(str(folder), device="cpu")
    with LLM(folder, dtype="float32") as llm:
        for name in (None, "query"):
            outputs = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name=name))
            wanted = reference.encode(TEXTS, prompt_name=name, batch_size=1)
            assert_allclose([each.outputs.embedding for each in outputs], wanted, atol=1e-3)
        scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS)]
    documents = reference.encode_document(TEXTS, batch_size=1)
    assert_allclose(
        scores, reference.similarity(reference.encode_query(TEXTS[0]), documents)[0], atol=1e-3
    )


@pytest.mark.parametrize("template", [None, SCORE_TEMPLATE], ids=["pair", "template"])
def test_cross_encoders(tiny_model, tmp_path, template):
    tokenizer = framed(tiny_model, base := tmp_path / "base")
    tokenizer.chat_template = template
    making.load(base, "SEQ_CLS", num_labels=1, pad_token_id=0).save_pretrained(tmp_path / "whole")
    tokenizer.save_pretrained(tmp_path / "whole")
    options = {"max_length": 40, "prompts": {"rank": "Rank "}, "default_prompt_name": "rank"}
    CrossEncoder(str(tmp_path / "whole"), **options).save(saved := str(tmp_path / "saved"))
    wanted = CrossEncoder(saved).predict([(TEXTS[0], text) for text in TEXTS], batch_size=1)
    with LLM(saved, dtype="float32") as llm:
        outputs = llm.score(TEXTS[0], TEXTS)
    assert_allclose([each.outputs.score for each in outputs], wanted, atol=1e-3)
    assert len(outputs[2].prompt_token_ids) == 40


def test_an_adapters_tokenizer_closes_its_texts(tiny_model, tmp_path):
    tokenizer = framed(tiny_model, tmp_path / "framed")
    made = making.embedder(tiny_model, tmp_path / "adapter")
    tokenizer.save_pretrained(made.path)
    with LLM(tiny_model, dtype="float32") as llm:
        plain, closed = llm.embed(["a"] * 2, lora_request=[None, made.path])
    assert closed.prompt_token_ids == [1, *plain.prompt_token_ids, 2]


def test_qwen3_rerankers_prompt(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(0)
    (model := transformers.Qwen3ForCausalLM(config)).save_pretrained(folder)
    query = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        "answer the query\n<Query>: Fox?\n"
    )
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    document = f"<Document>: {LONG}{ending}"
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(query + document)])).logits[0, -1]
    wanted = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    with LLM(folder, dtype="float32", hf_overrides=overrides, max_model_len=512) as llm:
        outputs = llm.score(["Fox?", query], [LONG, document])
        cut = llm.score(["Fox?", query], [LONG, document], truncate_prompt_tokens=120)
        [asked] = llm.score("Fox?", ending, chat_template_kwargs={"instruction": "Find a fox"})
    assert_allclose([each.outputs.score for each in outputs], [wanted] * 2, atol=1e-3)
    assert cut[0].prompt_token_ids == cut[1].prompt_token_ids
    assert tokenizer.decode(cut[0].prompt_token_ids).endswith(ending)
    assert "<Instruct>: Find a fox\n" in tokenizer.decode(asked.prompt_token_ids)
    assert asked.prompt_token_ids.count(2) == 2
