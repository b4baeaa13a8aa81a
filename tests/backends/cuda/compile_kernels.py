"""Compile, without a GPU, every kernel that a few steps launch: python -m ... CAPABILITY

Prints, as JSON, each kernel's greatest use of shared memory.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.interface import ModuleDelta, SampleSpec, Sampling, SequenceInput
from multigraft.model.ops import ClampedSwiglu, Routing
from multigraft.model.program import build_program
from tests.backends import programs

# Every feature, with heads and GEMMs large enough for the full tiles.
_ATTENTION = replace(
    programs._ATTENTION,
    num_heads=8,
    head_size=128,
    rotary=programs.rotary(48),
    window=100,
    soft_cap=30.0,
    slopes=(0.5,) * 8,
    sinks="{}.sinks",
)
_EXPERTS = replace(
    programs._EXPERTS,
    inner_size=1024,
    num_experts=6,
    routing=Routing(2, sigmoid=True, num_groups=3, top_groups=2),
    choice_bias="{}.choice_bias",
    expert_scales="{}.expert_scales",
    biased=True,
    activation=ClampedSwiglu(1.702, 7.0),
)
_PLAIN = replace(programs._ATTENTION, rotary=None, num_heads=16)
[[_MAMBA], *_] = programs._NEMOTRON.layers
SPEC = programs._with_layers((_ATTENTION, _EXPERTS), hidden_size=1024, vocab_size=10000)
# The largest heads and states of real models. Adapters would only add to the time to compile.
MIXERS = programs._with_layers(
    (replace(_PLAIN, head_size=256),),
    (replace(_PLAIN, head_size=512, num_kv_heads=1),),
    (replace(programs._DELTA_NET, key_size=128, value_size=128),),
    (replace(_MAMBA, state_size=128, head_size=64),),
    hidden_size=1024,
    vocab_size=10000,
)


def run_steps(spec, adapted, dtype="bfloat16"):
    program = build_program(spec)
    config = EngineConfig(dtype=dtype, kv_cache_memory_bytes=2**25, enforce_eager=True)
    backend = CudaBackend(program, lambda w: np.zeros(w.shape), config, 256, torch.device("cpu"))
    adapter = backend.prepare_adapter({"head": ModuleDelta(bias=np.zeros(spec.vocab_size))})
    sample_spec = SampleSpec(Sampling(logit_bias=((0, 1.0),)), spec.vocab_size)
    blocks = [range(8)] * len(backend.cache_size.num_blocks)
    for length in (1, 128):
        backend.run(
            [SequenceInput([0] * length, 0, blocks, [(adapter, 1.0)] * adapted, [sample_spec])]
        )


def main(capability):
    shared, compile_only = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def run(function, *args, grid, warmup, **kwargs):
        kernel = compile_only(function, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    triton.JITFunction.run = run
    run_steps(SPEC, adapted=True)
    run_steps(MIXERS, adapted=False)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
