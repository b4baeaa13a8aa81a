"""llama.cpp's names for the families and for their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_types: str  # separated by spaces
    pairs_rows: bool = False  # The rows of a query's or key's head that turn together are adjacent.
    renamed: Mapping[str, str] = field(default_factory=dict)  # These overrule `_MODULES`.


_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_LLAMA = Architecture("llama ministral ministral3 mistral mistral3 mixtral", True)
_GRANITE = Architecture("granite granitemoehybrid", True)
_NEMOTRON = Architecture("nemotron_h", True)
_LFM2 = {"model.embedding_norm": "token_embd_norm"}

ARCHITECTURES: Mapping[str, Architecture] = {
    "gemma": Architecture("gemma"),
    "gemma2": Architecture("gemma2", renamed=_POST_NORM),
    "gemma3": Architecture("gemma3 gemma3_text", renamed=_POST_NORM),
    "gemma4": Architecture(
        "gemma4 gemma4_text gemma4_unified gemma4_unified_text", renamed=_POST_NORM
    ),
    "gpt-oss": Architecture("gpt_oss", renamed=_POST_NORM),
    "gpt2": Architecture("gpt2"),
    "granite": _GRANITE,
    "granitehybrid": _GRANITE,
    "granitemoe": _GRANITE,
    "lfm2": Architecture("lfm2", renamed=_LFM2),
    "lfm2moe": Architecture("lfm2_moe", renamed=_LFM2),
    "lfm3": Architecture("lfm3"),
    "llama": _LLAMA,
    "mistral3": _LLAMA,
    "mpt": Architecture("mpt"),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "olmo2": Architecture("olmo3", renamed=_POST_NORM),
    "phi3": Architecture("phi3"),
    "qwen": Architecture("qwen"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5 qwen3_5_text", renamed=_POST_NORM),
    "qwen35moe": Architecture("qwen3_5_moe qwen3_5_moe_text", renamed=_POST_NORM),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_next", renamed=_POST_NORM),
    "smollm3": Architecture("smollm3", True),
}

# Each name in a file, with transformers' names for it. Those in a layer are without its prefix.
_MODULES = {
    "token_embd": "model.embed_tokens model.embeddings transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "model.norm model.norm_f model.embedding_norm transformer.ln_f "
    "transformer.norm_f",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "attn_norm": "input_layernorm ln_1 norm_1 norm operator_norm",
    "attn_q": "self_attn.q_proj mixer.q_proj",
    "attn_k": "self_attn.k_proj mixer.k_proj",
    "attn_v": "self_attn.v_proj mixer.v_proj",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn attn.Wqkv linear_attn.in_proj_qkv",
    "attn_gate": "self_attn.g_proj linear_attn.in_proj_z",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm attn.q_ln",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm attn.k_ln",
    "attn_output": "self_attn.o_proj self_attn.out_proj mixer.o_proj attn.c_proj attn.out_proj",
    "post_attention_norm": "post_operator_norm",
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ffn_norm ln_2 norm_2",
    "ffn_gate": "mlp.gate_proj mlp.w2 feed_forward.w1",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.w1 mlp.c_fc feed_forward.w3 ffn.up_proj "
    "mixer.up_proj shared_mlp.input_linear",
    "ffn_down": "mlp.down_proj mlp.c_proj feed_forward.w2 ffn.down_proj mixer.down_proj "
    "shared_mlp.output_linear",
    "post_ffw_norm": "post_feedforward_layernorm post_ffn_norm",
    "ffn_gate_inp": "mlp.gate mlp.router block_sparse_moe.gate block_sparse_moe.router "
    "feed_forward.gate mixer.gate router.proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ssm_in": "mamba.in_proj mixer.in_proj linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "mamba.conv1d mixer.conv1d linear_attn.conv1d",
    "ssm_norm": "mamba.norm mixer.norm linear_attn.norm",
    "ssm_out": "mamba.out_proj mixer.out_proj linear_attn.out_proj",
    # These are whole names, of tensors that are not a module's weight or bias.
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "feed_forward.expert_bias mixer.gate.e_score_correction_bias",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_a": "mamba.A_log mixer.A_log linear_attn.A_log",
    "ssm_d": "mamba.D mixer.D",
    "ssm_dt.bias": "mamba.dt_bias mixer.dt_bias linear_attn.dt_bias",
}
_NAMES = {ours: theirs for theirs, names in _MODULES.items() for ours in names.split()}
_NAME = re.compile(r"^(?:\w+\.(?:layers|h|blocks)\.(\d+)\.)?(.+?)(\.weight|\.bias|)$")


def gguf_name(name: str, architecture: Architecture) -> tuple[int | None, str, str]:
    """A tensor's layer, its module's name in a file, and its ending. Not for an expert's."""
    ((layer, module, ending),) = _NAME.findall(name)
    return int(layer) if layer else None, architecture.renamed.get(module) or _NAMES[module], ending
