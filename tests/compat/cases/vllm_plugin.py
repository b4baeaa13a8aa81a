"""A library that does, as it is imported, what real ones do with parts that multigraft lacks."""

import functools
import inspect
from abc import ABC
from dataclasses import dataclass
from typing import Generic, Optional, TypeVar

import pydantic
import vllm.model_executor.layers.linear
from vllm import BeamSearchParams, envs
from vllm.config import VllmConfig
from vllm.distributed.weight_transfer.base import WeightSource
from vllm.entrypoints.openai.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.platforms import current_platform
from vllm.tool_parsers import ToolParser, ToolParserManager
from vllm.utils.func_utils import deprecate_args
from vllm.v1.sample.sampler import Sampler

T = TypeVar("T")
DEFAULT = BeamSearchParams(beam_width=2)
DEVICE = "cuda" if current_platform.is_cuda() or envs.VLLM_USE_V1 else "other"
ARCHITECTURES = [*vllm.model_executor.models.ARCHITECTURES, "Own"]
HAS_OPTION = "option" in inspect.signature(Sampler.forward).parameters
envs.VLLM_USE_V1 = True


class Linear(vllm.model_executor.layers.linear.LinearBase, ABC, keyword=True): ...


class Source(WeightSource[T], Generic[T]): ...


@dataclass
class Config(VllmConfig):
    required: int
    parent: VllmConfig | None = None


class Body(pydantic.BaseModel):
    request: Optional[ChatCompletionRequest] = None  # noqa: UP045


@ToolParserManager.register("own")
class Parser(ToolParser):
    name = "own"


@deprecate_args
def double(number: int | vllm.BeamSearchOutput):
    return 2 * number


@functools.wraps(Sampler.forward)
def forward(*arguments):
    return Sampler.forward(*arguments)


@functools.singledispatch
def describe(value):
    try:
        return isinstance(value, Sampler) or 1 / value
    except VLLMClientError:
        return "vLLM's"


describe.register(Sampler, repr)
