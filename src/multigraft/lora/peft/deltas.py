"""Turn a module's adapter tensors into a `ModuleDelta`, its difference from the base."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from multigraft.backends.interface import ModuleDelta, Rows
from multigraft.errors import AdapterError
from multigraft.lora.peft.dora import row_norms
from multigraft.lora.peft.modules import ModuleTensors, unchangeable
from multigraft.lora.peft.rows import Array, Read, changed_rows, floats, trained_parts
from multigraft.lora.peft.target_modules import Place
from multigraft.model.files.stored import DTYPES
from multigraft.model.operands import Weight

_FLOAT32_ERROR = 2**-21  # GGUF holds functions of some parameters, which cannot be undone exactly.


def module_deltas(
    modules: Sequence[ModuleTensors], arrays: Mapping[str, Array], read: Read
) -> Iterator[tuple[str, ModuleDelta]]:
    """`arrays` are by tensor name. A module that equals the base's is left out."""
    check_parameters(modules, arrays, read)
    parts: dict[str, list[tuple[Array, Array]]] = {}
    for module in modules:
        target, given = module.target, arrays_by_role(module, arrays)
        if target.experts:
            yield from unstacked(module, given["a"], given["b"])
        elif target.place:
            parts.setdefault(target.place.module, []).append(_placed(module, target.place, given))
        elif target.kind != "parameter":
            delta = (_norm if target.kind == "norm" else _matrix)(module, given, read)
            if any(part is not None for part in (delta.a, *delta[3:])):
                yield target.name, delta
    for name, pairs in parts.items():
        yield name, ModuleDelta(np.vstack([a for a, _ in pairs]), np.hstack([b for _, b in pairs]))


def check_parameters(
    modules: Sequence[ModuleTensors], arrays: Mapping[str, Array], read: Read
) -> None:
    """A copy of a parameter must have the base's values, in a dtype that a trainer may load."""
    for module in modules:
        if module.target.kind == "parameter":
            info, base = module.tensors["weight"], read(as_stored(module.target.weight))
            with np.errstate(over="ignore"):
                rounded = [floats(floats(base).astype(dtype)) for dtype in DTYPES.values()]
            own = floats(arrays[info.name])
            if not any(np.allclose(own, x, _FLOAT32_ERROR, _FLOAT32_ERROR) for x in rounded):
                raise unchangeable(info, module.target)


def as_stored(weight: Weight) -> Weight:
    return replace(weight, offset=0.0, factor=1.0)


def arrays_by_role(module: ModuleTensors, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {
        role: info.view.of(arrays[info.name]) if info.view else arrays[info.name]
        for role, info in module.tensors.items()
    }


def unstacked(module: ModuleTensors, a: Array, b: Array) -> Iterator[tuple[str, ModuleDelta]]:
    """Split stacked experts. PEFT orders A's rows by expert, and B's columns by rank."""
    experts, rank = module.target.experts, module.rank
    a = a.reshape(len(experts), rank, -1)
    if module.is_grouped:
        b = b.reshape(-1, len(experts), rank).transpose(1, 0, 2)
    else:
        b = b.reshape(-1, rank, len(experts)).transpose(2, 0, 1)
    if module.is_swapped:
        a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
    if module.target.interleaved:
        b = b.reshape(len(experts), -1, len(experts[0]), rank).swapaxes(1, 2)
    a = np.ascontiguousarray(a)
    b = np.ascontiguousarray(b).reshape(len(experts), len(experts[0]), -1, rank)
    for index, names in enumerate(experts):
        for part, name in enumerate(names):
            yield name, ModuleDelta(a[index], b[index, part], module.scale)


def _placed(module: ModuleTensors, place: Place, given: Mapping[str, Array]) -> tuple[Array, Array]:
    """A part's A and B for the whole layer. Each part has its own scale, so B takes it."""
    b = np.zeros((place.num_outputs, module.rank), np.float32)
    b[np.asarray(place.rows)] = module.scale * floats(given["b"])
    return floats(given["a"]), b


def _norm(module: ModuleTensors, given: Mapping[str, Array], read: Read) -> ModuleDelta:
    own = module.target.weight
    gain = (floats(given["weight"]) + own.offset) * own.factor if "weight" in given else None
    return ModuleDelta(gain=gain, bias=_bias(module, given, read))


def _matrix(module: ModuleTensors, given: Mapping[str, Array], read: Read) -> ModuleDelta:
    target, length = module.target, module.shape[0]
    a, b = map(given.get, module.lora_roles)
    vector = floats(given["ia3"]).reshape(-1) if "ia3" in given else None
    rows, input_gain = changed_rows(module, given, read), None
    gain = _dora_gain(module, given, rows, read) if "magnitude" in given else None
    if module.scales_input and target.shares_input and vector is not None:
        rows, vector = _folded(module, rows, vector, read), None
    bias = _bias(module, given, read)
    if module.scales_input:
        input_gain = vector
    elif vector is not None:
        gain = vector
        if target.bias:  # IA3 scales the bias too.
            own = floats(read(target.bias))
            bias = (own if bias is None else own + bias) * gain - own
    delta = ModuleDelta(a, b, module.scale, rows, gain, bias, input_gain)
    return _padded(delta, module) if length < target.weight.shape[0] else delta


def _bias(module: ModuleTensors, given: Mapping[str, Array], read: Read) -> Array | None:
    bias = module.scale * floats(given["b_bias"]) if "b_bias" in given else None
    if "bias" in given and module.target.bias:
        difference = floats(given["bias"]) - floats(read(module.target.bias))
        return difference if bias is None else bias + difference
    return bias


def _folded(module: ModuleTensors, rows: Rows | None, vector: Array, read: Read) -> Rows:
    """IA3's scaling of the inputs, as a change to every row."""
    difference = np.empty(module.shape, np.float32)
    for span, base, trained in trained_parts(module, rows, read):
        difference[span] = trained * vector - base
    return Rows(np.arange(len(difference), dtype=np.int32), difference)


def _dora_gain(
    module: ModuleTensors, given: Mapping[str, Array], rows: Rows | None, read: Read
) -> Array:
    """As in PEFT, the norms over a quantized base are those of its dequantized weight."""
    (a, b), scale = (given[role] for role in module.lora_roles), module.scale
    parts = trained_parts(module, rows, read)
    with np.errstate(all="ignore"):
        if module.target.kind == "table":
            shares = (row_norms(w.T, a[:, span], b, scale) for span, _, w in parts)
            norms = reduce(np.hypot, shares)
        else:
            norms = np.concatenate([row_norms(w, a, b[span], scale) for span, _, w in parts])
        gain: Array = floats(given["magnitude"]) / norms
    if not np.isfinite(gain + norms).all():
        raise AdapterError(
            f"{module.tensors['magnitude'].name} is divided by a norm that is zero or overflows, "
            "so the answers would be NaN; leave that module out of DoRA's targets"
        )
    return gain


def _padded(delta: ModuleDelta, module: ModuleTensors) -> ModuleDelta:
    """Pad with zeros for the base's tokens that a smaller vocabulary leaves out."""
    extra = 0, module.target.weight.shape[0] - module.shape[0]

    def pad(array: Array | None, *widths: tuple[int, int]) -> Array | None:
        return None if array is None else np.pad(array, widths)

    if module.target.kind == "table":
        return delta._replace(a=pad(delta.a, (0, 0), extra))
    return delta._replace(
        b=pad(delta.b, extra, (0, 0)), gain=pad(delta.gain, extra), bias=pad(delta.bias, extra)
    )
