"""What `encode`, `embed`, `classify` and `score` give, with vLLM's names."""

from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np

from multigraft.api.lora_request import AdapterChoice
from multigraft.api.outputs import RequestMetrics, RequestOutput
from multigraft.errors import InvalidRequestError, MultigraftError

T = TypeVar("T")


@dataclass(eq=False)
class PoolingOutput:
    data: Any  # a float32 array: a vector, or a row for each token
    labels: tuple[str, ...] = ()  # of a classifier's columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.tolist() == other.data.tolist()


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(_vector(base))

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ClassificationOutput:
    probs: list[float]
    labels: tuple[str, ...] = ()  # one for each of `probs`

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(_vector(base), base.labels)

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @property
    def label(self) -> str | None:
        """That of the highest value."""
        return self.labels[self.probs.index(max(self.probs))] if self.labels else None


@dataclass
class ScoringOutput:
    score: float

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(base.data.item() if len(base.data) else float("nan"))


@dataclass
class PoolingRequestOutput(Generic[T]):
    """With an `error`, a vector is empty and a score is NaN."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    metrics: RequestMetrics | None = field(default=None, repr=False)
    lora_request: AdapterChoice = None
    adapter_digest: str | None = None
    error: MultigraftError | None = None

    @classmethod
    def _with(cls, base: "PoolingRequestOutput[Any] | RequestOutput", outputs: T) -> Self:
        shared = {name: getattr(base, name) for name in cls.__dataclass_fields__}
        values: dict[str, Any] = shared | {"outputs": outputs}
        return cls(**values)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._with(base, EmbeddingOutput.from_base(base.outputs))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._with(base, ClassificationOutput.from_base(base.outputs))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._with(base, ScoringOutput.from_base(base.outputs))


def pooling_output(output: RequestOutput) -> PoolingRequestOutput[PoolingOutput]:
    _, data, labels = output.pooled or (None, np.empty(0, np.float32), ())
    return PoolingRequestOutput._with(output, PoolingOutput(data, labels))


def _vector(base: PoolingOutput) -> list[float]:
    if base.data.ndim != 1:
        raise InvalidRequestError("this output has a row for each token; use LLM.encode for it")
    return list(base.data.tolist())
