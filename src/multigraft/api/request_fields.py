"""Every request field of OpenAI, vLLM, SGLang, TGI and LoRAX: honoured, harmless or refused.

Of llama.cpp's own fields, the table has those that set the length or switch a sampler on.
"""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

_MIN_FUZZY_CHARS = 5  # A shorter name is one letter from too many others: top_p from top_a.
_MAX_NAME_CHARS = 64


class Accepted(Enum):
    HONOURED = "honoured"
    HARMLESS = "harmless"  # The field cannot change the output, and is ignored.


class Refused(NamedTuple):
    instead: str
    neutral: tuple[object, ...] = (False, "", [], {})  # Like None, these ask for nothing.

    def asks(self, value: object) -> bool:
        """Whether the value asks for what is not supported."""
        is_plain = isinstance(value, int | float | str | list | tuple | dict)
        plain = list(value) if isinstance(value, tuple) else value
        return value is not None and not (is_plain and plain in self.neutral)


def _all(kind: Accepted | Refused, names: str) -> dict[str, Accepted | Refused]:
    return dict.fromkeys(names.split(), kind)


_BEAMS = "sample with n and logprobs=0, and take the highest cumulative_logprob"
_EFFORT = "use reasoning_effort, thinking_token_budget or chat_template_kwargs"
_TOP_LEVEL = "put its fields at the top level of the body"
_TEXT_ONLY = "only text and images are read, and only text is written"
_OMIT = "leave it out"

# These would change how an image is read, so they are harmless only to a chat that has none.
IMAGE_OPTIONS = ("images_config", "max_dynamic_patch", "media_io_kwargs", "min_dynamic_patch")

FIELDS: dict[str, Accepted | Refused] = {
    **_all(
        Accepted.HONOURED,
        """add_generation_prompt add_special_tokens allowed_token_ids bad_words best_of cache_salt
        chat_template chat_template_kwargs continue_final_message do_sample documents echo
        frequency_penalty guided_choice guided_grammar guided_json guided_regex
        guided_whitespace_pattern ignore_eos include_reasoning include_stop_str_in_output
        logit_bias logprobs lora_weights mm_processor_kwargs
        max_completion_tokens max_tokens messages min_p min_tokens model n parallel_tool_calls
        presence_penalty priority prompt prompt_logprobs reasoning_effort repetition_penalty
        response_format return_token_ids return_token_strs return_tokens_as_token_ids seed
        skip_special_tokens stop stop_token_ids stream stream_options structured_outputs
        suppress_tokens temperature thinking_token_budget tokens tool_choice tools top_k
        top_logprobs top_p truncate_prompt_tokens truncation_side""",
    ),
    # Labels, and hints on speed, caching, routing or style.
    **_all(
        Accepted.HARMLESS,
        """api_token background conversation_id custom_labels disagg_prefill_dp_rank flat_logprobs
        guided_decoding_backend log_metrics metadata no_logs prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention request_id rid routed_dp_rank routing_key
        safety_identifier service_tier session_id skip_clone skip_reading_prefix_cache
        spaces_between_special_tokens store stream_interval stream_reasoning user verbosity""",
    ),
    # Options of what is refused below, or of routes that are not served.
    **_all(
        Accepted.HARMLESS,
        """doc_split_options logprob_start_len mm_payload prompt_logprob_start
        return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64 return_mm_kwargs
        return_token_offsets routed_experts_prompt_start routed_experts_start_len
        sampling_logprobs_mode use_audio_in_video video_config""",
    ),
    **dict.fromkeys(IMAGE_OPTIONS, Accepted.HARMLESS),
    # Other names for what is served.
    **_all(Refused("put images in a chat's messages"), "image_data images multi_modal_data"),
    **_all(Refused(_TOP_LEVEL), "extra_body parameters sampling_params"),
    **_all(
        Refused("name the adapter in model"),
        "adapter adapter_id lora lora_id lora_name lora_path lora_request",
    ),
    "adapter_source": Refused("name one of the server's adapters in model", ("", "hub", "local")),
    "merged_adapters": Refused("use lora_weights"),
    **_all(Refused("use prompt"), "input_ids inputs prompt_token_ids text"),
    "apply_chat_template": Refused("use /v1/chat/completions"),
    **_all(Refused("use tools"), "functions tool_prompt"),
    "function_call": Refused("use tools and tool_choice", ("", "none", "auto")),
    **_all(
        Refused("use structured_outputs"),
        "ebnf grammar guided_decoding json_schema regex structural_tag",
    ),
    "max_new_tokens": Refused("use max_tokens", ()),
    "n_predict": Refused("use max_tokens", (-1,)),
    "n_cmpl": Refused("use n", (1,)),
    "repeat_penalty": Refused("use repetition_penalty", (1,)),
    "min_new_tokens": Refused("use min_tokens"),
    "sampling_seed": Refused("use seed", ()),
    "ignore_eos_token": Refused("use ignore_eos"),
    "no_stop_trim": Refused("use include_stop_str_in_output"),
    "stop_regex": Refused("use stop"),
    "truncate": Refused("use truncate_prompt_tokens"),
    "return_full_text": Refused("use echo"),
    "extra_key": Refused("use cache_salt"),
    **_all(Refused(_EFFORT, ({},)), "enable_thinking max_thinking_tokens reasoning thinking"),
    **_all(Refused("use chat_template_kwargs"), "guideline task"),
    **_all(
        Refused("use logprobs or prompt_logprobs"),
        """decoder_input_details details logprob_token_ids prompt_logprob_token_ids
        return_k_alternatives return_logprob token_ids_logprob top_logprobs_num top_n_tokens""",
    ),
    **_all(
        Refused("use return_token_ids"),
        """return_input_ids_in_sglext return_output_ids_in_sglext return_prompt_text
        return_prompt_token_ids""",
    ),
    # What is not served.
    **_all(Refused(_BEAMS), "early_stopping use_beam_search"),
    **_all(Refused(_BEAMS, (1,)), "beam_width length_penalty"),
    "typical_p": Refused("use top_p or min_p", (1,)),
    **_all(
        Refused("use temperature, top_p, min_p or the penalties"),
        "dry_multiplier dynatemp_range mirostat xtc_probability",
    ),
    "repetition_detection": Refused(
        "use repetition_penalty or max_tokens",
        (False, {}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    ),
    **_all(
        Refused("structured_outputs, allowed_token_ids, logit_bias and bad_words limit an output"),
        "custom_logit_processor custom_params extra_args logits_processors vllm_xargs",
    ),
    "separate_reasoning": Refused("--reasoning-parser decides that for every request", (True,)),
    "detokenize": Refused(_OMIT, (True,)),
    "suffix": Refused("write the model's fill-in-the-middle tokens in prompt"),
    "modalities": Refused(_TEXT_ONLY, ([], ["text"])),
    **_all(Refused(_TEXT_ONLY), "audio audio_data input_embeds prompt_embeds video_data"),
    "web_search_options": Refused("give a search function in tools", (False,)),
    "watermark": Refused(_OMIT, (False, {}, {"enabled": False})),
    **_all(
        Refused(_OMIT),
        """bootstrap_host bootstrap_port bootstrap_room ec_transfer_params kv_transfer_params
        moderation require_reasoning return_cached_tokens_details return_entropy
        return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_hidden_states
        return_meta_info return_routed_experts return_sampling_mask return_spec_tokens_details
        return_weight_versions session_params trace_decode_token_ids watermarking""",
    ),
}

# The objects within a body, each with the fields that some server gives it.
STREAM_OPTIONS = {
    **_all(Accepted.HONOURED, "continuous_usage_stats include_usage"),
    **_all(Accepted.HARMLESS, "include_obfuscation"),
    "include_internal_content": Refused(_OMIT),
}
RESPONSE_FORMAT = {
    **_all(Accepted.HONOURED, "json_schema schema type"),
    **_all(Accepted.HARMLESS, "description name strict"),
    **_all(
        Refused("give a schema as json_schema.schema, and other constraints in structured_outputs"),
        "format grammar properties regex structures triggers value",
    ),
}
JSON_SCHEMA = {
    **_all(Accepted.HONOURED, "schema"),
    **_all(Accepted.HARMLESS, "description name strict"),
}

# `/v1/responses`. A table is read only for the fields that a body does not declare, so what a chat
# honours is refused here unless that body has it too.
_HISTORY = "use previous_response_id, or send the whole conversation in input"
RESPONSES_FIELDS = {
    **{
        name: Refused("use /v1/chat/completions") if kind is Accepted.HONOURED else kind
        for name, kind in FIELDS.items()
    },
    # `max_tool_calls` counts only the calls of hosted tools.
    **_all(Accepted.HARMLESS, "access_programs image max_tool_calls personality storage_routing"),
    **_all(Refused("use input"), "messages input_ids inputs prompt_token_ids"),
    "prompt": Refused("no prompt is stored here; use instructions and input"),
    **_all(Refused("use max_output_tokens", ()), "max_new_tokens max_tokens"),
    "logprobs": Refused("put message.output_text.logprobs in include"),
    "reasoning_effort": Refused("use reasoning.effort"),
    **_all(Refused("wait for the response, or stream it"), "background background_options"),
    **_all(Refused(_HISTORY), "conversation previous_input_messages previous_response"),
    "context_management": Refused("set truncation to auto"),
    "enable_response_messages": Refused("use return_token_ids"),
}
RESPONSES_REASONING = {
    **_all(Accepted.HARMLESS, "generate_summary summary"),
    "context": Refused("the chat template decides which reasoning is kept", ("auto",)),
    "mode": Refused("use effort", ("standard",)),
    "enabled": Refused("use effort", ()),
    "exclude": Refused("use include_reasoning"),
    "max_tokens": Refused("use thinking_token_budget", ()),
    "experimental": Refused(_OMIT),
}
RESPONSES_TEXT = _all(Accepted.HARMLESS, "verbosity")


class NearMisses:
    """Finds the name that a field differs from by case, separators, a plural or one letter."""

    def __init__(self, names: Iterable[str]) -> None:
        stems = {_stem(name): name for name in names}
        self._exact = stems
        self._fuzzy = {
            variant: name
            for stem, name in stems.items()
            if len(stem) >= _MIN_FUZZY_CHARS
            for variant in _variants(stem)
        }

    def of(self, field: str) -> str | None:
        if len(field) > _MAX_NAME_CHARS:
            return None
        stem = _stem(field)
        return self._exact.get(stem) or next(
            filter(None, map(self._fuzzy.get, _variants(stem))), None
        )


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).removesuffix("s")


def _variants(stem: str) -> list[str]:
    """Two stems share a variant if one letter is added, dropped, changed or moved."""
    return [stem, *(stem[:index] + stem[index + 1 :] for index in range(len(stem)))]
