"""Write a transformers folder as a GGUF file, with the keys and layouts of llama.cpp's converter.

This shares no code with the reader. The names come from the gguf package's own table, and
tests/writers runs llama.cpp on the files.
"""

import json
import math
import re
from collections import defaultdict
from types import SimpleNamespace

import gguf
import numpy as np
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.model.gguf.convert_tokenizer import add_tokenizer

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "ministral": "llama",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
_PERMUTED = "llama", "mistral3", "smollm3", "granite", "nemotron"
_QWEN_HYBRIDS = "qwen35", "qwen35moe", "qwen3next"
# The converter names these itself, or the package's table is too old to have them.
_OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.g_proj.weight": "attn_gate.weight",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}
_ENDINGS = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"_proj_bias$": "_proj.bias",
    r"(\.sinks|\.layer_scalar|experts\.\w+_proj)$": r"\1.weight",
}
_FUSED = (
    (".attn_q.", (".attn_k.", ".attn_v."), ".attn_qkv."),
    ("_gate_exps", ("_up_exps",), "_gate_up_exps"),
)
_UNQUANTIZED = r"norm|ffn_gate_inp|position_embd|conv1d|conv\.conv|\.bias|ssm_[ad]$"


def convert(folder, path, kind="F32", add_tokenizer=add_tokenizer, edit=None):
    """Returns `path`.

    `kind` names a type that `gguf.quantize` writes, or is a function from a tensor's name to one.
    `add_tokenizer(writer, folder, vocab_size)` writes the tokenizer's keys.
    `edit(metadata, tensors)` may change the two dicts, whose keys are those of the file.
    """
    config = read_config(folder)
    stored = {
        name: tensor.float().numpy()
        for file in sorted(folder.glob("model*.safetensors"))
        for name, tensor in load_file(file).items()
    }
    metadata, tensors = convert_config(config), convert_tensors(config, stored)
    tensors |= _rope_tensors(config)
    if edit:
        edit(metadata, tensors)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    add_tokenizer(writer, folder, config.vocab_size)
    for key, value in metadata.items():
        is_count = type(value) is int and value >= 0
        number = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, number)
    for name, values in tensors.items():
        number = gguf.GGMLQuantizationType[kind(name) if callable(kind) else kind]
        fits = values.ndim > 1 and not values.shape[-1] % gguf.GGML_QUANT_SIZES[number][0]
        if not fits or re.search(_UNQUANTIZED, name):
            number = gguf.GGMLQuantizationType.F32
        values = gguf.quantize(np.ascontiguousarray(values, np.float32), number)
        writer.add_tensor(name, values, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def no_tokenizer(writer, folder, vocab_size):
    writer.add_tokenizer_model("none")


def fuse(metadata, tensors):
    """An `edit` that does what the converter's options for fused tensors do."""
    for name in list(tensors):
        for first, others, fused in _FUSED:
            if first in name:
                parts = [tensors.pop(name.replace(first, each)) for each in (first, *others)]
                tensors[name.replace(first, fused)] = np.concatenate(parts, int(parts[0].ndim > 2))


def read_config(folder):
    """The text model's config under common names, and its `architecture`."""
    values = json.loads((folder / "config.json").read_text())
    outer = values["model_type"]
    if outer != "qwen":
        text = AutoConfig.from_pretrained(folder).get_text_config()
        values = text.to_dict() | {"layers": getattr(text, "per_layer_config", None)}
    for name, others in {
        "hidden_size": "n_embd d_model",
        "layer_types": "layers_block_type",
        "max_position_embeddings": "n_positions max_seq_len",
        "num_attention_heads": "n_head n_heads",
        "num_experts": "num_local_experts n_routed_experts",
        "num_experts_per_tok": "top_k_experts",
        "num_hidden_layers": "n_layer n_layers",
        "num_key_value_heads": "num_attention_heads",
        "rms_norm_eps": "norm_eps",
    }.items():
        values[name] = next((values[k] for k in (name, *others.split()) if k in values), None)
    c = SimpleNamespace(**values)
    c.get = lambda name, default=None: default if values.get(name) is None else values[name]
    c.num_hidden_layers = c.num_hidden_layers or len(c.layer_types)
    c.head_size = c.get("head_dim", c.hidden_size // c.num_attention_heads)
    rope = c.get("rope_parameters", {"rope_theta": c.get("rotary_emb_base")})
    c.rope, c.local_rope = rope.get("full_attention", rope), rope.get("sliding_attention", {})
    c.architecture = "mistral3" if outer == "mistral3" else ARCHITECTURES.get(c.model_type)
    c.architecture = c.architecture or c.model_type
    if c.architecture == "granitehybrid" and "linear_attention" not in c.layer_types:
        c.architecture = "granitemoe" if c.num_experts_per_tok else "granite"
    if c.architecture == "nemotron_h" and "moe" in c.layer_types:
        c.architecture = "nemotron_h_moe"
    return c


def convert_config(c):
    keys = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "vocab_size": c.vocab_size,
        "feed_forward_length": c.get("intermediate_size", c.get("n_inner", 4 * c.hidden_size)),
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": c.get("head_dim"),
        "attention.value_length": c.get("head_dim"),
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        "attention.layer_norm_epsilon": c.get("layer_norm_epsilon"),
        "expert_count": c.num_experts,
        "expert_used_count": c.num_experts_per_tok,
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
        "final_logit_softcapping": c.get("final_logit_softcapping"),
        "attn_logit_softcapping": c.get("attn_logit_softcapping"),
    } | _rope_keys(c)
    for start, more in _FAMILY_KEYS.items():
        if re.match(start, c.architecture):
            keys |= more(c)
    if c.architecture == "nemotron_h":  # The releases' configs have no such settings.
        keys = {key: value for key, value in keys.items() if not re.match("expert_|moe_", key)}
    named = {f"{c.architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": c.architecture} | named


def _rope_keys(c):
    keys = {"freq_base": c.rope.get("rope_theta"), "freq_base_swa": c.local_rope.get("rope_theta")}
    keys = {key: theta and float(theta) for key, theta in keys.items()}
    if (kind := c.rope.get("rope_type")) in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": float(c.rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = c.rope["original_max_position_embeddings"]
    if kind == "yarn":
        keys |= {f"scaling.yarn_{key}": c.rope.get(key) for key in ("beta_fast", "beta_slow")}
        keys["scaling.yarn_attn_factor"] = c.rope.get("attention_factor")
        keys["scaling.yarn_log_multiplier"] = c.rope.get("mscale_all_dim")
    if kind == "longrope":
        original = c.rope["original_max_position_embeddings"]
        growth = math.log(c.max_position_embeddings / original) / math.log(original)
        keys["scaling.attn_factor"] = math.sqrt(1 + growth)
    if re.match("|".join((*_PERMUTED, *_QWEN_HYBRIDS, "phi3")), c.architecture):
        keys["dimension_count"] = int(c.head_size * c.rope.get("partial_rotary_factor", 1))
    return {f"rope.{key}": value for key, value in keys.items()}


def _rope_tensors(c):
    kind, size = c.rope.get("rope_type"), _head_size(c, "full_attention")
    if kind == "longrope":
        return {
            f"rope_factors_{x}.weight": np.array(c.rope[f"{x}_factor"]) for x in ("long", "short")
        }
    if kind == "proportional":
        turned = np.arange(size // 2) < int(size * c.rope["partial_rotary_factor"]) // 2
        return {"rope_freqs.weight": np.where(turned, c.rope.get("factor", 1), 1e30)}
    if kind == "llama3":
        frequencies = c.rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = c.rope["original_max_position_embeddings"] * frequencies / math.tau
        kept = np.interp(turns, [c.rope["low_freq_factor"], c.rope["high_freq_factor"]], [0, 1])
        return {"rope_freqs.weight": 1 / (kept + (1 - kept) / c.rope["factor"])}
    return {}


def _head_size(c, kind):
    if c.architecture == "gemma4":
        return c.layers[c.layer_types.index(kind)].head_dim
    return c.head_size


def _by_layer(c, value, *kinds):
    return [value if kind in kinds else 0 for kind in c.layer_types]


def _kv_heads(c):
    heads = _by_layer(c, c.num_key_value_heads, "full_attention", "sliding_attention")
    return {"attention.head_count_kv": heads}


def _ssm(*values):
    names = "conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"
    return {f"ssm.{name}": value for name, value in zip(names, values, strict=True)}


def _gemma4(c):
    layers = [c.layers[index] for index in range(c.num_hidden_layers)]
    own = c.num_hidden_layers - c.num_kv_shared_layers
    wide = [c.use_double_wide_mlp and index >= own for index in range(c.num_hidden_layers)]
    keys = {
        "attention.shared_kv_layers": c.num_kv_shared_layers,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "embedding_length_per_layer_input": c.get("hidden_size_per_layer_input", 0),
        "feed_forward_length": [c.intermediate_size * (1 + each) for each in wide],
    }
    for ending, kind in ("", "full_attention"), ("_swa", "sliding_attention"):
        names = "attention.key_length", "attention.value_length", "rope.dimension_count"
        keys |= {name + ending: _head_size(c, kind) for name in names}
    return keys


def _granite(c):
    keys = {
        "attention.scale": float(c.attention_multiplier),
        "embedding_scale": float(c.embedding_multiplier),
        "residual_scale": float(c.residual_multiplier),
        "logit_scale": float(c.logits_scaling),
    }
    if c.model_type == "granite":
        return keys
    inner = c.mamba_expand * c.hidden_size
    keys |= _ssm(c.mamba_d_conv, c.mamba_d_state, c.mamba_n_groups, c.mamba_n_heads, inner)
    return (
        keys
        | _kv_heads(c)
        | {
            "expert_shared_feed_forward_length": c.shared_intermediate_size,
            "rope.scaling.finetuned": c.position_embedding_type == "rope",
        }
    )


def _lfm2(c):
    size = c.intermediate_size
    if c.block_auto_adjust_ff_dim:
        size = int(int(2 * size / 3) * c.get("block_ffn_dim_multiplier", 1))
        size += -size % c.block_multiple_of
    return {"feed_forward_length": size}


def _nemotron(c):
    inner, is_sparse = c.mamba_num_heads * c.mamba_head_dim, "moe" in c.layer_types
    size = c.moe_intermediate_size if is_sparse else c.intermediate_size
    keys = _ssm(c.conv_kernel, c.ssm_state_size, c.n_groups, c.mamba_num_heads, inner)
    return (
        keys
        | _kv_heads(c)
        | {
            "attention.layer_norm_rms_epsilon": c.layer_norm_epsilon,
            "feed_forward_length": _by_layer(c, size, "mlp", "moe"),
            "rope.scaling.finetuned": False,
            "expert_shared_feed_forward_length": c.moe_shared_expert_intermediate_size,
            "expert_shared_count": c.n_shared_experts,
            "expert_weights_norm": c.norm_topk_prob,
            "expert_weights_scale": float(c.routed_scaling_factor),
            "expert_group_count": c.n_group,
            "expert_group_used_count": c.topk_group,
            "moe_latent_size": c.moe_latent_size,
        }
    )


def _qwen_hybrid(c):
    heads, sections = c.linear_num_value_heads, c.rope.get("mrope_section")
    sizes = c.linear_key_head_dim, c.linear_num_key_heads, heads, heads * c.linear_value_head_dim
    return _ssm(c.linear_conv_kernel_dim, *sizes) | {
        "full_attention_interval": c.layer_types.index("full_attention") + 1,
        "rope.dimension_sections": sections and [*sections, 0],
    }


_FAMILY_KEYS = {
    "gemma[234]|gpt-oss|lfm3|olmo2|phi3": lambda c: {
        "attention.sliding_window": c.sliding_window or 0
    },
    "gemma4|lfm3|olmo2": lambda c: {
        "attention.sliding_window_pattern": [x == "sliding_attention" for x in c.layer_types]
    },
    "gemma4": _gemma4,
    "gpt-oss": lambda c: {"expert_feed_forward_length": c.intermediate_size},
    "granite": _granite,
    "lfm": lambda c: _kv_heads(c) | {"shortconv.l_cache": c.conv_L_cache},
    "lfm2$": _lfm2,
    "lfm2moe": lambda c: {"leading_dense_block_count": c.num_dense_layers, "expert_gating_func": 2},
    "mistral3": lambda c: {"attention.temperature_scale": c.rope.get("llama_4_scaling_beta")},
    "mpt": lambda c: {
        "attention.clamp_kqv": c.attn_config["clip_qkv"],
        "attention.max_alibi_bias": float(c.attn_config["alibi_bias_max"]),
    },
    "nemotron": _nemotron,
    "qwen$": lambda c: {"attention.layer_norm_rms_epsilon": c.layer_norm_epsilon},
    "qwen35|qwen3next": _qwen_hybrid,
}


def convert_tensors(c, stored):
    """From arrays by the names in a checkpoint, to those of the file.

    A matrix may have fewer rows or columns, as a LoRA's A and B do, where that axis is not
    reordered or split. Experts that are stored one by one must all be there.
    """
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known.get(c.architecture, known["lfm2"]), c.num_hidden_layers)
    found, experts = {}, defaultdict(dict)
    for name, values in stored.items():
        if re.search(r"vision|visual|audio|projector|\.attn\.bias", name):
            continue
        name = name.replace("language_model.", "")
        if match := re.search(r"layers\.(\d+)\..*experts\.(\d+)\.(\w+)", name):
            role = {"w1": "gate", "w2": "down", "w3": "up"}.get(match[3], match[3][:-5])
            experts[f"blk.{match[1]}.ffn_{role}_exps.weight"][int(match[2])] = values
            continue
        for changed, part in _changed(c, name, values):
            found[_mapped(c, table, changed)] = part
    return found | {name: np.stack([e[i] for i in sorted(e)]) for name, e in experts.items()}


def _mapped(c, table, name):
    if name.startswith("blk."):
        return name
    if (match := re.search(r"layers\.(\d+)\.(.+)", name)) and match[2] in _OWN_NAMES:
        return f"blk.{match[1]}.{_OWN_NAMES[match[2]]}"
    if (c.architecture, name) == ("lfm3", "model.embedding_norm.weight"):
        return "output_norm.weight"
    if c.architecture.startswith("nemotron"):
        name = re.sub(r"^model\.", "backbone.", name).replace("dt_bias", "dt.bias")
    for pattern, ending in _ENDINGS.items():
        name = re.sub(pattern, ending, name)
    mapped = table.get_name(name, (".weight", ".bias"))
    assert mapped, f"llama.cpp has no name for {name}"
    return mapped


def _changed(c, name, x):
    arch, layer = c.architecture, "".join(re.findall(r"layers\.(\d+)", name))
    if arch.startswith(_PERMUTED) and re.search(r"\.[qk]_proj\.", name):
        x = x.reshape(-1, 2, c.head_size // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if arch == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        x = x.T
    is_shifted = arch in ("gemma", "gemma2", "gemma3", *_QWEN_HYBRIDS)
    if is_shifted and name.endswith("norm.weight") and "linear_attn" not in name:
        x = x + 1
    if name.endswith("A_log"):
        x = -np.exp(x)
    if x.ndim == 3 and re.search(r"conv(1d)?\.weight", name):
        x = x[:, 0]
    if re.search(r"(mamba|mixer)\.(A_log|D)$", name):
        x = x[:, None]
    if re.search(r"(mamba|mixer)\.norm\.weight", name):
        x = x.reshape(c.get("mamba_n_groups") or c.n_groups, -1)
    if arch.startswith("qwen35") and "linear_attn" in name:
        x = _tile_values(c, name.split("linear_attn.")[1].split(".")[0], x)

    def split(pattern, **parts):
        ending = "bias" if name.endswith("bias") else "weight"
        return [(f"blk.{layer}.{pattern.format(k)}.{ending}", v) for k, v in parts.items()]

    if "in_proj_qkvz" in name:
        groups, keys = c.linear_num_key_heads, c.linear_key_head_dim
        heads = x.reshape(groups, -1, x.shape[1])
        ends = keys, 2 * keys, keys + heads.shape[1] // 2
        *qkv, z = (part.reshape(-1, x.shape[1]) for part in np.split(heads, ends, axis=1))
        return split("attn_{}", qkv=np.vstack(qkv), gate=z)
    if arch == "gpt-oss" and "experts" in name:
        x = x.swapaxes(1, 2) if x.ndim == 3 else x
        halves = {"gate": x[:, ::2], "up": x[:, 1::2]} if "gate_up" in name else {"down": x}
        return split("ffn_{}_exps", **halves)
    if arch != "gemma4" and re.search(r"shared_mlp|moe\.\w+put_linear|experts\.\w+_proj$", name):
        pattern = "ffn_{}_exps" if x.ndim == 3 else "ffn_{}_shexp" if c.num_experts else "ffn_{}"
        if re.search("input_linear|gate_up", name):
            return split(pattern, **dict(zip(("gate", "up"), np.split(x, 2, -2), strict=True)))
        return split(pattern, **{"up" if "up_proj" in name else "down": x})
    return [(name, x)]


def _tile_values(c, module, x):
    if module == "norm":
        return x
    axis, groups = int(module == "out_proj"), c.linear_num_key_heads
    start = 2 * groups * c.linear_key_head_dim if module in ("in_proj_qkv", "conv1d") else 0
    before, values = np.split(x.swapaxes(0, axis), [start])
    tiled = values.reshape(groups, c.linear_num_value_heads // groups, -1).swapaxes(0, 1)
    return np.concatenate([before, tiled.reshape(values.shape)]).swapaxes(0, axis)
