"""What each of vLLM's import paths holds, in its old releases and its new ones."""

import logging
from collections.abc import Mapping
from typing import Any

from multigraft.api.lora_request import LoRARequest
from multigraft.api.options.pooler_config import PoolerConfig
from multigraft.api.outputs import (
    CompletionOutput,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from multigraft.api.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from multigraft.api.sampling_params import RequestOutputKind
from multigraft.api.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
from multigraft.compat import guided, images, small_parts
from multigraft.compat.arguments import EngineArgs, FlexibleArgumentParser, SamplingParams
from multigraft.compat.async_llm import AsyncLLMEngine
from multigraft.compat.llm import LLM
from multigraft.compat.llm_engine import LLMEngine
from multigraft.compat.pooling import PoolingParams
from multigraft.engine.inputs import Prompt
from multigraft.errors import EngineClosedError

# Programs choose their calls by it. The metadata in `shim` says the same.
_VERSION = {"__version__": "0.32.0", "__version_tuple__": (0, 32, 0)}


def _named(*things: Any) -> dict[str, object]:
    return {thing.__name__: thing for thing in things}


_ARGS = {"EngineArgs": EngineArgs, "AsyncEngineArgs": EngineArgs}
_OUTPUTS = _named(
    *(RequestOutput, CompletionOutput, PoolingRequestOutput, PoolingOutput),
    *(EmbeddingRequestOutput, EmbeddingOutput, ScoringRequestOutput, ScoringOutput),
    *(ClassificationRequestOutput, ClassificationOutput),
)
_PROMPTS = _named(small_parts.TextPrompt, small_parts.TokensPrompt) | {"PromptType": Prompt}
_LOGPROBS = {
    "Logprob": Logprob,
    "SampleLogprobs": list[Logprobs],
    "PromptLogprobs": list[Logprobs | None],
}
_TEARDOWN = dict.fromkeys(
    ("destroy_model_parallel", "destroy_distributed_environment", "cleanup_dist_env_and_memory"),
    small_parts.collect_engines,
)

PATHS: dict[str, Mapping[str, object]] = {
    "vllm": {
        **_named(LLM, LLMEngine, AsyncLLMEngine, SamplingParams, PoolingParams),
        **_ARGS,
        **_OUTPUTS,
        **_PROMPTS,
        **_VERSION,
    },
    "vllm.config": _named(PoolerConfig),
    "vllm.config.pooler": _named(PoolerConfig),
    "vllm.distributed": _TEARDOWN,
    "vllm.distributed.parallel_state": _TEARDOWN,
    "vllm.engine.arg_utils": _ARGS,
    "vllm.engine.async_llm_engine": {
        **_named(AsyncLLMEngine),
        **_ARGS,
        "AsyncEngineDeadError": EngineClosedError,
    },
    "vllm.engine.llm_engine": _named(LLMEngine),
    "vllm.entrypoints.chat_utils": {"resolve_hf_chat_template": small_parts.resolve_chat_template},
    "vllm.entrypoints.llm": _named(LLM),
    "vllm.inputs": _PROMPTS,
    "vllm.inputs.data": _PROMPTS,
    "vllm.inputs.llm": _PROMPTS,
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.logprobs": _LOGPROBS,
    "vllm.lora.request": _named(LoRARequest),
    "vllm.model_executor.guided_decoding.guided_fields": _named(
        guided.GuidedDecodingRequest, guided.LLMGuidedOptions
    ),
    "vllm.model_executor.parallel_utils.parallel_state": _TEARDOWN,
    "vllm.multimodal": {"MultiModalDataDict": dict[str, Any]},
    "vllm.multimodal.image": _named(
        images.convert_image_mode, images.rescale_image_size, images.rgba_to_rgb
    ),
    "vllm.multimodal.utils": _named(
        images.encode_image_base64, images.encode_image_url, images.fetch_image
    ),
    "vllm.outputs": _OUTPUTS,
    "vllm.pooling_params": _named(PoolingParams),
    "vllm.renderers.hf": _named(small_parts.resolve_chat_template),
    "vllm.sampling_params": _named(
        SamplingParams, RequestOutputKind, StructuredOutputsParams, GuidedDecodingParams
    ),
    "vllm.sequence": _LOGPROBS | _named(RequestMetrics),
    "vllm.tokenizers": _named(small_parts.get_tokenizer),
    "vllm.transformers_utils.tokenizer": _named(small_parts.get_tokenizer),
    "vllm.usage.usage_lib": _named(small_parts.UsageContext),
    "vllm.utils": _named(small_parts.random_uuid, FlexibleArgumentParser),
    "vllm.utils.argparse_utils": _named(FlexibleArgumentParser),
    "vllm.v1.engine.async_llm": {"AsyncLLM": AsyncLLMEngine},
    "vllm.v1.engine.exceptions": {"EngineDeadError": EngineClosedError},
    "vllm.v1.engine.llm_engine": _named(LLMEngine),
    "vllm.version": _VERSION,
}

# With the flags that each adds to `multigraft serve`.
COMMANDS = {
    "vllm.entrypoints.api_server": ["serve", "--generate-route"],
    "vllm.entrypoints.cli.main": ["vllm"],
    "vllm.entrypoints.launchers.api_server.entry": ["serve"],
    "vllm.entrypoints.openai.api_server": ["serve"],
    "vllm.entrypoints.openai.run_batch": ["batch"],
}
