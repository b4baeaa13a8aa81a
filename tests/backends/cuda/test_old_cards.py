"""T4 and V100: float16, prompts through SDPA, and builds of PyTorch that lack a card."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda import start
from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.cuda.kernels import card, prompts
from multigraft.backends.interface import ModuleDelta
from multigraft.errors import AdapterError, InvalidRequestError, ModelError
from multigraft.model.program import build_program, weights
from tests.backends import programs
from tests.backends.cuda.targets import PLACE, cuda_target, stand_in_for_t4
from tests.backends.programs import random_adapter, random_weight
from tests.backends.rig import Rig

HALF = cuda_target("float16")
GEMMA = build_program(replace(programs._GEMMA, layers=[programs._GEMMA.layers[0][1:]]))


def test_prompts_take_sdpa_beside_decodes_that_take_the_kernel(monkeypatch):
    stand_in_for_t4(monkeypatch)
    taken, attend = [], prompts.attend
    monkeypatch.setattr(
        prompts, "attend", lambda op, *a: taken.append((op.window, a[-1].start)) or attend(op, *a)
    )
    kinds = {}, {"window": 9}, {"window": 12, "soft_cap": 3.0}
    layers = [(replace(programs._ATTENTION, head_size=24, **kind),) for kind in kinds]
    program = build_program(programs._with_layers(*layers))
    rig = Rig(cuda_target("float32"), program)
    for cache in rig.backend._forward._cache.values():
        cache.fill_(np.nan)
    long, short = rig.sequence(46), rig.sequence(2, random_adapter(program, {"v": 3}))
    rig.check(short[:1], long[:27], tolerance=5e-5)
    rig.check(long[27:], short[1:], tolerance=5e-5)
    assert taken == [(0, 0), (9, 0), (0, 27), (9, 27)]


@pytest.mark.parametrize(("capability", "graphs", "rows"), [((7, 5), 70, 512), ((8, 0), 110, 4096)])
def test_graphs_are_as_many_and_as_large_as_the_docs_say(monkeypatch, capability, graphs, rows):
    monkeypatch.setattr(card, "capability", lambda _: capability)
    config = EngineConfig(dtype="float16", kv_cache_memory_bytes=2**20)
    buckets = CudaBackend(GEMMA, random_weight, config, 64, PLACE)._buckets
    assert 2 * len(buckets.body + buckets.head) == graphs  # with adapters and without
    assert [buckets.for_body(count, 1).rows for count in (rows, rows + 1)] == [rows, 0]


def test_auto_is_float16_and_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(card, "capability", lambda _: (7, 0))
    config = EngineConfig(kv_cache_memory_bytes=2**20, enforce_eager=True)
    assert start.start(GEMMA, random_weight, config, 64, {})._device.dtype == torch.float16
    with pytest.raises(InvalidRequestError, match="'bfloat16'; expected 'auto', 'float16' or"):
        start.start(GEMMA, random_weight, replace(config, dtype="bfloat16"), 64, {})


def test_residual_may_pass_the_range_of_float16():
    """As in Gemma 3, whose norms after each block have weights in the thousands."""
    [norm] = [each for each in weights(GEMMA) if "after_mlp" in each.name]
    rig = Rig(HALF, GEMMA, {norm.name: 3e5 * random_weight(norm)})
    rig.check(rig.sequence(3), tolerance=0.02)


def test_activation_that_overflows_fails_its_sequence_alone():
    rig, large = Rig(HALF, GEMMA), np.full(107, 1e6, np.float32)
    sequences = rig.sequence(2, {"0.up": ModuleDelta(gain=large)}), rig.sequence(2)
    overflowed, other = rig.backend.run([*map(rig.scoring, sequences)])
    assert other.finite and not overflowed.finite


def test_weights_that_overflow_are_refused_by_name():
    rig, head = Rig(HALF, GEMMA), GEMMA[-1].parts[0].weight
    delta = ModuleDelta(np.ones((1, 72), np.float32), np.full((101, 1), -7e4, np.float32))
    with pytest.raises(AdapterError, match=r"head has values beyond.*dtype='float32'"):
        rig.backend.prepare_adapter({"head": delta})
    values = random_weight(head)
    values[3, 4] = 7e4
    with pytest.raises(ModelError, match=f"{head.name} has values beyond"):
        Rig(HALF, GEMMA, {head.name: values})


CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_90a sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("capability", "build", "advice"),
    [
        ((7, 0), CUDA_12_6, None),
        ((7, 0), CUDA_13, "install its build for CUDA 12.6"),
        ((7, 5), CUDA_13, None),
        ((8, 9), CUDA_13, None),
        ((13, 0), CUDA_13, None),
        ((12, 0), CUDA_12_6, "install its build for CUDA 13.0"),
        ((6, 0), CUDA_12_6, "use a GPU of 7.0 or later"),
    ],
)
def test_card_that_pytorch_lacks(monkeypatch, capability, build, advice):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": True, "current_device": 0, "get_device_name": "card"}
    answers |= {"get_device_capability": capability, "get_arch_list": build.split()}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    found = start.obstacle(1)
    assert advice in found if advice else found is None
