from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from multigraft.backends.interface import Batch

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4
    sigmoid = 5
    identity = 6

class Dtype(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class Offsets(Enum):
    none = 0
    minimums = 1
    zero_points = 2

class Format:
    def __init__(
        self,
        bits: int,
        group: int,
        scale_dtype: Dtype,
        offsets: Offsets,
        has_superblocks: bool,
        is_fp8: bool,
        has_table: bool,
        table: Sequence[int],
        unit: float,
        /,
    ) -> None: ...
    def is_supported(self) -> bool: ...
    def bytes(self, outputs: int, inputs: int, /) -> int: ...

class Buffer: ...
class Matrix: ...
class Site: ...

class Epilogue:
    def __init__(self, accumulate: bool, scale: float, clip: float, soft_cap: float, /) -> None: ...

class Projection:
    def __init__(self, weight: Matrix, bias: Sequence[float], centre: Matrix | None, /) -> None: ...

class Columns:
    def __init__(self, buffer: Buffer, start: int, width: int, /) -> None: ...

class ClampedSwiglu:
    def __init__(self, alpha: float, limit: float, /) -> None: ...

class Recurrence:
    def __init__(
        self,
        src: Buffer,
        dst: Buffer,
        time_steps: Columns,
        decay_rates: Sequence[float],
        time_step_biases: Sequence[float],
        num_groups: int,
        num_heads: int,
        depth: int,
        head_size: int,
        /,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        sigmoid: bool,
        choice_bias: Sequence[float],
        num_groups: int,
        top_groups: int,
        normalize: bool,
        eps: float,
        scale: float,
        expert_scales: Sequence[float],
        /,
    ) -> None: ...

class Model:
    def __init__(
        self, isa: str, bfloat16: bool, num_threads: int, is_tower: bool = False, /
    ) -> None: ...
    def buffer(self, width: int, narrow: bool, /) -> Buffer: ...
    def matrix(
        self,
        outputs: int,
        inputs: int,
        format: Format | None = None,
        order: NDArray[Any] | None = None,
        /,
    ) -> Matrix: ...
    def pack_quantized(
        self, matrix: Matrix, first_output: int, fields: Sequence[NDArray[Any]], /
    ) -> None: ...
    def pack(self, matrix: Matrix, first_output: int, array: NDArray[Any], /) -> None: ...
    def embed(
        self,
        dst: Buffer,
        tokens: Matrix,
        positions: Matrix | None,
        scale: float,
        centre: Matrix | None,
        takes_images: bool,
        /,
    ) -> list[Site]: ...
    def angles(
        self, dst: Buffer, frequencies: Sequence[float], magnitude: float, axes: Sequence[int], /
    ) -> list[Site]: ...
    def norm(
        self,
        src: Buffer,
        dst: Buffer,
        column: int,
        count: int,
        size: int,
        weight: Sequence[float],
        bias: Sequence[float],
        eps: float,
        centred: bool,
        accumulate: bool,
        /,
    ) -> list[Site]: ...
    def linear(
        self, src: Buffer, dst: Buffer, parts: Sequence[Projection], epilogue: Epilogue, /
    ) -> list[Site]: ...
    def rope(
        self, qkv: Buffer, angles: Buffer, num_heads: int, head_size: int, num_sections: int, /
    ) -> list[Site]: ...
    def attend(
        self,
        qkv: Buffer,
        dst: Buffer,
        layer: int,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        window: int,
        soft_cap: float,
        slopes: Sequence[float],
        sinks: Sequence[float],
        is_bidirectional: bool,
        /,
    ) -> list[Site]: ...
    def attend_all(
        self,
        qkv: Buffer,
        dst: Buffer,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        scale: float,
        /,
    ) -> list[Site]: ...
    def clamp(self, src: Buffer, dst: Buffer, low: float, high: float, /) -> list[Site]: ...
    def standardize(
        self, buffer: Buffer, factor: float, mean: Sequence[float], scale: Sequence[float], /
    ) -> list[Site]: ...
    def merge(self, src: Buffer, dst: Buffer, count: int, /) -> list[Site]: ...
    def gather(self, parts: Sequence[Columns], dst: Buffer, /) -> list[Site]: ...
    def gate(
        self, src: Columns, gate: Columns, dst: Buffer, function: Activation, accumulate: bool, /
    ) -> list[Site]: ...
    def scale(self, columns: Columns, factor: float, beta: float, period: int, /) -> list[Site]: ...
    def convolve(
        self,
        src: Columns,
        dst: Buffer,
        weight: Sequence[float],
        bias: Sequence[float],
        function: Activation,
        /,
    ) -> list[Site]: ...
    def delta_rule(self, heads: Recurrence, gains: Columns, /) -> list[Site]: ...
    def selective_scan(
        self,
        heads: Recurrence,
        skips: Sequence[float],
        min_time_step: float,
        max_time_step: float,
        /,
    ) -> list[Site]: ...
    def activate(self, src: Buffer, dst: Buffer, function: Activation, /) -> list[Site]: ...
    def experts(
        self,
        src: Buffer,
        router: Buffer,
        dst: Buffer,
        parts: Sequence[Projection],
        routing: Routing,
        function: Activation,
        swiglu: ClampedSwiglu | None,
        accumulate: bool,
        /,
    ) -> list[Site]: ...
    def select(self, buffers: Sequence[Buffer], /) -> list[Site]: ...

class Adapter:
    # A site, then a, b, scale, the rows' indices and values, gain, bias and input_gain.
    def __init__(self, model: Model, deltas: Sequence[tuple[Any, ...]], /) -> None: ...

class Encoding:
    def __init__(
        self,
        model: Model,
        inputs: Sequence[tuple[Buffer, NDArray[Any]]],
        carried: Sequence[Buffer],
        output: Buffer,
        adapters: Sequence[tuple[object, float]],
        /,
    ) -> None: ...
    def result(self) -> bytes: ...

class Runner:
    def __init__(
        self,
        model: Model,
        max_rows: int,
        max_context: int,
        block_size: int,
        num_blocks: Sequence[int],
        num_slots: int,
        num_threads: int,
        processed: bool,
        logprobs: bool,
        /,
    ) -> None: ...
    def run(
        self, batch: Batch, /
    ) -> list[tuple[bool, list[int], list[tuple[float, int, list[int], list[float]]], bytes]]: ...
    def encode(self, encoding: Encoding, stage: int, begin: int, end: int, /) -> None: ...
