"""The options that transformers ignores, against MPT written out in NumPy."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from multigraft import LLM
from multigraft.errors import ModelError
from tests.model.small import SETTINGS, save_tokenizer
from tests.oracle import all_tokens, largest_error, scored_greedy

WIDTH, HEADS, SIZE, VOCABULARY = 48, 6, 8, SETTINGS["mpt"]["vocab_size"]
PROMPT = {"prompt_token_ids": np.random.default_rng(0).integers(0, 256, 40).tolist()}
CONFIG = {
    "model_type": "mpt",
    "d_model": WIDTH,
    "n_heads": HEADS,
    "n_layers": 2,
    "max_seq_len": 64,
    "vocab_size": VOCABULARY,
}


class Mpt:
    """Makes up each tensor when it is first used. `options` holds attn_config's keys too."""

    def __init__(self, options):
        self.option, self.tensors = options.get, {}

    def tensor(self, name, *shape):
        noise = np.random.default_rng([*name.encode()]).normal(size=shape)
        values = 1.3 * noise / shape[1] ** 0.5 if shape[1:] else 0.3 * noise + ("weight" in name)
        return self.tensors.setdefault(name, values.astype(np.float32)).astype(np.float64)

    def bias(self, name, width):
        return 0 if self.option("no_bias", True) else self.tensor(f"{name}.bias", width)

    def linear(self, name, x, width):
        return x @ self.tensor(f"{name}.weight", width, x.shape[1]).T + self.bias(name, width)

    def norm(self, name, x):
        centred, width = "rmsnorm" not in self.option("norm_type", ""), x.shape[1]
        x = x - centred * x.mean(1, keepdims=True)
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + self.option("norm_eps", 1e-5))
        return x * self.tensor(f"{name}.weight", width) + (centred and self.bias(name, width))

    def attention(self, name, x):
        groups = 1 if self.option("attn_type") == "multiquery_attention" else HEADS
        groups = self.option("kv_n_heads", groups)
        clip = self.option("clip_qkv", np.inf)
        qkv = self.linear(f"{name}.Wqkv", x, WIDTH + 2 * groups * SIZE).clip(-clip, clip)
        q, k, v = np.hsplit(qkv, [WIDTH, WIDTH + groups * SIZE])
        if self.option("qk_ln"):
            q, k = self.norm(f"{name}.q_ln", q), self.norm(f"{name}.k_ln", k)
        distance, heads = np.subtract.outer(range(len(x)), range(len(x))), []
        for head, eighths in enumerate([2, 4, 6, 8, 1, 3]):
            query = np.hsplit(q, HEADS)[head]
            key, value = (np.hsplit(each, groups)[head * groups // HEADS] for each in (k, v))
            slope = self.option("alibi", True) / 2 ** (
                self.option("alibi_bias_max", 8) * eighths / 8
            )
            shares = np.tril(np.exp(query @ key.T / SIZE**0.5 - slope * abs(distance)))
            heads.append(shares / shares.sum(1, keepdims=True) @ value)
        return self.linear(f"{name}.out_proj", np.hstack(heads), WIDTH)

    def logprobs(self, tokens):
        table = self.tensor("transformer.wte.weight", VOCABULARY, WIDTH)
        x = table[tokens]
        if not self.option("alibi", True) and self.option("learned_pos_emb", True):
            x = x + self.tensor("transformer.wpe.weight", 64, WIDTH)[: len(tokens)]
        for block in ("transformer.blocks.0", "transformer.blocks.1"):
            x = x + self.attention(f"{block}.attn", self.norm(f"{block}.norm_1", x))
            inner = int(WIDTH * self.option("expansion_ratio", 4))
            y = self.linear(f"{block}.ffn.up_proj", self.norm(f"{block}.norm_2", x), inner)
            y = y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2
            x = x + self.linear(f"{block}.ffn.down_proj", y, WIDTH)
        if not self.option("tie_word_embeddings", True):
            table = self.tensor("lm_head.weight", VOCABULARY, WIDTH)
        scale = self.option("logit_scale", 1)
        logits = self.norm("transformer.norm_f", x) @ table.T
        logits *= WIDTH**-0.5 if scale == "inv_sqrt_d_model" else scale
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def save_config(folder, options, attention):
    (folder / "config.json").write_text(json.dumps(CONFIG | options | {"attn_config": attention}))


@pytest.mark.parametrize(
    ("options", "attention"),
    [
        ({}, {"alibi_bias_max": 16}),
        ({}, {"alibi": False}),
        ({"learned_pos_emb": False}, {"alibi": False}),
        ({}, {"qk_ln": True}),
        ({}, {"attn_type": "multiquery_attention"}),
        ({}, {"attn_type": "grouped_query_attention", "kv_n_heads": 2}),
        ({"no_bias": False}, {}),
        ({"no_bias": False}, {"qk_ln": True, "clip_qkv": 1, "attn_type": "multiquery_attention"}),
        ({"no_bias": False, "norm_type": "rmsnorm"}, {"qk_ln": True}),
        ({"norm_type": "low_precision_rmsnorm"}, {}),
        ({"norm_eps": 0.1}, {}),
        ({"expansion_ratio": 2.5}, {}),
        ({"logit_scale": 0.5}, {}),
        ({"logit_scale": "inv_sqrt_d_model"}, {}),
        ({"tie_word_embeddings": False}, {}),
    ],
    ids=str,
)
def test_option_that_is_honoured(tmp_path, options, attention):
    reference = Mpt(options | attention)
    reference.logprobs([0])
    save_file(reference.tensors, tmp_path / "model.safetensors")
    save_config(tmp_path, options, attention)
    save_tokenizer(tmp_path)
    with LLM(tmp_path, dtype="float32", num_threads=1) as llm:
        [output] = scored_greedy(llm, [PROMPT], [None], max_tokens=4)
    tokens = all_tokens(output)[:-1]
    assert largest_error(output, reference.logprobs(tokens)) < 1e-3
    assert largest_error(output, Mpt({}).logprobs(tokens)) > 0.05


@pytest.mark.parametrize(
    ("options", "attention", "cause"),
    [
        ({}, {"prefix_lm": True}, "prefix_lm is True"),
        ({}, {"rope": True}, "rope is True"),
        ({}, {"qk_gn": True}, "qk_gn is True"),
        ({}, {"sliding_window_size": 8}, "sliding_window_size is 8"),
        ({}, {"attn_type": "grouped_query_attention"}, "kv_n_heads is None"),
        ({}, "flash", "attn_config is 'flash'"),
        ({"ffn_config": {"ffn_type": "mptglu"}}, {}, "ffn_type is 'mptglu'"),
        ({"norm_type": "batchnorm"}, {}, "norm_type is 'batchnorm'"),
        ({"logit_scale": "half"}, {}, "logit_scale is 'half'"),
        ({"no_bias": "false"}, {}, "no_bias is 'false'"),
    ],
    ids=str,
)
def test_option_that_is_refused_by_name(tmp_path, options, attention, cause):
    save_config(tmp_path, options, attention)
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path)
