from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from multigraft.batch import Batch

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3

class Buffer: ...
class Matrix: ...

class Projection:
    def __init__(self, weight: Matrix, bias: Sequence[float], /) -> None: ...

class Model:
    def __init__(self, isa: str, bfloat16: bool, /) -> None: ...
    def buffer(self, width: int, narrow: bool, /) -> Buffer: ...
    def pack(self, array: NDArray[Any], /) -> Matrix: ...
    def embed(self, dst: Buffer, tokens: Matrix, positions: Matrix | None, /) -> None: ...
    def angles(self, dst: Buffer, frequencies: Sequence[float], magnitude: float, /) -> None: ...
    def norm(
        self,
        src: Buffer,
        dst: Buffer,
        weight: Sequence[float],
        bias: Sequence[float],
        eps: float,
        centred: bool,
        /,
    ) -> None: ...
    def linear(
        self, src: Buffer, dst: Buffer, parts: Sequence[Projection], accumulate: bool, /
    ) -> None: ...
    def rope(self, qkv: Buffer, angles: Buffer, num_heads: int, head_size: int, /) -> None: ...
    def attend(
        self,
        qkv: Buffer,
        dst: Buffer,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        /,
    ) -> None: ...
    def activate(self, src: Buffer, dst: Buffer, function: Activation, /) -> None: ...
    def select(self, buffers: Sequence[Buffer], /) -> None: ...

class Adapter:
    def __init__(
        self,
        model: Model,
        modules: Sequence[tuple[int, int, NDArray[Any], NDArray[Any], float]],
        /,
    ) -> None: ...

class Runner:
    def __init__(
        self,
        model: Model,
        max_rows: int,
        max_context: int,
        block_size: int,
        num_blocks: int,
        num_threads: int,
        processed: bool,
        logprobs: bool,
        /,
    ) -> None: ...
    def run(
        self, batch: Batch, /
    ) -> list[tuple[bool, int, list[tuple[float, int, list[int], list[float]]]]]: ...
