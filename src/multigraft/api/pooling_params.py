"""What a request asks for in place of text, with vLLM's names."""

from dataclasses import dataclass, replace
from typing import Self

from multigraft.utils import checks

TASKS = "embed", "classify", "token_embed", "token_classify"


@dataclass(kw_only=True)
class PoolingParams:
    task: str | None = None  # by default, what the adapter or the model was trained for
    dimensions: int | None = None  # of an embedding, which is cut before it is normalized
    use_activation: bool | None = None  # False gives logits, or a vector that is not normalized
    prompt_name: str | None = None  # of one of sentence-transformers' prompts

    def __post_init__(self) -> None:
        if self.task is not None:
            self.task = checks.choice("task", self.task, TASKS)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if self.use_activation is not None:
            self.use_activation = checks.flag("use_activation", self.use_activation)
        if self.prompt_name is not None:
            self.prompt_name = checks.text("prompt_name", self.prompt_name)

    def checked_copy(self) -> Self:
        return replace(self)
