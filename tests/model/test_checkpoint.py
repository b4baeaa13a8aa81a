"""Every tensor of a checkpoint is used, changes no answer, or is refused by name."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from multigraft import LLM, SamplingParams
from multigraft.model.program import weights
from tests.model.small import small_model
from tests.model.test_load import INDEX, assert_refused, load

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.0."


def add_shard(folder, tensors):
    save_file(tensors, folder / "more.safetensors")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "more.safetensors")
    (folder / INDEX).write_text(json.dumps(index))


@pytest.fixture
def store_head(tmp_path):
    """Makes a tied model that also stores a head, which is a function of its embedding."""

    def store(head_of):
        path = small_model("qwen2", tmp_path / "base") / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        tensors[EMBED] = tensors[EMBED].bfloat16().float()
        save_file(tensors | {HEAD: head_of(tensors[EMBED].clone())}, path, {"format": "pt"})
        return path.parent

    return store


def with_another_last_value(table):
    table[-1, -1] += 1
    return table


@pytest.mark.parametrize(
    ("head_of", "is_tied"),
    [(torch.clone, True), (torch.Tensor.bfloat16, True), (with_another_last_value, False)],
    ids=["equal", "equal in another dtype", "different"],
)
def test_stored_head_is_tied_as_in_transformers(store_head, monkeypatch, head_of, is_tied):
    monkeypatch.setattr("multigraft.model.files.stored._COMPARED_VALUES", 1000)
    model = load(folder := store_head(head_of))
    oracle = AutoModelForCausalLM.from_pretrained(folder)
    assert model.spec.tied_head == is_tied
    assert (oracle.lm_head.weight is oracle.model.embed_tokens.weight) == is_tied
    assert (HEAD in {weight.name for weight in weights(model.program)}) != is_tied
    head = model.read(model.program[-1].parts[0].weight)
    np.testing.assert_array_equal(head, oracle.lm_head.weight.detach())


def test_trained_tokens_reach_a_head_that_is_stored_twice(store_head, tmp_path):
    base, ids = store_head(torch.clone), [5, 90, 77, 31, 42, 18]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], trainable_token_indices=[77, 42])
    torch.manual_seed(0)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += 0.3 * torch.randn_like(weight)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    wanted = tuned(torch.tensor([ids])).logits[0].log_softmax(-1)[range(5), ids[1:]]
    with LLM(str(base), dtype="float32", num_threads=1, kv_cache_memory_bytes=2**20) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = llm.generate({"prompt_token_ids": ids}, params, lora_request=str(adapter))
    found = [output.prompt_logprobs[at][ids[at]].logprob for at in range(1, 6)]
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (LAYER + "self_attn.q_proj.bias", "no module"),
        (LAYER + "self_attn.q_norm.weight", "no module"),
        (LAYER + "self_attn.sinks", "no module"),
        (LAYER + "mlp.vision_gate.weight", "no module"),
        ("model.layers.2.input_layernorm.weight", "no module"),
        ("lm_head.bias", "no module"),
        ("prompt_encoder.embedding.weight", "no module"),
        (LAYER + "self_attn.q_proj.lora_A.default.weight", "merge_and_unload"),
        (LAYER + "self_attn.q_proj.weight_scale", "quantized"),
    ],
)
def test_tensor_that_no_module_takes(folder, name, cause):
    add_shard(folder, {name: torch.ones(48)})
    assert_refused(folder, name, cause)


def test_extras_change_nothing(folder):
    before = load(folder)
    names = [
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight",
        "model.audio_tower.conv.qweight",
        "visual.merger.weight",
        "model.mm_projector.0.bias",
        "multi_modal_projector.mm_soft_emb_norm.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "v_head.summary.weight",
        "score.weight",
        LAYER + "self_attn.rotary_emb.inv_freq",
        LAYER + "self_attn.masked_bias",
        LAYER + "self_attn.k_scale",
        LAYER + "mlp.up_proj._extra_state",
    ]
    zeros = {LAYER + "self_attn.o_proj.bias": torch.zeros(48)}
    add_shard(folder, {name: torch.ones(4, dtype=torch.int8) for name in names} | zeros)
    assert load(folder).program == before.program


def test_gpt2_with_mask_buffers_and_cross_attention(random_model, tmp_path):
    module = random_model("gpt2", add_cross_attention=True)
    module.config.save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(module.transformer.state_dict() | masks, tmp_path / "model.safetensors")
    assert load(tmp_path).spec.tied_head


def test_model_saved_with_its_adapter_unmerged(random_model, tmp_path):
    module = random_model("llama")
    module.config.save_pretrained(tmp_path)
    tuned = peft.get_peft_model(module, peft.LoraConfig(target_modules=["q_proj"]))
    save_file(tuned.state_dict(), tmp_path / "model.safetensors")
    assert_refused(tmp_path, "merge_and_unload")
