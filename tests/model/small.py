"""Small random checkpoints of `SETTINGS`, built by transformers, with a working tokenizer.

No weight has a value that would hide its being lost.
"""

import base64
import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    TokenizersBackend,
    __version__,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.model.settings import PIECES, SETTINGS, SPECIAL, TOKENS, WINDOW

__all__ = ["PIECES", "SETTINGS", "SPECIAL", "WINDOW"]

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Other tests run the real GPT-2.
_MORE = {"gpt2": TOKENS | {"n_embd": 48, "n_head": 4, "n_layer": 2, "n_positions": 128}}
_LEARNED = "layer_scalar", "expert_bias", "e_score_correction_bias"  # buffers, not parameters


def small_model(family: str, folder: Path, module=None) -> Path:
    """Writes a checkpoint of one of `SETTINGS` and its tokenizer into `folder`, and returns it."""
    folder.mkdir(parents=True, exist_ok=True)
    (module or random_module(family)).save_pretrained(folder)
    if family == "qwen1":
        _rewrite_as_qwen1(folder)
    else:
        save_tokenizer(folder)
    return folder


def auto_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def random_module(family, **changes):
    """The same weights on every call. For Qwen 1, this is the equal Qwen 2 model."""
    settings = copy.deepcopy({"model_type": family} | (SETTINGS | _MORE)[family] | changes)
    return module_of(settings)


def module_of(settings):
    if settings["model_type"] not in CONFIG_MAPPING:  # in one older than the project asks for
        pytest.skip(f"transformers {__version__} has no class for {settings['model_type']}")
    config = AutoConfig.for_model(**settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # Some families draw their first A_log and dt_bias.
        module = auto_class(config).from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    buffers = [(name, each) for name, each in module.named_buffers() if name.endswith(_LEARNED)]
    for name, parameter in (*module.named_parameters(), *buffers):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # so that a state lasts for many tokens
            parameter.data = noise - 2
        elif name.endswith(("model.norm.weight", "norm_f.weight", "embedding_norm.weight")):
            parameter.data += noise - 1  # of both signs, or a tied head would repeat its input
        elif parameter.ndim == 1:  # a norm starts at 1 or 0, and a bias at 0
            parameter.data += 0.3 * noise
        else:
            is_table = re.search("embed_tokens|embeddings|wte|lm_head", name)
            parameter.data = noise * (1.5 if is_table else 1.2) / parameter.shape[-1] ** 0.5
    return module


def save_tokenizer(folder, special=(), **options):
    """`special` are more tokens, which take the next ids."""
    letters = bytes_to_unicode()
    pieces = ["".join(letters[byte] for byte in piece) for piece in PIECES]
    merges = [(piece[:-1], piece[-1]) for piece in pieces[256:]]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *special])
    options = {"eos_token": SPECIAL[0], "chat_template": _TEMPLATE} | options
    TokenizersBackend(tokenizer_object=backend, **options).save_pretrained(folder)


def qwen1_name(name):
    for old, new in {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.q_proj": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    }.items():
        name = name.replace(old, new)
    return name


def _rewrite_as_qwen1(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name] = torch.cat(parts)
    save_file({qwen1_name(name): t for name, t in tensors.items()}, folder / "model.safetensors")

    equal = SETTINGS["qwen1"]
    same = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
    config = {key: equal[key] for key in same} | {
        "model_type": "qwen",
        "architectures": ["QWenLMHeadModel"],
        "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
        "intermediate_size": 2 * equal["intermediate_size"],
        "kv_channels": equal["hidden_size"] // equal["num_attention_heads"],
        "layer_norm_epsilon": equal["rms_norm_eps"],
        "max_position_embeddings": 8192,
        "no_bias": True,
        "rotary_emb_base": equal["rope_parameters"]["rope_theta"],
        "rotary_pct": 1.0,
        "seq_length": 2048,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "QWenTokenizer"}')
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "qwen.tiktoken").write_text("".join(lines))
