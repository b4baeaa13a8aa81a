"""Every kernel compiles for each kind of card, and fits its shared memory and registers."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from multigraft.backends.cuda import kernels

SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227}
# The two half types take the same tiles. In float32, the largest heads here do not fit a T4.
TARGETS = [
    *((capability, "float16") for capability in (70, 75, 86)),
    *((capability, "bfloat16") for capability in (80, 89, 90)),
    *((capability, "float32") for capability in (70, 86, 90)),
]


@cache
def compiled(capability, dtype):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.backends.cuda.compile_kernels", str(capability), dtype],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return json.loads(output)


@pytest.mark.parametrize(("capability", "dtype"), TARGETS)
def test_kernels_compile_and_fit(capability, dtype):
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))
    launches = [(case, each) for case, own in compiled(capability, dtype).items() for each in own]
    names = set(re.findall(r"^ +(_[a-z]\w+)\[", sources, re.MULTILINE))
    assert {each["name"] for _, each in launches} == names
    limit = SHARED_KIB[capability] * 1024
    assert not [(case, each) for case, each in launches if each["shared"] > limit]
    if dtype != "float32":  # in which attention's and LoRA's tiles do spill
        assert not [(case, each) for case, each in launches if each["stack"]]


def test_decode_attention_loads_keys_and_values_into_two_buffers():
    decode, _ = compiled(90, "bfloat16")["llama attention"]
    assert decode["buffers"].count("2x32x128xbf16") == 2


def test_expand_sums_its_splits_before_they_reach_shared_memory():
    _, expand, *_ = compiled(90, "bfloat16")["llama qkv"]
    assert sorted(expand["buffers"]) == ["16x16xbf16", "16x256xbf16"]


def test_lora_launches_do_not_grow_with_padding():
    found = compiled(90, "bfloat16")
    for case in ("llama head", "llama head, padded"):
        assert max(each["programs"] for each in found[case]) <= 2048


def test_quantized_decode_loads_codes_and_scales_into_two_buffers():
    decode, *_ = compiled(90, "bfloat16")["quantized"]
    assert decode["buffers"].count("2x64x64xi8") == 1
    assert decode["buffers"].count("2x64x1xi32") == 4  # scales, minimums, and the factors of each
