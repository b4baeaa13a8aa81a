"""A converted model is the model it was made from, to transformers and to a PEFT adapter."""

import re

import gguf
import numpy as np
import pytest
import torch

from multigraft import LLM, SamplingParams
from multigraft.errors import ModelError
from multigraft.model import operands
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import weights
from tests.model import small, test_engine
from tests.model.gguf.convert import convert, fuse, no_tokenizer
from tests.model.gguf.families import CASES, small_model
from tests.model.quantized.checks import check_default_dtype, check_float32, save_adapter
from tests.oracle import Oracle, largest_error, scored_greedy

BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}


def opened(folder, name="model", **options):
    path = convert(folder, folder / f"{name}.gguf", add_tokenizer=no_tokenizer, **options)
    return open_model(str(path), Hub(), None, None)


def assert_same(model, other):
    assert model.program == other.program
    for weight in weights(model.program):
        np.testing.assert_array_equal(model.read(weight), other.read(weight))


def rounded(values, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(values), kind), kind)


@pytest.mark.parametrize("case", [case for case in CASES if case != "qwen1"])
def test_logprobs_with_and_without_an_adapter(case, tmp_path):
    folder, _ = small_model(case, tmp_path / "model")
    oracle = Oracle(folder)
    oracle.module.set_attn_implementation("eager")  # Only this applies soft caps and sinks.
    if case == "gpt2":
        adapter = save_adapter(folder, tmp_path / "adapter")
    else:
        # An adapter of a multimodal model has its names, and here none for its towers.
        names = (n for n, each in oracle.module.named_modules() if type(each) is torch.nn.Linear)
        left_out = "lm_head|vis|projector" + "|out_proj" * case.startswith("nemotron")
        targets = [name for name in names if not re.search(left_out, name)]
        options = {"std": 0.15, "target_modules": targets, "r": 4, "lora_alpha": 4}
        adapter = oracle.save_random_adapter(tmp_path / "adapter", **options)
    check_float32(convert(folder, tmp_path / "model.gguf"), oracle, adapter)


def test_qwen1(tmp_path):
    """transformers lacks this family, so its oracle is the equal Qwen 2 model."""
    folder, _ = small_model("qwen1", tmp_path / "model")
    case = test_engine.qwen1_case(folder, tmp_path)
    test_engine.test_float32(case._replace(model=convert(folder, tmp_path / "model.gguf")))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma4", {}),
        ("gpt2", {"n_embd": 64}),
        ("gpt_oss", {}),
        ("granite4", {"shared_intermediate_size": 32, "mamba_n_heads": 4}),
        ("llama3", {}),
        ("qwen3_5_moe", {"linear_value_head_dim": 24}),  # so that a block spans two heads
        ("qwen3_next", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantized_tensors_keep_their_codes(case, changes, tmp_path, monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)  # so that a matrix is read in several parts
    folder, _ = small_model(case, tmp_path, **{} if case == "gpt2" else BLOCKS, **changes)
    model = opened(folder, kind="Q4_1")
    stored = {each.name: each for each in gguf.GGUFReader(folder / "model.gguf").tensors}

    def dequantize(metadata, tensors):
        for name, tensor in stored.items():
            tensors[name] = gguf.dequantize(tensor.data, tensor.tensor_type)

    assert_same(model, floats := opened(folder, "floats", edit=dequantize))
    kept = 0
    for weight, tensor in model.quantized.items():
        parts = [tensor.read_quantized(rows) for rows in tensor.parts()]
        assert {(part.format.bits, part.format.offsets) for part in parts} == {(4, "minimums")}
        values = np.vstack([part.dequantize() for part in parts])
        np.testing.assert_array_equal(values, floats.read(weight))
        kept += values.size
    assert kept == sum(each.n_elements for each in stored.values() if each.tensor_type) > 0


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama3", {}),
        ("qwen3_5", {"linear_value_head_dim": 32}),
        ("qwen3_next", {"num_experts_per_tok": 6}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_default_dtype(case, changes, tmp_path):
    """The checkpoint is rounded beforehand, and Qwen3-Next's in_proj_qkvz gets two types."""
    folder, module = small_model(case, tmp_path / "model", **BLOCKS | changes)
    for each in module.parameters():
        if each.ndim > 1 and not each.shape[-1] % 32:
            each.data = torch.from_numpy(rounded(each.detach().numpy(), "Q4_0"))
    module.save_pretrained(folder)
    path = convert(folder, tmp_path / "model.gguf", lambda n: "Q5_0" if "qkv" in n else "Q4_0")
    quantized = open_model(str(path), Hub(), None, None).quantized
    mixed = {tensor.format.bits for w, tensor in quantized.items() if "qkvz" in w.name}
    assert mixed == ({5} if case == "qwen3_next" else set())
    check_default_dtype(path, Oracle(folder), save_adapter(folder, tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("qkv", "others", "bits"),
    [("Q5_1", "Q4_1", 5), ("Q4_0", "Q8_0", 8), ("Q5_0", "Q4_1", None)],
)
def test_a_module_in_two_types(qkv, others, bits, tmp_path, caplog):
    folder, _ = small_model("qwen3_next", tmp_path, **BLOCKS)
    model = opened(folder, kind=lambda name: qkv if "qkv" in name else others)
    weight, tensor = next(item for item in model.quantized.items() if "qkvz" in item[0].name)
    held = np.vstack([tensor.read_quantized(rows).dequantize() for rows in tensor.parts()])
    assert tensor.format.bits == (bits or 8)
    assert np.array_equal(held, model.read(weight)) == bool(bits)
    assert ("rounded to 8 bits" in caplog.text) == (not bits)
    np.testing.assert_allclose(held, model.read(weight), atol=np.abs(held).max() / 200)


def _split_experts(metadata, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): x for n, x in enumerate(tensors.pop(name))}


def _whole_qkvz(metadata, tensors):
    for layer in (0, 2):
        qkv, z = (tensors.pop(f"blk.{layer}.attn_{name}.weight") for name in ("qkv", "gate"))
        parts = [part.reshape(2, -1, 48) for part in (*np.split(qkv, [24, 48]), z)]
        tensors[f"blk.{layer}.ssm_in.weight"] = np.concatenate(parts, 1).reshape(-1, 48)
        gate = f"blk.{layer}.ffn_gate_inp_shexp.weight"
        tensors[gate] = tensors[gate][0]  # The quantizer drops an axis of length 1.


def _with_prediction_layer(metadata, tensors):
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors |= dict.fromkeys(("blk.3.attn_q.weight", "blk.3.nextn.enorm.weight"), np.ones(3))


def _with_unused_keys(metadata, tensors):
    tensors |= dict.fromkeys(("blk.2.attn_k.weight", "blk.3.attn_k_norm.weight"), np.ones(3))


def _with_extras(metadata, tensors):
    metadata |= {"qwen2.use_parallel_residual": True, "qwen2.expert_count": 0}
    metadata |= {"qwen2.pooling_type": 3, "qwen2.vision.block_count": 2, "quantize.note": "x"}
    tensors |= {"v.blk.0.attn_q.weight": np.ones(3), "output.weight": tensors["token_embd.weight"]}


@pytest.mark.parametrize(
    ("case", "edit"),
    [
        ("llama3", fuse),
        ("qwen3_5_moe", fuse),
        ("mixtral", _split_experts),
        ("qwen3_next", _whole_qkvz),
        ("qwen3_5", _with_prediction_layer),
        ("gemma4_unified", _with_unused_keys),
        ("qwen2", _with_extras),
    ],
)
def test_other_layouts(case, edit, tmp_path):
    folder, _ = small_model(case, tmp_path)
    assert_same(opened(folder), opened(folder, "other", edit=edit))


def test_a_tied_head_in_another_type_keeps_its_values_and_its_tie(tmp_path):
    folder, _ = small_model("qwen2", tmp_path / "model", **BLOCKS)

    def with_head(metadata, tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    def head_in(kind):
        return {"edit": with_head, "kind": lambda name: kind if name == "output.weight" else "F32"}

    model = opened(folder, **head_in("Q4_0"))
    embedding, head = model.read(model.program[0].tokens), model.program[-1].parts[0].weight
    np.testing.assert_array_equal(model.read(head), rounded(embedding, "Q4_0"))

    # PEFT gives a tied head the embedding's trained tokens, and does not save them twice.
    oracle = Oracle(folder)
    oracle.module.lm_head.weight.data[:] = torch.from_numpy(rounded(embedding, "F16"))
    oracle.module.save_pretrained(folder)
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [3, 7], "std": 0.5}
    adapter = oracle.save_random_adapter(tmp_path / "adapter", **options)
    test_engine.edit_adapter(
        adapter, lambda all: {k: t * (1 - 2 * ("tokens" in k)) for k, t in all.items()}
    )
    check_float32(convert(folder, tmp_path / "half.gguf", **head_in("F16")), oracle, adapter)


def test_an_untied_head_in_another_type(tmp_path):
    folder, _ = small_model("llama3", tmp_path, **BLOCKS)
    model = opened(folder, kind=lambda name: "Q8_0" if name == "output.weight" else "Q4_0")
    assert not model.spec.tied_head


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_queries_by_their_width(case, layers, tmp_path):
    changes = {"num_hidden_layers": layers, "query_pre_attn_scalar": 48 // 4}
    folder, _ = small_model(case, tmp_path, intermediate_size=2, **changes)
    assert opened(folder).program == open_model(str(folder), Hub(), None, None).program


@pytest.mark.parametrize("family", ["ministral", "mistral", "qwen1"])
def test_the_original_config_restores_what_the_converter_drops(family, tmp_path):
    folder = small.small_model(family, tmp_path)
    dropped, original = opened(folder), open_model(str(folder), Hub(), None, None)
    restored = open_model(dropped.name, Hub(), None, None, folder / "config.json")
    assert restored.spec == original.spec != dropped.spec


def test_long_factors_past_the_original_length(tmp_path):
    folder, _ = small_model("phi3", tmp_path)
    paths = folder, convert(folder, tmp_path / "model.gguf", add_tokenizer=no_tokenizer)
    wanted, found = (open_model(str(path), Hub(), None, 512).spec for path in paths)
    one, other = (spec.layers[0][0].rotary for spec in (wanted, found))
    assert found.max_positions == wanted.max_positions == 512
    assert (*other.frequencies, other.magnitude) == pytest.approx((*one.frequencies, one.magnitude))


def test_a_saved_head_over_gemma3s_cut_vocabulary(tmp_path):
    """The converter drops the rows past the tokenizer's, which an adapter's copies still have."""
    kept = 262144
    folder, _ = small_model("gemma3", tmp_path / "model", vocab_size=kept + 64, hidden_size=4)

    def add_tokenizer(writer, folder, vocab_size):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([chr(0x10000 + token) for token in range(kept)])

    def cut(metadata, tensors):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:kept]

    path = convert(folder, tmp_path / "m.gguf", add_tokenizer=add_tokenizer, edit=cut)
    options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]}
    adapter = (oracle := Oracle(folder)).save_random_adapter(tmp_path / "adapter", **options)
    params = SamplingParams(max_tokens=1, allowed_token_ids=[70])
    with LLM(path, dtype="float32", num_threads=1, max_model_len=16, max_num_seqs=1) as llm:
        (output,) = llm.generate([5, 6], params, lora_request=adapter, use_tqdm=False)
        (scored,) = scored_greedy(llm, [[5, 6]], [adapter], max_tokens=2)
    assert output.outputs[0].text == chr(0x10000 + 70)
    assert largest_error(scored, oracle.logprobs(scored)) < 1e-3


def test_overrides_reach_a_file_unless_its_scaling_is_a_tensor(tmp_path):
    folder, _ = small_model("llama3", tmp_path)
    arguments = opened(folder).name, Hub(), None, None
    assert open_model(*arguments, None, {"max_position_embeddings": 77}).spec.max_positions == 77
    with pytest.raises(ModelError, match="hf_config_path"):
        open_model(*arguments, None, {"rope_theta": 7e3})
