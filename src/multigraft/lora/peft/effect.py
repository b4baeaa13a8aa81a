"""Find out whether an adapter's tensors change the model at all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from multigraft.backends.interface import ModuleDelta
from multigraft.lora.peft.deltas import arrays_by_role, as_stored, unstacked
from multigraft.lora.peft.modules import ModuleTensors
from multigraft.lora.peft.rows import Array, Read, floats
from multigraft.model.quantized.tensor import partial_reads

_NEGLIGIBLE = 1e-9  # added to a layer's output, where float32's rounding is far larger
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2**-7, 1e-7  # A trainer may hold the base in 16 bits.


def why_no_effect(
    plain: Iterable[ModuleDelta],
    modules: Sequence[ModuleTensors],
    arrays: Mapping[str, Array],
    read: Read,
) -> str | None:
    """None if the tensors have an effect. The base is read only if every B A is zero."""
    causes = set()
    for delta in chain(plain, _lora_deltas(modules, arrays)):
        if not (cause := _why_zero(delta)):
            return None
        causes.add(cause)
    for module in modules:
        if module.shape != module.target.weight.shape:
            return None
        for role, array in arrays_by_role(module, arrays).items():
            if role in module.lora_roles:
                continue
            if not _is_initial(module, role, array, read):
                return None
            causes.add(
                "its IA3 vectors are all ones"
                if role == "ia3"
                else "its tensors other than A and B have the base's values, up to rounding"
            )
    return ", and ".join(sorted(causes))


def _lora_deltas(
    modules: Sequence[ModuleTensors], arrays: Mapping[str, Array]
) -> Iterator[ModuleDelta]:
    for module in modules:
        if module.rank:
            a, b = map(arrays_by_role(module, arrays).__getitem__, module.lora_roles)
            if module.target.kind == "stack":
                yield from (delta for _, delta in unstacked(module, a, b))
            else:
                yield ModuleDelta(a, b, module.scale)


def _why_zero(delta: ModuleDelta) -> str | None:
    a, b, scale, *_ = delta
    assert a is not None and b is not None
    if not (a.any() and b.any()):
        return "A or B is all zero, as it is before training"
    if not scale:
        return "lora_alpha or alpha_pattern is 0"
    probe = np.random.default_rng(0).standard_normal(a.shape[1])
    largest = np.abs(scale * (b.astype(np.float64) @ (a.astype(np.float64) @ probe))).max()
    return None if largest > _NEGLIGIBLE else "the scaled product of B and A is zero or next to it"


@partial_reads()
def _is_initial(module: ModuleTensors, role: str, array: Array, read: Read) -> bool:
    target = module.target
    if target.kind == "parameter":  # A copy with other values has been refused.
        return True
    if role == "ia3":
        return bool((array == 1).all())
    if role == "b_bias":
        return not (module.scale and array.any())
    weight = target.bias if role == "bias" and target.bias else as_stored(target.weight)
    parts = ((part.rows or range(weight.shape[0]), floats(read(part))) for part in weight.parts())
    if role == "magnitude":
        norms = [np.linalg.norm(base, axis=int(target.kind != "table")) for _, base in parts]
        return _is_close(
            array, np.hypot.reduce(norms) if target.kind == "table" else np.hstack(norms)
        )
    array = array.T if role == "weight" and weight.transposed else array
    held = np.array(module.tokens) if role == "tokens" else np.arange(len(array))
    for rows, base in parts:
        is_here = (rows.start <= held) & (held < rows.stop)
        if not _is_close(array[is_here], base[held[is_here] - rows.start]):
            return False
    return True


def _is_close(array: Array, base: Array) -> bool:
    return np.allclose(floats(array), base, _RELATIVE_ERROR, _ABSOLUTE_ERROR)
