"""What a file's metadata says is applied or refused by name."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.generation import generation_defaults
from multigraft.model.gguf.container import open_gguf
from multigraft.model.gguf.model import read_model
from multigraft.model.gguf.names import ARCHITECTURES
from multigraft.model.gguf.places import is_of
from multigraft.model.gguf.settings import SETTINGS
from tests.model.gguf.convert import convert, no_tokenizer
from tests.model.gguf.families import small_model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def file(case):
        folder, _ = small_model(case, tmp_path_factory.mktemp(case))
        return open_gguf(convert(folder, folder / "model.gguf", add_tokenizer=no_tokenizer))

    return file


def changed(file, metadata=None, tensors=None):
    """None removes a key or a tensor, and a tensor is given as the name of the one to copy."""
    copies = {
        name: other and replace(file.tensors[other], name=name)
        for name, other in (tensors or {}).items()
    }
    both = file.metadata | (metadata or {}), file.tensors | copies
    metadata, tensors = ({k: v for k, v in each.items() if v is not None} for each in both)
    return read_model(replace(file, metadata=metadata, tensors=tensors), None)


def test_every_architecture_has_settings_and_names(converted):
    assert SETTINGS.keys() == ARCHITECTURES.keys()
    spec = changed(converted("mixtral")).spec
    assert is_of("llama", spec) and not is_of("qwen2", spec) and not is_of("bert", spec)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("llama3", "general.architecture", "deepseek2"),
        ("llama3", "general.architecture", None),
        ("llama3", "llama.attention.causal", False),
        ("llama3", "llama.attention.scale", 0.5),
        ("llama3", "llama.key_of_a_later_version", 2),
        ("llama3", "llama.rope.scaling.type", "other"),
        ("llama3", "llama.rope.scaling.attn_factor", 1.5),
        ("llama3", "llama.rope.freq_base", float("nan")),
        ("llama3", "llama.attention.head_count_kv", [1, 2]),
        ("llama3", "llama.embedding_length", None),
        ("llama3", "llama.embedding_length", "48"),
        ("llama3", "llama.block_count", 2**31),
        ("llama3", "llama.block_count", 0),
        ("llama3", "tokenizer.ggml.eot_token_id", "2"),
        ("llama3", "tokenizer.ggml.eos_token_ids", ["2"]),
        ("qwen3_next", "qwen3next.ssm.v_head_reordered", True),
        ("qwen3_next", "qwen3next.norm_top_k_prob", False),
        ("mixtral", "llama.expert_weights_scale", 2.5),
        ("qwen2", "qwen2.attention.sliding_window", 16),
        ("qwen2", "qwen2.rope.scaling.yarn_ext_factor", 0.5),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True] * 4),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
    ],
    ids=str,
)
def test_a_key_that_is_refused(converted, case, key, value):
    with pytest.raises(ModelError, match=rf"^[^:]+model\.gguf: '?{key}\b"):
        changed(converted(case), {key: value})


@pytest.mark.parametrize(
    ("case", "name", "copy"),
    [
        ("llama3", "blk.0.attn_q_norm.weight", "output_norm.weight"),
        ("llama3", "blk.2.attn_norm.weight", "output_norm.weight"),
        ("llama3", "blk.0.attn_q.scale", "output_norm.weight"),
        ("llama3", "output.bias", "output_norm.weight"),
        ("llama3", "blk.1.attn_k.weight", None),
        ("llama3", "blk.1.attn_k.bias", None),
        ("llama3", "blk.1.attn_k.weight", "blk.1.attn_q.weight"),
        ("llama3", "blk.1.ffn_up.weight", "blk.1.ffn_down.weight"),
        ("llama3", "rope_freqs.weight", "blk.0.attn_norm.weight"),
        ("llama3", "token_embd.weight", None),
        ("mixtral", "blk.0.ffn_up_exps.weight", None),
        ("mixtral", "blk.0.ffn_up.1.weight", "blk.0.attn_k.weight"),
        ("granite4", "blk.0.ffn_gate_shexp.weight", None),
        ("qwen3_next", "blk.0.attn_qkv.weight", None),
        ("qwen3_next", "blk.0.attn_gate.weight", None),
        ("phi3", "rope_factors_short.weight", None),
        ("gemma4", "blk.1.attn_k.weight", None),
    ],
    ids=str,
)
def test_a_tensor_that_is_refused(converted, case, name, copy):
    with pytest.raises(ModelError, match=rf"model\.gguf: .*{name}"):
        changed(converted(case), tensors={name: copy})


def test_a_weight_that_is_stored_twice(converted):
    file = converted("mixtral")
    one = replace(file.tensors["blk.0.ffn_up_exps.weight"].rows(1, 0, 80), name="blk.0.ffn_up.1")
    with pytest.raises(ModelError, match=r"ffn_up_exps\.weight and blk\.0\.ffn_up\.1 overlap"):
        read_model(replace(file, tensors=file.tensors | {"blk.0.ffn_up.1.weight": one}), None)


@pytest.mark.parametrize(
    "case",
    ["gemma4", "gpt_oss", "granite4", "lfm3", "llama3", "mpt", "nemotron_h", "phi3", "qwen3_next"],
)
def test_any_value_of_any_key_opens_or_is_refused(converted, case):
    file, rng = converted(case), random.Random(case)
    values = None, 0, 1, 3, -1, 4096, 2**64 - 1, 0.5, 1e300, float("nan"), True, "x", [], [2], ["x"]
    refused = 0
    for key in file.metadata:
        for value in rng.sample(values, 2):
            try:
                changed(file, {key: value})
            except ModelError:
                refused += 1
    assert 0 < refused < 2 * len(file.metadata)


def test_a_config_of_another_architecture(converted):
    config = changed(file := converted("llama3")).settings | {"model_type": "qwen3"}
    with pytest.raises(ModelError, match="its architecture is llama, and not qwen3"):
        read_model(file, None, config)


def test_a_window_is_applied_where_a_writer_kept_it(converted):
    model = changed(converted("mixtral"), {"llama.attention.sliding_window": 20})
    assert {block.window for block in model.spec.blocks(Attention)} == {20}


@pytest.mark.parametrize(
    ("keys", "slower"),
    [
        ({"scale_linear": 4.0}, 4),
        ({"scaling.factor": 4.0}, 4),
        ({"scaling.factor": 4.0, "scaling.type": "none"}, 1),
        ({"scaling.factor": 0.0, "scaling.type": "linear"}, 1),
    ],
    ids=str,
)
def test_linear_scaling_as_older_files_have_it(converted, keys, slower):
    plain, scaled = (
        changed(converted("mixtral"), each).spec.layers[0][0].rotary.frequencies
        for each in ({}, {f"llama.rope.{key}": value for key, value in keys.items()})
    )
    np.testing.assert_allclose(np.multiply(scaled, slower), plain)


@pytest.mark.parametrize(
    ("texts", "ends"),
    [
        ("<|im_start|> <|im_end|> <|endoftext|>", {1, 2}),
        ("<|return|> <|call|> <|end|>", {0, 1}),
        ("<|assistant|> <|end|> </s>", {1, 2}),
        ("a b c </s> <end_of_turn>", {4}),  # Here </s> is ordinary text.
    ],
)
def test_end_tokens(converted, texts, ends):
    keys = {"tokens": texts.split(), "token_type": [3, 3, 3, 1, 4]}
    keys |= {"eos_token_id": 10, "eot_token_id": 11, "eom_token_id": 12, "fim_sep_token_id": 9999}
    keys |= {"eos_token_ids": [10, 13]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert changed(converted("llama3"), metadata).eos_token_ids == ends | {10, 11, 12, 13}


def defaults(file, **keys):
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    model = changed(file, metadata | {"tokenizer.ggml.suppress_tokens": [5]})
    return dict(generation_defaults(model.generation, file.path))


def test_sampling_defaults(converted):
    keys = {"temp": float(np.float32(0.6)), "top_k": 20, "top_p": 0.5, "min_p": 0.25}
    found = defaults(converted("llama3"), **keys, penalty_repeat=1.5, mirostat=0, mirostat_tau=5.0)
    assert [*found.pop("suppress_tokens")] == [5]
    wanted = {"temperature": 0.6, "top_k": 20, "top_p": 0.5, "min_p": 0.25}
    assert found == wanted | {"repetition_penalty": 1.5}


@pytest.mark.parametrize("key", ["mirostat", "penalty_last_n", "xtc_probability"])
def test_a_sampler_of_llama_cpp_is_refused(converted, key):
    with pytest.raises(ModelError, match=f"general.sampling.{key}"):
        defaults(converted("llama3"), penalty_repeat=1.5, **{key: 1})
