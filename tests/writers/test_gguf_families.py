"""llama.cpp computes what transformers does on the files that the tests' converter writes.

That converter and the reader might otherwise share a mistake.
"""

import re

import llama_cpp
import numpy as np
import pytest
import torch

from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from tests.backends.interpreter import log_softmax
from tests.model.gguf.convert import convert, fuse
from tests.model.gguf.families import CASES, small_model
from tests.model.settings import SETTINGS

TOKENS = np.random.default_rng(0).integers(0, 83, 60).tolist()
_UNBIASED = {"attention_bias": False}
_SQUARE_STATE = _UNBIASED | {"linear_value_head_dim": 12, "rms_norm_eps": 1e-6}
_YARN = SETTINGS["qwen3"]["rope_parameters"]
_UNSCALED = {"rope_type": "default", "rope_theta": _YARN["rope_theta"]}
_ONE_BASE = {"rope_parameters": {"full_attention": _YARN, "sliding_attention": _UNSCALED}}
# What llama.cpp lacks in each family, and its releases do not use.
_WITHOUT = {
    "gemma": _UNBIASED,
    # llama.cpp rounds the ends of YaRN's ramp, whatever the release says.
    "gpt_oss": {"rope_parameters": SETTINGS["gpt_oss"]["rope_parameters"]},
    "granite4": {"mamba_proj_bias": False},
    "lfm": {"conv_bias": False} | _UNBIASED,
    "nemotron_h": {"use_bias": False, "mlp_bias": False},
    "olmo3": _UNBIASED | {"head_dim": 12, "num_hidden_layers": 4, "layer_types": None} | _ONE_BASE,
    "phi3": {"sliding_window": None},
    "qwen3": _UNBIASED,
    "qwen3$": {"rope_parameters": _YARN},  # It reads neither attention_factor nor beta_fast.
    "qwen3_5": _SQUARE_STATE,
    "qwen3_next": _SQUARE_STATE,
    "smollm3": _UNBIASED | {"mlp_bias": False},
}


def open_in_llama_cpp(path):
    options = {"type_k": 0, "type_v": 0, "n_threads": 1, "n_threads_batch": 1}  # a float32 cache
    options |= dict.fromkeys(("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), -1.0)
    return llama_cpp.Llama(str(path), n_ctx=128, logits_all=True, verbose=False, **options)


def check(case, folder, edit=None):
    chosen = (each for start, each in _WITHOUT.items() if re.match(start, case))
    folder, module = small_model(case, folder, **{k: v for x in chosen for k, v in x.items()})
    module.set_attn_implementation("eager")  # Only this applies soft caps and sinks.
    with torch.no_grad():
        wanted = module(torch.tensor([TOKENS]), use_cache=False).logits[0].log_softmax(-1)
    model = open_in_llama_cpp(convert(folder, folder / "model.gguf", edit=edit))
    model.eval(TOKENS)
    found = log_softmax(np.array(model.scores[: len(TOKENS)], np.float64))
    # ggml looks GELU up in a table of float16. A wrong layout is off by more than 0.3.
    limit = 0.03 if re.match("gemma|gpt2|mpt", case) else 1e-3
    np.testing.assert_allclose(found, wanted, atol=limit, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_family(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("case", ["llama3", "qwen3_5_moe"])
def test_fused_tensors(case, tmp_path):
    check(case, tmp_path, fuse)


@pytest.mark.parametrize(
    "texts",
    [
        "<|eot_id|> <|eom_id|> <|end_of_text|> <|python_tag|>",
        "<|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|>",
        "<|return|> <|call|> <|end|> <|start|>",
        "<|end|> </s> <|assistant|>",
        "<eos> <end_of_turn> <start_of_turn>",
        "<eos> <turn|> <|tool_response> <tool_response|>",
    ],
)
def test_end_tokens(texts, tmp_path):
    def add_tokenizer(writer, folder, vocab_size):
        names = [*texts.split(), "a", "b", "ab"]
        names += [f"x{index}" for index in range(len(names), vocab_size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(names)
        writer.add_token_types([3 if name[0] == "<" else 1 for name in names])
        writer.add_token_merges(["a b"])
        writer.add_eos_token_id(0)

    folder, module = small_model("llama3", tmp_path)
    path = convert(folder, folder / "model.gguf", add_tokenizer=add_tokenizer)
    theirs = open_in_llama_cpp(path)
    vocabulary, tokens = llama_cpp.llama_model_get_vocab(theirs.model), module.config.vocab_size
    wanted = {token for token in range(tokens) if llama_cpp.llama_vocab_is_eog(vocabulary, token)}
    assert len(wanted) > 1
    assert open_model(str(path), Hub(), None, None).eos_token_ids == wanted
