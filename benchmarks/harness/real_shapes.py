"""The sizes of released text models, as their configs give them. Some are cut to fewer layers."""

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama-8b-width": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    },
    "gemma-2b": {
        "model_type": "gemma",
        "vocab_size": 256000,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_hidden_layers": 18,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
    "smollm2-1.7b": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": QWEN3_5 | {"intermediate_size": 3584},
    # Its recurrent layers alone, and a head that costs almost nothing.
    "qwen3.5-recurrent": QWEN3_5
    | {
        "intermediate_size": 3584,
        "vocab_size": 1024,
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention"] * 6,
    },
    "qwen3.5-35b-a3b-cut": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 4,  # of 40
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 35,
        "num_kv_shared_layers": 20,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "sliding_window": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
}

# Vision towers, cut to four layers, with the patches along each side of a usual crop.
TOWERS = {
    "gemma3": (
        {
            "model_type": "gemma3",
            "vision_config": {
                "hidden_size": 1152,
                "intermediate_size": 4304,
                "num_hidden_layers": 4,  # of 27
                "num_attention_heads": 16,
                "image_size": 896,
                "patch_size": 14,
            },
        },
        64,
    ),
    "gemma4": (
        {
            "model_type": "gemma4",
            "vision_config": {"num_hidden_layers": 4, "use_clipped_linears": True},  # of 16
        },
        48,
    ),
    "qwen3.5": (
        {"model_type": "qwen3_5", "vision_config": {"depth": 4, "out_hidden_size": 4096}},  # of 27
        32,
    ),
}
