"""The patterns of vLLM's pooling examples, old and new."""

import asyncio
import sys

import pytest
import torch

from tests.pooling import making

PROMPTS = ["hello world", "hello"]


@pytest.fixture(scope="module")
def llm(vllm, mistral):
    with vllm.LLM(model=mistral, enforce_eager=True, dtype="float32") as llm:
        yield llm


def test_embed_classify_and_score(vllm, llm, mistral, tmp_path):
    from vllm.lora.request import LoRARequest
    from vllm.outputs import ClassificationRequestOutput, EmbeddingRequestOutput

    [embedded] = llm.embed(PROMPTS[0], pooling_params=vllm.PoolingParams(dimensions=8))
    assert isinstance(embedded, EmbeddingRequestOutput)
    assert len(embedded.outputs.embedding) == 8
    made = making.classifier(mistral, tmp_path, 2)
    [labelled] = llm.classify(PROMPTS[0], lora_request=LoRARequest("a", 1, str(made.path)))
    assert isinstance(labelled, ClassificationRequestOutput)
    wanted = torch.tensor(made(labelled.prompt_token_ids)).softmax(-1).tolist()
    assert labelled.outputs.probs == pytest.approx(wanted, abs=1e-3)
    [rows] = llm.reward(PROMPTS[0], lora_request=made.path)
    assert rows.outputs.data[-1].tolist() == labelled.outputs.probs
    same, other = (each.outputs.score for each in llm.score(PROMPTS[0], PROMPTS))
    assert other < same == pytest.approx(1)


def test_data_is_a_tensor(vllm, llm, monkeypatch):
    outputs = llm.encode(PROMPTS, pooling_task="token_embed")
    rows = torch.cat([each.outputs.data.cpu() for each in outputs])
    assert len(rows) == sum(len(each.prompt_token_ids) for each in outputs)
    last = vllm.EmbeddingRequestOutput.from_base(llm.encode(PROMPTS[1])[0]).outputs.embedding
    assert last == rows[-1].tolist()
    monkeypatch.setitem(sys.modules, "torch", None)
    [output] = llm.encode(prompt_token_ids=outputs[1].prompt_token_ids)
    assert output.outputs.data.detach().float().cpu().numpy().tolist() == last


def test_old_names_of_parameters(vllm, llm):
    late = vllm.PoolingParams()
    late.normalize = False
    each = [
        vllm.PoolingParams(use_activation=False),
        vllm.PoolingParams(normalize=False).clone(),
        late,
        None,
    ]
    new, old, changed, normalized = (
        x.outputs for x in llm.embed(["hello"] * 4, pooling_params=each)
    )
    assert new == old == changed != normalized
    with pytest.raises(ValueError, match="nearest is 'dimensions'"):
        vllm.PoolingParams(dimension=2)


def test_a_pooling_runner_with_a_pooler_config(vllm, llm, mistral):
    from vllm.config import PoolerConfig

    config = PoolerConfig(pooling_type="MEAN", use_activation=False)
    with vllm.LLM(mistral, runner="pooling", pooler_config=config, dtype="float32") as pooling:
        [mean] = pooling.embed(PROMPTS[0])
    params = vllm.PoolingParams(use_activation=False)
    [rows] = llm.encode(PROMPTS[0], params, pooling_task="token_embed")
    assert mean.outputs.embedding == pytest.approx(rows.outputs.data.mean(0).tolist(), abs=1e-5)


def test_both_engines_take_pooling_params(vllm, llm, mistral):
    from vllm.pooling_params import PoolingParams

    params, keywords = PoolingParams(task="embed"), {"truncation": True, "max_length": 2}
    [wanted] = llm.encode(PROMPTS[0], params, tokenization_kwargs=keywords)
    llm.llm_engine.add_request("a", PROMPTS[0], params, tokenization_kwargs=keywords)
    [stepped] = llm.llm_engine.step()
    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(mistral, dtype="float32"))

    async def ask():
        outputs = engine.encode(PROMPTS[0], params, "a", tokenization_kwargs=keywords)
        return [each async for each in outputs]

    [awaited] = asyncio.run(ask())
    engine.shutdown()
    assert torch.equal(stepped.outputs.data, wanted.outputs.data)
    assert torch.equal(awaited.outputs.data, wanted.outputs.data)
