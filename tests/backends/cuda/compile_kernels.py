"""Compile kernels for a GPU that is not there: python -m ... CAPABILITY DTYPE

Prints, as JSON, what each launch would take. Launches are grouped by what made them.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.cuda.kernels import attention, card, lora, rows, sampling
from multigraft.backends.interface import ModuleDelta, SampleSpec, Sampling, SequenceInput
from multigraft.model.operands import Buffer
from multigraft.model.ops import Attend, ClampedSwiglu, Rope, Routing
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.launch_quantized import launch_quantized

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
    *((replace(_MAMBA, state_size=size, head_size=64),) for size in (128, 256)),
    hidden_size=1024,
    vocab_size=10000,
)


def run_steps(spec, adapted, dtype):
    program = build_program(spec)
    config = EngineConfig(dtype=dtype, kv_cache_memory_bytes=2**25, enforce_eager=True)
    backend = CudaBackend(program, lambda w: np.zeros(w.shape), config, 256, torch.device("cpu"))
    adapter = backend.prepare_adapter({"head": ModuleDelta(bias=np.zeros(spec.vocab_size))})
    sample_spec = SampleSpec(Sampling(logit_bias=((0, 1.0),)), spec.vocab_size)
    blocks = [range(8)] * len(backend.cache_size.num_blocks)
    for length, count in (1, 1), (128, 3):  # Recurrent layers take chunks only in a large step.
        one = SequenceInput([0] * length, 0, blocks, [(adapter, 1.0)] * adapted, [sample_spec])
        backend.run([one] * count)


def integers(count):
    return torch.empty(count, dtype=torch.int32)


def attend(dtype, heads, kv_heads, size, **options):
    """Decode, and then prefill."""
    qkv, dst = Buffer("qkv", (heads + 2 * kv_heads) * size), Buffer("dst", heads * size)
    op = Attend(qkv, dst, 0, heads, kv_heads, size, 0.1, **options)
    tensors = [torch.empty(1, 1, 16, dtype=dtype)] * 3
    for shape in attention.shapes(heads // kv_heads, size, dtype, torch.device("cpu")):
        tiles = attention.AttentionTiles(
            integers(attention.TILE_FIELDS.value), shape, 0, integers(1)
        )
        attention.attend(op, *tensors, integers(1), None, None, tiles)


def adapt(dtype, inputs, widths, output_dtype=None, num_tiles=256):
    """Shrink and expand in short tiles, and then in long ones."""
    x, modules = torch.empty(1, inputs, dtype=dtype), lora.LoraModules(0, widths)
    y, table = torch.empty(1, sum(widths), dtype=output_dtype or dtype), integers(4 * num_tiles)
    for shape in lora.SHAPES:
        tiles = lora.LoraTiles(table, shape, table, table, 256)
        shrunk = lora.new_shrunk(x, modules, tiles, None)
        lora.shrink(x, shrunk, modules, tiles, None, 132)
        lora.expand(shrunk, y, dtype, modules, tiles, None)


def encode(dtype):
    """Only RoPE in sections is a kernel that no decoder has."""
    qkv, angles = Buffer("qkv", 3 * 16 * 72), Buffer("angles", 72)
    tensors = torch.empty(1, qkv.width, dtype=dtype), torch.empty(1, angles.width)
    rows.rotate(Rope(qkv, angles, 32, 72, num_sections=2), *tensors)


def sample(vocab_size):
    sampling.sample(*[torch.empty(1, vocab_size)] * 2, integers(8), integers(1))


def cases(name):
    dtype = getattr(torch, name)
    return {
        "llama attention": lambda: attend(dtype, 32, 8, 128),
        "llama qkv": lambda: adapt(dtype, 4096, (4096, 1024, 1024)),
        "llama down": lambda: adapt(dtype, 14336, (4096,)),
        "llama head": lambda: adapt(dtype, 4096, (128256,), torch.float32),
        "llama head, padded": lambda: adapt(dtype, 4096, (128256,), torch.float32, 4096),
        "llama sampling": lambda: sample(128256),
        "qwen attention": lambda: attend(dtype, 14, 2, 64),
        "gemma attention": lambda: attend(dtype, 8, 4, 256, window=1024, is_bidirectional=True),
        "gemma 27b attention": lambda: attend(dtype, 32, 16, 128, is_bidirectional=True),
        "tower": lambda: encode(dtype),
        "features": lambda: run_steps(SPEC, True, name),
        "mixers": lambda: run_steps(MIXERS, False, name),
        "quantized": lambda: launch_quantized(dtype),
    }


@cache
def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    ir = kernel.asm["ttgir"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),  # where registers are spilled
        "barriers": kernel.asm["ptx"].count("bar.sync"),
        "buffers": re.findall(r"ttg\.local_alloc .*?memdesc<(\w+)", ir),
    }


def main(capability, dtype):
    card.INTERPRETED = divmod(capability, 10)
    launches, compile_only = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def run(function, *args, grid, warmup, **kwargs):
        kernel = compile_only(function, *args, grid=grid, warmup=True, **kwargs)
        launches.append(describe(kernel) | {"programs": int(np.prod(grid))})

    triton.JITFunction.run = run
    found = {}
    for name, launch in cases(dtype).items():
        launches.clear()
        launch()
        found[name] = launches.copy()
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
