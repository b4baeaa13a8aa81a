"""Every family, through the engine, against transformers and PEFT."""

import json
import random
import re
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from multigraft import LLM, SamplingParams
from tests.model.small import (
    PIECES,
    SETTINGS,
    WINDOW,
    qwen1_name,
    random_module,
    save_tokenizer,
    small_model,
)
from tests.oracle import Oracle, divergences, largest_error, scored_greedy


def prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(len(PIECES)), k=length)}


LONG = prompt(0, 3 * WINDOW)


class Case(NamedTuple):
    model: object
    adapter: object
    oracle: Oracle
    oracle_adapter: object

    def open(self, dtype, **options):
        return LLM(self.model, dtype=dtype, num_threads=1, max_model_len=128, **options)

    def wanted(self, output):
        return self.oracle.logprobs(
            replace(output, lora_request=output.lora_request and self.oracle_adapter)
        )


def save_adapter(oracle, folder):
    """On every linear layer but the head. Experts and routers are not linear layers to PEFT."""
    modules = oracle.module.named_modules()
    targets = [name for name, each in modules if isinstance(each, torch.nn.Linear)]
    targets.remove("lm_head")
    if oracle.module.config.model_type == "nemotron_h":  # PEFT refuses this family's out_proj.
        targets = [name for name in targets if not name.endswith("out_proj")]
    return oracle.save_random_adapter(folder, std=0.15, target_modules=targets, r=4, lora_alpha=4)


def edit_adapter(folder, change, **options):
    tensors = {k: t.clone() for k, t in load_file(folder / "adapter_model.safetensors").items()}
    save_file(change(tensors), folder / "adapter_model.safetensors")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def qwen1_case(model, folder):
    """With one A for queries, keys and values, a Qwen 2 adapter equals one on `c_attn`."""

    def share(tensors):
        return {k: tensors[re.sub("[kv]_proj.lora_A", "q_proj.lora_A", k)].clone() for k in tensors}

    def fuse(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name] = parts[0] if "lora_A" in name else torch.cat(parts)
        return {qwen1_name(name): tensor for name, tensor in tensors.items()}

    random_module("qwen1").save_pretrained(folder / "qwen2")
    oracle = Oracle(folder / "qwen2")
    edit_adapter(separate := save_adapter(oracle, folder / "separate"), share)
    fused = shutil.copytree(separate, folder / "fused")
    targets = ["c_attn", "c_proj", "w1", "w2"]
    edit_adapter(fused, fuse, target_modules=targets, base_model_name_or_path=str(model))
    return Case(model, fused, oracle, separate)


def multimodal_case(model, folder):
    """An adapter of the text model alone, which has the same weights."""
    whole, text = (
        random_module("gemma3_multimodal"),
        random_module("gemma3", final_logit_softcapping=None),
    )
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.save_pretrained(folder / "text")
    oracle = Oracle(folder / "text")
    tokens = LONG["prompt_token_ids"]
    assert oracle.logits(tokens) == pytest.approx(Oracle(model).logits(tokens), abs=1e-5)
    return Case(model, adapter := save_adapter(oracle, folder / "adapter"), oracle, adapter)


@pytest.fixture(scope="module", params=SETTINGS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = small_model(request.param, folder / "model")
    if special := {"qwen1": qwen1_case, "gemma3_multimodal": multimodal_case}.get(request.param):
        return special(model, folder)
    oracle = Oracle(model)
    return Case(model, adapter := save_adapter(oracle, folder / "adapter"), oracle, adapter)


def test_float32(case):
    with case.open("float32") as llm:
        outputs = scored_greedy(llm, [LONG], [None, case.adapter], max_tokens=12)
    base, adapted = outputs
    assert all(largest_error(output, case.wanted(output)) < 1e-3 for output in outputs)
    tokens = base.prompt_token_ids[1:]
    rows = zip(tokens, base.prompt_logprobs[1:], adapted.prompt_logprobs[1:], strict=True)
    assert max(abs(a[token].logprob - b[token].logprob) for token, a, b in rows) > 0.05


# In these models, rounding can flip a near tie between experts, unless every one is chosen.
EVERY_EXPERT = {
    "gemma4_text": {"top_k_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 4},
    "granitemoehybrid": {"num_experts_per_tok": 4},
    "lfm2_moe": {"num_experts_per_tok": 6},
    "nemotron_h": {"num_experts_per_tok": 9, "topk_group": 3},
    "qwen3_5_moe_text": {"num_experts_per_tok": 6},
    "qwen3_next": {"num_experts_per_tok": 6},
}


def with_every_expert(case, folder):
    config = json.loads((case.model / "config.json").read_text())
    text = config.get("text_config", config)
    if text["model_type"] not in EVERY_EXPERT:
        return case
    text |= EVERY_EXPERT[text["model_type"]]
    (shutil.copytree(case.model, folder) / "config.json").write_text(json.dumps(config))
    return case._replace(model=folder, oracle=Oracle(folder))


def test_bfloat16(case, tmp_path):
    case = with_every_expert(case, tmp_path / "model")
    with case.open("bfloat16") as llm:
        outputs = scored_greedy(llm, [LONG], [None, case.adapter], max_tokens=12, num_logprobs=-1)
    means = [divergences(output, case.wanted(output)).mean() for output in outputs]
    assert all(0 < mean < 0.001 for mean in means), means


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_identical_bits_in_a_batch(case, dtype):
    params = SamplingParams(temperature=0, max_tokens=WINDOW, logprobs=5, ignore_eos=True)
    prompts = [LONG, LONG, prompt(1, 3), prompt(2, WINDOW + 1), prompt(3, 90)]
    adapters = [None, case.adapter, case.adapter, None, case.adapter]

    def bits(llm, prompts, adapters):
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]

    with case.open(dtype, enable_prefix_caching=False, max_num_batched_tokens=37) as llm:
        alone = [bits(llm, [p], [a])[0] for p, a in zip(prompts, adapters, strict=True)]
        assert bits(llm, prompts, adapters) == alone


def test_longrope_past_the_original_length(tmp_path):
    random_module("phi3", original_max_position_embeddings=32).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with LLM(tmp_path, dtype="float32", max_model_len=128) as llm:
        [output] = scored_greedy(llm, [LONG], [None], max_tokens=12)
    assert largest_error(output, Oracle(tmp_path).logprobs(output)) < 1e-3
