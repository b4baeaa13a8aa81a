"""The one form to which every quantized file is unpacked, with the file's own values."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

SUPERBLOCK = 256  # the inputs that share a K-quant's second scale


@dataclass(frozen=True)
class Format:
    """A weight is `scale * level + minimum`, with a scale for each `group` inputs of a row.

    A code's level is the first of these that applies:
    - its value as float8 E4M3, with `is_fp8`;
    - `table[code]`, with a table;
    - `code - zero_point`, with zero points;
    - `code`, with minimums;
    - `code - 2 ** (bits - 1)`.
    """

    bits: Literal[4, 5, 6, 8]
    group: int  # A row's last group may be shorter.
    scale_dtype: Literal["float16", "bfloat16", "float32"]
    offsets: Literal["minimums", "zero_points"] | None = None
    table: tuple[float, ...] | None = None  # 16 levels, for 4 bits and no offsets
    is_fp8: bool = False
    # Scales and minimums are int8, times a `scale_dtype` factor for each superblock.
    has_superblocks: bool = False
    has_fp8_inputs: bool = False  # The checkpoint was made to round its activations to FP8 too.


@dataclass(frozen=True)
class Quantized:
    """Some rows of a quantized matrix."""

    format: Format
    codes: NDArray[np.uint8]  # (rows, inputs), one in each byte
    scales: NDArray[Any]  # (rows, groups)
    offsets: NDArray[Any] | None = None  # (rows, groups): minimums like scales, or uint8 zeros
    super_scales: NDArray[Any] | None = None  # (rows, superblocks)
    super_minimums: NDArray[Any] | None = None
    # The input that each column of codes belongs to, if they are not in order. All rows share it.
    order: NDArray[np.int32] | None = None

    def take(self, rows: slice | NDArray[np.integer[Any]]) -> Self:
        names = (field.name for field in fields(self) if field.name not in ("format", "order"))
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **{name: a[rows] for name, a in arrays.items() if a is not None})

    def dequantize(self) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # A value that is not finite ends the requests it reaches.
            values = self._levels() * self._spread(self.scales, self.super_scales)
            if self.format.offsets == "minimums" and self.offsets is not None:
                values += self._spread(self.offsets, self.super_minimums)
        return values if self.order is None else values.take(np.argsort(self.order), axis=1)

    def _levels(self) -> NDArray[np.float32]:
        if self.format.is_fp8:
            every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
            return np.asarray(every, np.float32).take(self.codes)
        if self.format.table:
            return np.array(self.format.table, np.float32)[self.codes]
        codes = self.codes.astype(np.float32)
        if self.offsets is None:
            return codes - np.float32(2 ** (self.format.bits - 1))
        return codes if self.format.offsets == "minimums" else codes - self._spread(self.offsets)

    def _spread(
        self, by_group: NDArray[Any], factors: NDArray[Any] | None = None
    ) -> NDArray[np.float32]:
        inputs = self.codes.shape[1]
        values, group = by_group.astype(np.float32), min(self.format.group, inputs)
        if factors is not None:
            each = factors.astype(np.float32).repeat(SUPERBLOCK // self.format.group, axis=1)
            values *= each[:, : values.shape[1]]
        return values.repeat(group, axis=1)[:, :inputs]
