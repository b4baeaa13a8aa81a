"""Read one field of a config, and name it if it is wrong."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.ops import Activation
from multigraft.model.rope import is_number

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}

# Far above any real model's. Memory is taken for each layer, head and expert as a config is read.
MAX_LAYERS, MAX_HEADS, MAX_HEAD_SIZE, MAX_EXPERTS = 1024, 4096, 4096, 2**16
_MAX_TAPS = 64


def size(config: Any, name: str, most: int = 2**31 - 1) -> int:
    value = getattr(config, name, None)
    if type(value) is not int or value < 1:
        raise ModelError(f"{name} is {value!r}; expected a positive integer")
    return at_most(name, value, most)


def count(config: Any, name: str, most: int) -> int:
    """As `size`, and 0 too."""
    return size(config, name, most) if getattr(config, name) != 0 else 0


def taps(config: Any, name: str) -> int:
    """A convolution's length."""
    return size(config, name, _MAX_TAPS)


def at_most(name: str, value: int, most: int) -> int:
    if value > most:
        raise ModelError(f"{name} is {value}; expected at most {most}")
    return value


def positive(config: Any, name: str, absent: float | None = None) -> float:
    value: Any = getattr(config, name, None)
    if value is None and absent is not None:
        return absent
    if not is_number(value) or value <= 0:
        raise ModelError(f"{name} is {value!r}; expected a positive number")
    return float(value)


def epsilon(config: Any, name: str) -> float:
    value: Any = getattr(config, name, None)
    if not is_number(value) or value < 0:
        raise ModelError(f"{name} is {value!r}; expected a small positive number")
    return float(value)


def interval(config: Any, name: str) -> tuple[float, float]:
    match getattr(config, name):
        case None:
            return 0.0, math.inf
        case (low, int() | float() as high) if is_number(low) and low <= high:
            return float(low), float(high) if is_number(high) else math.inf  # past float32's range
        case value:
            raise ModelError(f"{name} is {value!r}; expected a lower and an upper limit")


def flag(config: Any, name: str) -> bool:
    return bool(one_of(config, name, False, True))


def one_of(config: Any, name: str, *choices: Any) -> Any:
    """The first choice is also what an absent or null field means."""
    if (value := getattr(config, name, None)) is None:
        return choices[0]
    if value not in choices:
        supported = " or ".join(map(repr, choices))
        raise ModelError(f"{name} is {value!r}; only {supported} is supported")
    return value


def activation(config: Any, name: str) -> Activation:
    if (value := getattr(config, name)) not in _ACTIVATIONS:
        raise ModelError(f"{name} {value!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[value]


def head_size(config: Any, hidden: str, heads: str, given: str = "head_dim") -> int:
    size(config, heads, MAX_HEADS)
    if getattr(config, given, None) is not None:
        name, value = given, size(config, given)
    else:
        name, value = f"{hidden} / {heads}", size(config, hidden) // divisor(config, heads, hidden)
    if value % 2:
        raise ModelError(f"{name} is {value}; only even head sizes are supported")
    return at_most(name, value, MAX_HEAD_SIZE)


def divisor(config: Any, name: str, of: str) -> int:
    if (whole := size(config, of)) % (value := size(config, name)):
        raise ModelError(f"{name} is {value}; it must divide {of}, which is {whole}")
    return value


def layer_types(config: Any, *known: str) -> list[str]:
    kinds, layers = getattr(config, "layer_types", None), size(config, "num_hidden_layers")
    at_most("the length of layer_types", layers, MAX_LAYERS)
    if not kinds or len(kinds) != layers:
        raise ModelError(f"layer_types is {reprlib.repr(kinds)}; expected {layers} entries")
    if others := [kind for kind in kinds if kind not in known]:
        raise ModelError(f"layer_types has {others[0]!r}; expected {' or '.join(known)}")
    return list(kinds)


def windows(config: Any) -> list[int]:
    """Each layer's sliding window, or 0."""
    if getattr(config, "layer_types", None):
        kinds = layer_types(config, "full_attention", "sliding_attention")
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        slides = [config.sliding_window is not None] * size(config, "num_hidden_layers")
    return [size(config, "sliding_window") if each else 0 for each in slides]
