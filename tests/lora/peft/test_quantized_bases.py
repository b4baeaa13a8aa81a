"""Each kind of adapter over each quantized base, against PEFT on the dequantized weights."""

import math
import os
import tracemalloc
import warnings
from dataclasses import replace

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from multigraft import LLM, SamplingParams
from multigraft.errors import AdapterError
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import check_folder, inspect_folder
from multigraft.lora.source.in_memory import copy_adapter
from multigraft.model import operands
from tests.lora.trained import QuantizedFamily, Trained
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.model.quantized import bitsandbytes_files, written
from tests.model.quantized.test_gptq import awq
from tests.model.quantized.test_scaled import block, grouped, mxfp4, only
from tests.oracle import Oracle, divergences, largest_error, scored_greedy

ENDS = ["embed_tokens", "lm_head"]
FEW = {"target_modules": ["k_proj", "o_proj"]}
# So small that the other tensors have to account for the distance from the base.
FAINT = {"target_modules": ["v_proj"], "lora_alpha": 1e-4}
KINDS = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora_ends": {"target_modules": ENDS, "use_dora": True},
    "saved_ends": FAINT | {"modules_to_save": ENDS},
    "saved_linear": FAINT | {"modules_to_save": ["k_proj"], "bias": "lora_only"},
    "saved_norms": FAINT | {"modules_to_save": ["model.norm", "input_layernorm"]},
    "tokens": FAINT | {"trainable_token_indices": [70, 3]},
    "added": FEW | {"added": 70, "modules_to_save": ENDS},
}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
WIDE = {"hidden_size": 64, "intermediate_size": 96}


def in_gguf(folder, family="llama3", **changes):
    """Every matrix is in Q4_0, the tables too. The converter moves only whole rows of these."""
    floats, _ = small_model(family, folder / "float", **WIDE | changes)
    path, kind = convert(floats, folder / "model.gguf", "Q4_0"), gguf.GGMLQuantizationType.Q4_0
    tensors = written.read_tensors(floats)
    for tensor in (each for each in tensors.values() if each.ndim == 2):
        tensor[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
    written.save_tensors(floats, tensors)
    return path, floats


def in_nf4(folder):
    module = bitsandbytes_files.quantize(base := bitsandbytes_files.save_base(folder, **WIDE))
    floats = bitsandbytes_files.save_dequantized(module, base, folder / "float")
    return bitsandbytes_files.save(module, folder / "nf4"), floats


BASES = {
    "gguf": in_gguf,
    "gguf_tied_with_shifted_norms": lambda folder: in_gguf(folder, "gemma2"),
    "nf4": in_nf4,
    "gptq_with_activation_order": lambda folder: written.gptq(folder, head=True, desc_act=True),
    "awq": awq,
    "compressed_tensors": lambda folder: written.compress(
        folder, only(grouped(4, symmetric=False))
    ),
    "fp8": lambda folder: written.compress(folder, only(block(32, 32))),
    "mxfp4": mxfp4,
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)


def touch(path):
    """From now on, only bytes that were read at the start can be read."""
    for file in [path] if path.is_file() else path.glob("*.safetensors"):
        os.utime(file, (1, 1))


def bits(llm, adapters):
    params = SamplingParams(
        temperature=0, max_tokens=4, logprobs=5, ignore_eos=True, detokenize=False
    )
    prompts, paths = [each.prompt for each in adapters], [each.path for each in adapters]
    outputs = llm.generate(prompts, params, lora_request=paths, use_tqdm=False)
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]


@pytest.mark.parametrize("base", BASES)
def test_every_kind(base, tmp_path):
    family = QuantizedFamily(*BASES[base](tmp_path), tmp_path)
    kinds = KINDS | {"plain": STACKS, "dora": FEW | KINDS["dora"]} if base == "mxfp4" else KINDS
    adapters = {name: family.train(**kind) for name, kind in kinds.items()}
    assert [name for name, each in adapters.items() if not family.distance(each) > 0.05] == []
    with family.open("float32") as llm:
        touch(family.path)
        errors = {name: each.error(llm) for name, each in adapters.items()}
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}
    with family.open("auto") as llm:
        touch(family.path)
        every = [*adapters.values()]
        assert bits(llm, every) == [bits(llm, [each])[0] for each in every]
        for name, each in adapters.items():
            [output] = scored_greedy(llm, [each.prompt], [each.path], max_tokens=1, num_logprobs=-1)
            errors[name] = divergences(output, each.logprobs(output)).mean()
    assert {name: mean for name, mean in errors.items() if not 0 < mean < 0.01} == {}


def read(model, path):
    return check_folder(AdapterReader(model, None, None), path, None).ref.read()


def test_copies_from_the_unquantized_base_are_what_is_served(tmp_path):
    path, floats = in_gguf(tmp_path)
    original, _ = small_model("llama3", tmp_path / "original", **WIDE)
    trained = QuantizedFamily(path, original, tmp_path).train(target_modules=ENDS, use_dora=True)
    with LLM(path, dtype="float32", num_threads=1, max_model_len=64) as llm:
        [output] = scored_greedy(llm, [trained.prompt], [trained.path], max_tokens=3)
    assert largest_error(output, Oracle(floats).logprobs(output)) < 1e-3


def test_a_table_is_read_in_parts_and_only_where_it_is_needed(tmp_path):
    family = QuantizedFamily(*in_gguf(tmp_path, vocab_size=2**14), tmp_path)
    whole, asked = written.load(family.path), []
    model = replace(whole, read=lambda weight: asked.append(weight.rows) or whole.read(weight))
    read(model, family.train(**KINDS["tokens"]).path)
    assert asked == [range(64), range(64, 128)]
    saving = {"save_embedding_layers": False}
    dora = family.train(**KINDS["dora_ends"], r=1, saving=saving).path
    tracemalloc.start()
    read(model, dora)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * math.prod(family.module.lm_head.weight.shape) / 3


def test_trained_tokens_reach_a_tied_head_that_has_its_own_rounding(tmp_path):
    floats, _ = small_model("qwen2", tmp_path / "float", **WIDE)

    def add_head(_, tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    kinds = {"output.weight": "Q8_0"}
    path = convert(floats, tmp_path / "m.gguf", lambda name: kinds.get(name, "Q4_0"), edit=add_head)
    trained = QuantizedFamily(path, floats, tmp_path).train(**KINDS["tokens"])
    wanted = trained.live.model.model.embed_tokens.token_adapter.trainable_tokens_delta["default"]
    adapter, model = read(written.load(path), trained.path), written.load(path)
    tables = [each for each in model.quantized if each.module.endswith(tuple(ENDS))]
    assert len(tables) == 2
    for weight in tables:
        indices, values = adapter.modules[weight.module].rows
        found = (model.read(weight)[indices] + values)[::-1]
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "saved"),
    [("gemma2", ["model.norm", "input_layernorm"]), ("qwen3_5", ["model.norm", "linear_attn"])],
)
def test_untrained_copies_of_what_the_converter_changed_have_no_effect(family, saved, tmp_path):
    floats, module = small_model(family, tmp_path / "float")
    reader = AdapterReader(written.load(convert(floats, tmp_path / "m.gguf")), None, None)
    live = peft.get_peft_model(
        module, peft.LoraConfig(target_modules=["up_proj"], modules_to_save=saved)
    )

    def no_effect():
        live.save_pretrained(tmp_path / "adapter")
        return inspect_folder(reader, tmp_path / "adapter").summary.no_effect

    assert "have the base's values" in no_effect()
    live.model.model.norm.modules_to_save["default"].weight.data += 0.1
    assert no_effect() is None
    if decays := [each for name, each in live.named_parameters() if "default.A_log" in name]:
        decays[0].data += 1e-4
        with pytest.raises(AdapterError, match=r"changes .*A_log"):
            no_effect()


def test_qlora_with_dora_on_a_quantized_head(tmp_path):
    """PEFT itself runs over bitsandbytes' layers here, and saves the head's packed weight."""
    base = bitsandbytes_files.save_base(tmp_path / "base", **WIDE)
    module = bitsandbytes_files.quantize(base, **bitsandbytes_files.QLORA, llm_int8_skip_modules=[])
    path = bitsandbytes_files.save(module, tmp_path / "nf4")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], use_dora=True, bias="all")
    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        live = peft.get_peft_model(module, config).train()  # bitsandbytes then keeps to float32.
        for parameter in (each for each in live.parameters() if each.requires_grad):
            parameter.data += 0.05 * torch.randn_like(parameter)
        live.save_pretrained(tmp_path / "a")
        live.save_pretrained(tmp_path / "pickled", safe_serialization=False)
        with LLM(path, dtype="float32", num_threads=1, max_model_len=64) as llm:
            assert Trained(live, tmp_path / "a", module.config.vocab_size).error(llm) < 1e-3
    saved = load_file(tmp_path / "a/adapter_model.safetensors")
    assert saved["base_model.model.lm_head.base_layer.weight"].dtype == torch.uint8
    model = written.load(path)
    copied = copy_adapter(AdapterReader(model, None, None), "live", live, None).ref.read()
    assert copied.digest == read(model, tmp_path / "a").digest
    assert copied.digest == read(model, tmp_path / "pickled").digest
