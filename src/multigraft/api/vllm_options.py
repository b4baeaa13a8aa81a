"""vLLM's options that multigraft has no use for: those it ignores, and those it refuses."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from multigraft.utils import checks

# These options cannot change an output here.
IGNORED_OPTIONS = frozenset(
    {
        "additional_config",
        "allowed_local_media_path",
        "async_scheduling",
        "attention_backend",
        "attention_config",
        "code_revision",
        "compilation_config",
        "cpu_offload_gb",
        "cudagraph_capture_sizes",
        "disable_async_output_proc",
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_log_requests",
        "disable_log_stats",
        "disable_mm_preprocessor_cache",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_log_requests",
        "enable_lora",
        "enable_sleep_mode",
        "engine_use_ray",
        "fully_sharded_loras",
        "guided_decoding_backend",
        "language_model_only",
        "limit_mm_per_prompt",
        "lora_dtype",
        "lora_extra_vocab_size",
        "max_context_len_to_capture",
        "max_cudagraph_capture_size",
        "max_log_len",
        "max_paddings",
        "max_parallel_loading_workers",
        "max_seq_len_to_capture",
        "mm_processor_cache_gb",
        "mm_processor_kwargs",
        "model_impl",
        "ngram_prompt_lookup_max",
        "ngram_prompt_lookup_min",
        "num_lookahead_slots",
        "num_scheduler_steps",
        "optimization_level",
        "preemption_mode",
        "prefix_caching_hash_algo",
        "qlora_adapter_name_or_path",  # It only chose the modules that vLLM quantized.
        "safetensors_load_strategy",
        "scheduler_delay_factor",
        "skip_tokenizer_init",
        "spec_decoding_acceptance_method",
        "speculative_disable_by_batch_size",
        "speculative_draft_tensor_parallel_size",
        "speculative_max_model_len",
        "speculative_model_quantization",
        "stream_interval",
        "swap_space",
        "tokenizer_mode",
        "tokenizer_pool_size",
        "trust_remote_code",
        "use_tqdm_on_load",
        "use_v2_block_manager",
        "worker_use_ray",
    }
)
# How the names of the flags that take no value start.
SWITCHES = (
    *("async_", "disable_", "enable_", "engine_use_", "fully_"),
    *("language_", "skip_", "trust_", "use_", "worker_"),
)


class Unsupported(NamedTuple):
    instead: str
    harmless: tuple[object, ...] = ()  # values that ask for nothing, as None and empty ones do


_EDIT_CONFIG = Unsupported("give an edited copy of config.json as hf_config_path")
_ONLY_TEXT = "only text generation is served, so use transformers for other tasks"
NO_PROCESSORS = Unsupported(
    "structured_outputs, allowed_token_ids, logit_bias and bad_words can restrict an output"
)
_GRAMMAR_BACKENDS = ("auto", "guidance", "xgrammar", "outlines")

UNSUPPORTED_OPTIONS = {
    "config_format": Unsupported("use a folder that has config.json", ("auto", "hf")),
    "convert": Unsupported(_ONLY_TEXT, ("auto", "none")),
    "data_parallel_size": Unsupported("start one engine for each replica", (1,)),
    "disable_sliding_window": _EDIT_CONFIG,
    "enable_prompt_embeds": Unsupported("give a prompt as text or token ids"),
    "hf_overrides": _EDIT_CONFIG,
    "kv_cache_dtype": Unsupported("the cache follows dtype", ("auto",)),
    "logits_processors": NO_PROCESSORS,
    "num_gpu_blocks_override": Unsupported("set kv_cache_memory_bytes"),
    "override_generation_config": Unsupported("give the values with each request"),
    "per_request_spec_decode_metrics": Unsupported("the totals are in /metrics", ("none",)),
    "pipeline_parallel_size": Unsupported("set tensor_parallel_size", (1,)),
    "reasoning_parser": Unsupported("the reasoning stays in the text, so split it there"),
    "rope_scaling": _EDIT_CONFIG,
    "rope_theta": _EDIT_CONFIG,
    "runner": Unsupported(_ONLY_TEXT, ("auto", "generate")),
    "structured_outputs_config": Unsupported(
        "llguidance is the one back end, and its options go in each request's structured_outputs",
        tuple({"backend": name} for name in _GRAMMAR_BACKENDS),
    ),
    "task": Unsupported(_ONLY_TEXT, ("auto", "generate")),
    "worker_extension_cls": Unsupported("send new weights as an adapter, with load_adapter"),
}


def refuse_unsupported(given: Mapping[str, object], table: Mapping[str, Unsupported]) -> None:
    for name, value in given.items():
        if name in table and value:
            instead, harmless = table[name]
            # A flag's value is text.
            if value not in (*harmless, *map(str, harmless), *map(json.dumps, harmless)):
                expected = " or ".join(map(repr, harmless or [None]))
                raise checks.refuse(name, value, f"{expected}, as no other is supported: {instead}")
