"""The CUDA back end as a target: on a GPU if there is one, else with its kernels interpreted."""

from dataclasses import replace
from functools import cache, partial, wraps

import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.cuda.kernels import attention, card, lora, prompts, recurrent
from multigraft.backends.cuda.model import CudaModel
from tests.backends.rig import Target

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter gets bfloat16 wrong, and a T4 or V100 has none.
DTYPES = ["float32", "float16", *["bfloat16"] * (HAS_GPU and not card.is_before_ampere(PLACE))]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@cache
def _called_in_kernel(function):
    interpreter._patch_lang(function.fn)
    return function.rewrite()


# The interpreter spends half its time on two things that have no effect. It works out overflow
# checks that only its debug mode reads, and it patches the language again at every inner call.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=False)
interpreter.InterpretedFunction.__call__ = lambda f, *a, **k: _called_in_kernel(f)(*a, **k)


def _remembered(function, key_of):
    results = {}

    def remembered(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return remembered


def _remember_types():
    """Much of the interpreter's other time goes to describing the same few types again."""
    init_tensor, init_type = tl.tensor.__init__, tl.block_type.__init__

    def fields(init, blank, *arguments):
        init(blank, *arguments)
        return {**vars(blank)}

    of_tensor = _remembered(partial(fields, init_tensor), lambda _, __, kind: kind.name)
    of_type = _remembered(partial(fields, init_type), lambda _, kind, shape: (kind.name, *shape))
    tl.tensor.__init__ = lambda x, handle, type: vars(x).update(
        of_tensor(x, None, type), handle=handle
    )
    tl.block_type.__init__ = lambda x, element, shape: vars(x).update(of_type(x, element, shape))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)


def _with_little_padding(half):
    """Each program of padding takes the interpreter a millisecond, so one tile stands for all."""

    def cut(table, fields):
        count = int(table[1 :: fields.value].count_nonzero())
        return table[: (count + 1) * fields.value]

    @wraps(half)
    def run(model, metadata, *rest):
        def trimmed(launches, fields):
            return [
                each._replace(table=cut(each.table, fields)) if "table" in each._fields else each
                for each in launches
            ]

        tiles = {k: trimmed(own, attention.TILE_FIELDS) for k, own in metadata.attention.items()}
        mapping = metadata.lora._replace(tiles=trimmed(metadata.lora.tiles, lora.TILE_FIELDS))
        if state := metadata.state:
            last = max(state.sequences.nonzero().ravel().tolist(), default=0)
            fields = recurrent.SEQUENCE_FIELDS.value
            state = state._replace(sequences=state.sequences[: (last // fields + 2) * fields])
        return half(model, metadata._replace(attention=tiles, lora=mapping, state=state), *rest)

    return run


if not HAS_GPU:
    _remember_types()
    CudaModel.body, CudaModel.head = map(_with_little_padding, (CudaModel.body, CudaModel.head))


def stand_in_for_t4(monkeypatch):
    """Take its tiles, and SDPA for prompts as short as the tests' own."""
    monkeypatch.setattr(card, "capability", lambda _: (7, 5))
    monkeypatch.setattr(prompts, "LEAST_TOKENS", 17)
    monkeypatch.setattr(prompts, "_QUERIES", 20)


def cuda_target(dtype):
    return Target(
        partial(CudaBackend, torch_device=PLACE), dtype, rounds_activations=dtype != "float32"
    )
