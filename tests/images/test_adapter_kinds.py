"""Each kind of change that PEFT can save for a tower, through `LLM` against PEFT."""

import copy
import json
import shutil
import warnings
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from multigraft.errors import AdapterError
from tests.images.making import FAMILIES, ImageOracle, picture
from tests.images.parity import PICTURES, ask, blended, error, open_llm, without_tower
from tests.oracle import largest_error, scored_greedy

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# It leaves the decoder all but alone, so that any distance from the base is the tower's.
FAINT = {"target_modules": r".*(language|text)_model\.layers\.0\.mlp\.up_proj", "lora_alpha": 1e-4}
PROJECTIONS = [f"{name}_proj" for name in ("down", "o", "k", "q", "gate", "up", "v")]
PATCHES = {
    "smolvlm": ["patch_embedding", "position_embedding"],
    "gemma3": ["patch_embedding", "position_embedding"],
    "gemma4": ["input_proj"],
    "qwen3_5": ["patch_embed.proj", "pos_embed"],
}
CONNECTORS = {
    "smolvlm": "connector",
    "gemma3": "multi_modal_projector",
    "gemma4": "embed_vision",
    "qwen3_5": "merger",
}
TOWERS = {"smolvlm": "vision_model", "qwen3_5": "visual"}
NORMS = {
    "smolvlm": ["layer_norm1", "post_layernorm"],
    "gemma3": ["layer_norm2", "mm_soft_emb_norm"],
    "gemma4": ["encoder.layers.0.self_attn.q_norm", "encoder.layers.1.post_feedforward_layernorm"],
    "qwen3_5": ["norm1", "merger.norm"],
}
OWN_KINDS = {
    "smolvlm": {
        "hugging_faces_recipe": {"target_modules": PROJECTIONS, "use_dora": True, "r": 8},
        "all_biases": {"target_modules": ["fc1"], "bias": "all"},
        "lora_biases": {"target_modules": ["patch_embedding", "out_proj"], "lora_bias": True},
        "ia3": {
            "ia3": True,
            "target_modules": r".*vision_model.*(k_proj|v_proj|fc2|patch_embedding)",
            "feedforward_modules": r".*(v_proj|fc2)",
        },
    },
    "gemma3": {
        "bare_parameter": {
            "target_modules": ["fc2"],
            "target_parameters": ["multi_modal_projector.mm_input_projection_weight"],
        },
        "one_layer": {"target_modules": ["q_proj", "fc1"], "layers_to_transform": [1]},
    },
    "gemma4": {"inner_dora": {"target_modules": ["linear"], "use_dora": True}},
    "qwen3_5": {
        "patterns": {
            "target_modules": ["qkv", "attn.proj", "linear_fc1", "linear_fc2"],
            "rank_pattern": {"qkv": 7},
            "alpha_pattern": {r"merger\.linear_fc1": 1},
            "use_rslora": True,
            "bias": "lora_only",
        }
    },
}


def kinds_of(family):
    return OWN_KINDS[family] | {
        "all_linear": {"target_modules": "all-linear"},
        "patches": {"target_modules": PATCHES[family]},
        "patches_dora": {"target_modules": PATCHES[family], "use_dora": True},
        "connector": FAINT | {"modules_to_save": [CONNECTORS[family]]},
        "tower": FAINT | {"modules_to_save": [TOWERS.get(family, "vision_tower")]},
        "norms": FAINT | {"modules_to_save": NORMS[family]},
    }


def train(oracle, folder, ia3=False, **options):
    """Every trainable tensor moves off its initial value."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        usual = {"r": 4, "lora_alpha": 6}
        config = peft.IA3Config(**options) if ia3 else peft.LoraConfig(**usual | options)
        live = peft.get_peft_model(copy.deepcopy(oracle.module), copy.deepcopy(config)).eval()
        for name, parameter in live.named_parameters():
            if parameter.requires_grad:
                is_vector = parameter.ndim == 1 or "ia3" in name
                parameter.data += torch.randn_like(parameter) * (0.2 if is_vector else 0.05)
        live.save_pretrained(folder)
    return live


@pytest.fixture(scope="module")
def llms(image_model):
    with ExitStack() as stack:
        yield cache(lambda family: stack.enter_context(open_llm(image_model(family))))


@pytest.mark.parametrize(("family", "kind"), [(f, k) for f in FAMILIES for k in kinds_of(f)])
def test_a_folder_and_a_live_model_equal_peft(family, kind, llms, image_oracle, tmp_path):
    oracle, llm, images = image_oracle(family), llms(family), PICTURES[:1]
    llm.load_adapter("live", train(oracle, tmp_path, **kinds_of(family)[kind]))
    saved, live = ask(llm, family, [tmp_path, "live"], images)
    assert error(oracle, family, saved, tmp_path, images) < 1e-3
    assert error(oracle, family, saved, None, images) > 0.02
    assert live.outputs[0].logprobs == saved.outputs[0].logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_strengths_and_blends(family, llms, image_oracle, image_adapter, tmp_path):
    oracle, whole, patches = image_oracle(family), image_adapter(family), tmp_path / "patches"
    saved = [] if family == "gemma4" else PATCHES[family][1:]
    train(oracle, patches, target_modules=PATCHES[family])
    train(oracle, tmp_path / "table", target_modules=PATCHES[family][:1], modules_to_save=saved)
    blends = [{whole: 0.5}, {whole: 1.0, patches: -0.7}, {patches: 2.0, tmp_path / "table": 0.3}]
    asked = [{str(path): strength for path, strength in blend.items()} for blend in blends]
    for blend, output in zip(blends, ask(llms(family), family, asked), strict=True):
        assert error(blended(oracle, blend), family, output, None) < 1e-3


def test_a_file_in_bfloat16(llms, image_oracle, tmp_path):
    oracle = image_oracle("qwen3_5")
    options = {"target_modules": ["qkv", *PATCHES["qwen3_5"]], "modules_to_save": ["merger"]}
    train(oracle, tmp_path, use_dora=True, **options)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(path).items()}, path)
    [output] = ask(llms("qwen3_5"), "qwen3_5", [tmp_path])
    assert error(oracle, "qwen3_5", output, tmp_path) < 1e-3


def test_qlora_with_dora_over_the_checkpoint_that_it_was_trained_on(image_oracle, tmp_path):
    oracle = image_oracle("smolvlm")
    quantized, floats = copy.copy(oracle), copy.copy(oracle)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized.module = transformers.AutoModelForImageTextToText.from_pretrained(
        oracle.folder, dtype=torch.float32, device_map="cpu", quantization_config=config
    )
    quantized.module.save_pretrained(base := shutil.copytree(oracle.folder, tmp_path / "base"))
    floats.module = copy.deepcopy(oracle.module)
    for name, weight in quantized.module.named_parameters():
        if state := getattr(weight, "quant_state", None):
            floats.module.get_parameter(name).data = dequantize_4bit(weight.data, state)
    train(quantized, adapter := tmp_path / "adapter", target_modules=PROJECTIONS, use_dora=True)
    with open_llm(base) as llm:
        [output] = ask(llm, "smolvlm", [adapter])
    assert error(floats, "smolvlm", output, adapter) < 1e-3


def test_a_live_model_that_changes_only_a_scale_of_the_tower(llms, image_oracle, tmp_path):
    oracle, llm = image_oracle("smolvlm"), llms("smolvlm")
    for alpha in (6, 20):
        options = {"target_modules": ["up_proj", "fc1"], "alpha_pattern": {"fc1": alpha}}
        llm.load_adapter("live", train(oracle, folder := tmp_path / str(alpha), **options))
        [output] = ask(llm, "smolvlm", ["live"])
        assert error(oracle, "smolvlm", output, folder) < 1e-3


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("model.vision_tower.std_scale", r"changes \S+std_scale"),  # Only its values show that.
        ("model.vision_tower.pooler.weight", "fits no module"),
    ],
)
def test_a_tensor_that_cannot_be_applied_fails_only_images(
    name, said, llms, image_adapter, tmp_path
):
    llm, good = llms("gemma4"), image_adapter("gemma4")
    path = shutil.copytree(good, tmp_path / "odd") / "adapter_model.safetensors"
    save_file(load_file(good / path.name) | {f"base_model.model.{name}": torch.ones(32)}, path)
    with pytest.raises(AdapterError, match=f"cannot be used with images: .*{said}"):
        ask(llm, "gemma4", [path.parent])
    one, other = scored_greedy(llm, ["hello world"], [good, path.parent], max_tokens=2)
    assert one.outputs[0].logprobs == other.outputs[0].logprobs


def test_an_adapter_sees_images_at_the_size_of_its_training(
    llms, image_oracle, image_adapter, tmp_path
):
    oracle, size = image_oracle("smolvlm"), {"longest_edge": 72}
    folder = shutil.copytree(image_adapter("smolvlm"), tmp_path / "larger")
    settings = json.loads((oracle.folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"size": size}))
    processor = copy.deepcopy(oracle.processor)
    processor.image_processor = type(processor.image_processor).from_pretrained(folder)
    with oracle.applying(folder) as live:
        llms("smolvlm").load_adapter("live", live, tokenizer=processor)
    for output in ask(llms("smolvlm"), "smolvlm", [folder, "live"]):
        assert error(oracle, "smolvlm", output, folder, size=size) < 1e-3


def test_smolvlms_own_weights(tmp_path):
    files = ["*.json", "*.txt", "model.safetensors"]
    oracle = ImageOracle(Path(snapshot_download(SMOLVLM, allow_patterns=files)))
    adapter = oracle.save_random_adapter(tmp_path / "adapter", std=0.01)
    text = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"
    images, options = [picture(0, (200, 120))], {"do_image_splitting": False}
    request = {"prompt": text, "multi_modal_data": {"image": images}}
    with open_llm(SMOLVLM, mm_processor_kwargs=options) as llm:
        [output] = scored_greedy(llm, [request], [adapter], max_tokens=4)
    errors = [
        largest_error(output, oracle.logprobs(output, text, images, each, **options))
        for each in (adapter, without_tower(adapter, tmp_path / "blind"))
    ]
    assert errors[0] < 1e-3
    assert errors[1] > 0.05
