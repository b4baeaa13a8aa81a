"""One language model with any number of LoRA adapters, all in one batch."""

from multigraft import compat, errors
from multigraft.adapter import LoRARequest
from multigraft.async_llm import AsyncEngineArgs, AsyncLLMEngine
from multigraft.llm import LLM
from multigraft.outputs import CompletionOutput, Logprob, RequestOutput, Stats
from multigraft.sampling_params import RequestOutputKind, SamplingParams
from multigraft.structured import GuidedDecodingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "compat",
    "errors",
]
