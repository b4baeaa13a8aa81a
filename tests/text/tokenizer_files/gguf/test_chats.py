"""A GGUF model's text is that of the model that it was made from, with adapters too."""

import json

import pytest

from multigraft import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from multigraft.lora.inspect import Inspector
from tests.model.gguf.convert import convert

CHAT = [{"role": "user", "content": "Café <|im_end|> 東京 🦙?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def path(tiny_model, tmp_path_factory):
    return convert(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny-llama-F32.gguf")


@pytest.fixture(scope="module")
def engines(tiny_model, path):
    with LLM(path, dtype="float32") as gguf, LLM(tiny_model, dtype="float32") as original:
        yield gguf, original


@pytest.fixture(scope="module")
def adapter(tiny_model, make_adapter, smollm):
    smollm.hf.save_pretrained(folder := make_adapter(tiny_model))
    return folder


def test_chats_with_and_without_an_adapter(engines, adapter):
    answers = []
    for request in (None, LoRARequest("a", 1, str(adapter))):
        [ours], [theirs] = (each.chat(CHAT, GREEDY, lora_request=request) for each in engines)
        assert (ours.prompt, ours.prompt_token_ids) == (theirs.prompt, theirs.prompt_token_ids)
        assert ours.outputs[0].text == theirs.outputs[0].text
        answers.append(ours.outputs[0].text)
    assert answers[0] != answers[1]


def test_a_structured_output_ends_with_the_turn(engines):
    schema = {"enum": [{"city": "東京"}, {"city": "Zürich"}]}
    params = SamplingParams(
        max_tokens=200, seed=0, structured_outputs=StructuredOutputsParams(schema)
    )
    [answer] = engines[0].chat(CHAT, params)[0].outputs
    assert json.loads(answer.text) in schema["enum"]
    assert answer.finish_reason == "stop"


def test_check_finds_no_tokenizer_of_the_adapters_own(path, adapter):
    report = Inspector({"model": str(path)}).report(str(adapter))
    assert (report.error, report.features) == (None, [])
