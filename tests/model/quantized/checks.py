"""What must hold for any quantized model, against transformers and PEFT on its dequantized weights.

`adapter` is a PEFT folder or None. Other keywords go to `LLM`.
"""

import random

import torch
from transformers.pytorch_utils import Conv1D

from multigraft import LLM, SamplingParams
from tests.model.small import PIECES
from tests.oracle import Oracle, divergences, largest_error, scored_greedy


def _prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(len(PIECES)), k=length)}


PROMPT = _prompt(0, 60)


def save_adapter(dequantized, folder, **options):
    """A random LoRA on every linear layer but the head. `options` go to PEFT's config."""
    oracle = Oracle(dequantized)
    targets = [
        name
        for name, module in oracle.module.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head"
    ]
    options = {"std": 0.15, "target_modules": targets, "r": 4, "lora_alpha": 4} | options
    return oracle.save_random_adapter(folder, **options)


def check_model(quantized, dequantized, adapter=None, **options):
    oracle = Oracle(dequantized)
    check_float32(quantized, oracle, adapter, **options)
    check_default_dtype(quantized, oracle, adapter, **options)


def check_float32(quantized, oracle, adapter=None, **options):
    with _open(quantized, dtype="float32", **options) as llm:
        outputs = scored_greedy(llm, [PROMPT], _both(adapter), max_tokens=8)
    errors = [largest_error(output, oracle.logprobs(output)) for output in outputs]
    assert all(error < 1e-3 for error in errors), errors
    if adapter:
        tokens, (base, adapted) = PROMPT["prompt_token_ids"][1:], outputs
        rows = zip(tokens, base.prompt_logprobs[1:], adapted.prompt_logprobs[1:], strict=True)
        assert max(abs(a[token].logprob - b[token].logprob) for token, a, b in rows) > 0.05


def check_default_dtype(quantized, oracle, adapter=None, **options):
    """KL is small, and a batch has the bits of lone requests.

    A mixture should choose every expert, since rounding flips near ties between them.
    """
    params = SamplingParams(
        temperature=0, max_tokens=6, logprobs=5, ignore_eos=True, detokenize=False
    )
    prompts = [PROMPT, PROMPT, _prompt(1, 3), _prompt(2, 21), _prompt(3, 90)]
    adapters = [None, adapter, adapter, None, adapter]

    def bits(llm, prompts, adapters):
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]

    with _open(quantized, enable_prefix_caching=False, max_num_batched_tokens=37, **options) as llm:
        outputs = scored_greedy(llm, [PROMPT], _both(adapter), max_tokens=8, num_logprobs=-1)
        alone = [bits(llm, [p], [a])[0] for p, a in zip(prompts, adapters, strict=True)]
        assert bits(llm, prompts, adapters) == alone
    means = [divergences(output, oracle.logprobs(output)).mean() for output in outputs]
    assert all(0 < mean < 0.01 for mean in means), means


def _open(model, **options):
    return LLM(model, **{"num_threads": 1, "max_model_len": 128} | options)


def _both(adapter):
    return [None, adapter] if adapter else [None]
