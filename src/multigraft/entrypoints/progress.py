"""Gathers a call's outputs, with a progress bar if the caller wants one."""

import time
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from tqdm import tqdm

from multigraft.api.outputs import RequestOutput

T = TypeVar("T")


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that never ends


class Progress(Generic[T]):
    def __init__(self, num_prompts: int, use_tqdm: bool | Callable[..., Any]) -> None:
        make_bar = use_tqdm if callable(use_tqdm) else Bar
        self._bar = make_bar(total=num_prompts, desc="Prompts") if use_tqdm else None
        self._outputs: dict[int, T] = {}
        self._start, self._num_tokens = time.monotonic(), 0

    def add(self, index: int, output: RequestOutput, kept: T) -> None:
        """`kept` is the form in which the caller gets this output."""
        self._outputs[index] = kept
        if self._bar is not None:
            self._num_tokens += sum(len(sample.token_ids) for sample in output.outputs)
            self._num_tokens += len(output.prompt_token_ids) if output.pooled else 0
            rate = self._num_tokens / (time.monotonic() - self._start)
            self._bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
            self._bar.update()

    def outputs(self) -> list[T]:
        return [self._outputs[index] for index in sorted(self._outputs)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
