"""What a request asks for in place of text, with vLLM's names."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from multigraft.utils import checks

Task = Literal["embed", "classify", "token_embed", "token_classify"]
TASKS: tuple[str, ...] = get_args(Task)


@dataclass(kw_only=True)
class PoolingParams:
    task: str | None = None  # by default, what the adapter or the model was trained for
    dimensions: int | None = None  # of an embedding, which is cut before it is normalized
    use_activation: bool | None = None  # False gives logits, or a vector that is not normalized
    prompt_name: str | None = None  # of one of sentence-transformers' prompts
    truncate_prompt_tokens: int | None = None  # -1 for as many as fit
    step_tag_id: int | None = None  # Of a row for each token, only this token's are kept.
    returned_token_ids: list[int] | None = None  # a classifier's outputs that are kept

    def __post_init__(self) -> None:
        if self.task is not None:
            self.task = checks.choice("task", self.task, TASKS)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if self.use_activation is not None:
            self.use_activation = checks.flag("use_activation", self.use_activation)
        if self.prompt_name is not None:
            self.prompt_name = checks.text("prompt_name", self.prompt_name)
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = truncation_length(self.truncate_prompt_tokens)
        if self.step_tag_id is not None:
            self.step_tag_id = checks.integer("step_tag_id", self.step_tag_id, 0, 2**31 - 1)
        if self.returned_token_ids is not None:
            listed = checks.items("returned_token_ids", self.returned_token_ids)
            self.returned_token_ids = checks.token_ids("returned_token_ids", listed)

    def checked_copy(self) -> Self:
        return replace(self)

    def clone(self) -> Self:
        return self.checked_copy()


def truncation_length(value: object, name: str = "truncate_prompt_tokens") -> int:
    if (length := checks.integer(name, value, -1)) == 0:
        raise checks.refuse(name, value, "a number of tokens, or -1 for as many as fit")
    return length
