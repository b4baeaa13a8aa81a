"""Every family behind `LLM` on the CUDA back end, against the NumPy interpreter.

tests/model/test_families.py compares that interpreter with transformers.
"""

import json
import random

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

from multigraft import LLM, SamplingParams
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from tests.backends.interpreter import forward, log_softmax
from tests.backends.programs import random_adapter
from tests.model.small import SETTINGS, WINDOW, small_model

OPTIONS = {"device": "cuda", "dtype": "float32", "kv_cache_memory_bytes": 2**22}
OPTIONS |= {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 2}
PROMPT = random.Random(0).choices(range(256), k=WINDOW + 3)
RANK = 2


def saved(family, folder):
    """The family's small model, as a folder and as the interpreter takes it."""
    kind = SETTINGS.get(family, {}).get("model_type", family)
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} cannot write {kind}")
    return small_model(family, folder), open_model(str(folder), Hub(), None, 64)


def save_adapter(program, folder):
    """On every linear layer, router and expert, and on the head."""
    modules = {k: v._replace(scale=0.5) for k, v in random_adapter(program, RANK).items()}
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": values
        for name, delta in modules.items()
        for side, values in zip("AB", delta, strict=False)
    }
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 1, "target_modules": [*modules]}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, modules


def assert_follows(output, model, adapters=(), banned=()):
    """Each token is the likeliest that is not banned, with the right logprob."""
    [answer], prompt = output.outputs, output.prompt_token_ids
    tokens = [*prompt, *answer.token_ids]
    logits = forward(model.program, model.read, tokens[:-1], adapters)[len(prompt) - 1 :]
    allowed = logits.copy()
    allowed[:, [*banned]] = -np.inf
    assert list(answer.token_ids) == allowed.argmax(1).tolist()
    for found, wanted in zip(answer.logprobs, log_softmax(logits), strict=True):
        values = [entry.logprob for entry in found.values()]
        assert values == pytest.approx(wanted[[*found]], abs=1e-3)


def greedy(max_tokens, banned=()):
    bias = dict.fromkeys(banned, -100)
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True, logit_bias=bias
    )


@pytest.mark.parametrize("family", [*SETTINGS, "gpt2"])
def test_family_with_an_adapter_and_without(family, tmp_path):
    folder, model = saved(family, tmp_path / "model")
    adapter, modules = save_adapter(model.program, tmp_path / "adapter")
    with LLM(folder, **OPTIONS) as llm:
        adapted, base = llm.generate([PROMPT, PROMPT[:3]], greedy(2), lora_request=[adapter, None])
    assert_follows(adapted, model, [(modules, 1.0)])
    assert_follows(base, model)


@pytest.mark.parametrize("family", ["qwen3_5", "granite4", "lfm2", "gemma3"])
def test_lookup_on_models_with_state_or_windows(family, tmp_path):
    folder, model = saved(family, tmp_path)
    with LLM(folder, spec_method="ngram", **OPTIONS) as llm:
        [first] = llm.generate([PROMPT], greedy(7))
        # The first answer gives the second its drafts, which go wrong at the banned token.
        banned = first.outputs[0].token_ids[3:4]
        [second] = llm.generate([PROMPT], greedy(7, banned))
        stats = llm.stats()
    assert_follows(first, model)
    assert_follows(second, model, banned=banned)
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
