"""One language model with any number of LoRA adapters, all in one batch."""

from typing import TYPE_CHECKING

from multigraft import compat, errors
from multigraft.api.lora_request import LoRARequest
from multigraft.api.options.pooler_config import PoolerConfig
from multigraft.api.outputs import CompletionOutput, Logprob, RequestOutput, Stats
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
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import RequestOutputKind, SamplingParams
from multigraft.api.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
from multigraft.entrypoints.async_llm import AsyncEngineArgs, AsyncLLMEngine
from multigraft.entrypoints.llm import LLM
from multigraft.entrypoints.rollouts.client import Rollout, push

if TYPE_CHECKING:
    from multigraft.evaluation.evaluate import evaluate
else:

    def __getattr__(name: str) -> object:
        if name != "evaluate":
            raise AttributeError(f"module 'multigraft' has no attribute {name!r}")
        from multigraft.evaluation.evaluate import evaluate

        return evaluate


__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "Rollout",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Stats",
    "StructuredOutputsParams",
    "compat",
    "errors",
    "evaluate",
    "push",
]
