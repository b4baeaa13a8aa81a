"""llama.cpp and the engine give the same logprobs for one GGUF model and one GGUF LoRA."""

import llama_cpp
import numpy as np
import pytest

from tests.backends.interpreter import log_softmax
from tests.lora.gguf_lora import save_gguf
from tests.lora.trained import QuantizedFamily
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.oracle import all_tokens, largest_error, scored_greedy

STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
UNBIASED = {"attention_bias": False}
SQUARE_STATE = UNBIASED | {"linear_value_head_dim": 12, "rms_norm_eps": 1e-6}
ALL = {"target_modules": r".*(_proj|embed_tokens|lm_head)", "rank_pattern": {"k_proj": 2}}
UNBIASED_MAMBA = {"mamba_proj_bias": False}
MLP = ["input_linear", "output_linear", "q_proj"]
# A family, changes that llama.cpp needs in its config, the adapter's options and its file's alpha.
CASES = {
    "tables_and_ranks": ("llama3", {}, ALL, 6.0),
    "alpha_0": ("llama3", {}, {}, 0.0),
    "qwen2": ("qwen2", {}, {}, 6.0),
    "gemma2": ("gemma2", UNBIASED, {}, 6.0),
    "experts": ("mixtral", {}, STACKS | {"target_modules": ["q_proj", "gate"]}, 6.0),
    "split_mlp": ("granite4_dense", UNBIASED_MAMBA, {"target_modules": MLP}, 6.0),
    "qwen3_5": ("qwen3_5", SQUARE_STATE, {}, 6.0),
    "qwen3_next": ("qwen3_next", SQUARE_STATE, {"target_modules": r".*linear_attn.*_proj.*"}, 6.0),
}


def llama_logprobs(model, adapter, tokens):
    options = {"type_k": 0, "type_v": 0, "n_threads": 1, "n_threads_batch": 1}  # a float32 cache
    options |= {"lora_path": adapter and str(adapter), "logits_all": True, "verbose": False}
    llama = llama_cpp.Llama(str(model), n_ctx=64, **options)
    llama.eval(tokens)
    return log_softmax(np.array(llama.scores[: len(tokens)], np.float64))


@pytest.mark.parametrize("case", CASES)
def test_same_logprobs(case, tmp_path):
    name, changes, options, alpha = CASES[case]
    floats, _ = small_model(name, tmp_path / "float", **changes)
    family = QuantizedFamily(convert(floats, tmp_path / "model.gguf"), floats, tmp_path)
    trained, keys = family.train(**options), {"adapter.lora.alpha": alpha}
    path = save_gguf(trained.live, floats, tmp_path / "a.gguf", edit=lambda k, _: k.update(keys))
    with family.open("float32") as llm:
        [output] = scored_greedy(llm, [trained.prompt], [path], max_tokens=3)
    adapted, base = (
        largest_error(output, llama_logprobs(family.path, adapter, all_tokens(output)[:-1]))
        for adapter in (path, None)
    )
    assert adapted < 0.01 < 0.2 < base, (adapted, base)
