"""Vectors as JSON, a few values at a time, so that a long one never holds the event loop."""

from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from pydantic_core import to_json

from multigraft.errors import InvalidRequestError
from multigraft.model.pooling.pooler import Floats
from multigraft.server.generation.pieces import RawJson

DtypeName = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]

_DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
_ORDERS = {"native": "=", "big": ">", "little": "<"}
_PIECE_VALUES = 1536  # Base64 pads no piece whose bytes are a multiple of 3.


@dataclass(frozen=True)
class VectorEncoding:
    is_base64: bool = False
    dtype: DtypeName = "float32"
    endianness: Endianness = "native"

    def check(self, data: Floats) -> None:
        """A value past the type's range would become infinite, or NaN."""
        if not self.is_base64 or self.dtype == "float32":
            return
        most = float(ml_dtypes.finfo(_DTYPES[self.dtype]).max)  # type: ignore[no-untyped-call]
        if max(data.max(initial=0), -data.min(initial=0)) > most:
            raise InvalidRequestError(
                f"embed_dtype is {self.dtype}, which holds values up to {most:g}, and the output "
                "has a larger one; use float32"
            )

    def __call__(self, data: Floats) -> RawJson:
        return RawJson(self._base64(data.reshape(-1)) if self.is_base64 else _floats(data))

    def _base64(self, values: Floats) -> Iterator[str]:
        yield '"'
        for start in range(0, len(values), _PIECE_VALUES):
            piece = values[start : start + _PIECE_VALUES].astype(_DTYPES[self.dtype])
            bits = f"u{piece.itemsize}"  # Only NumPy's own types have a byte order.
            ordered = piece.view(bits).astype(_ORDERS[self.endianness] + bits)
            yield b64encode(ordered.tobytes()).decode()
        yield '"'


def _floats(data: Floats) -> Iterator[str]:
    step = _PIECE_VALUES // max(data[:1].size, 1)
    yield "["
    for start in range(0, len(data), step or 1):
        yield "," if start else ""
        if step:  # Pydantic writes floats several times as fast as the standard library.
            yield to_json(data[start : start + step].tolist())[1:-1].decode()
        else:
            yield from _floats(data[start])
    yield "]"
