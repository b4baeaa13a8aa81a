"""The cache sizes itself to the machine, and takes memory only as it is used."""

import gc
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from multigraft.backends.cpu import machine
from multigraft.errors import InvalidRequestError
from tests.engine.rig import Rig, greedy

GIB, CONTEXT = 1 << 30, 128 << 10
TOKEN_BYTES = 2 * 2 * 16 * 128 * 2  # layers, keys and values, heads, their size, bytes
CONTAINERS = {
    "cgroup v1": ("7:memory:/pod/box", "memory/pod/box/memory.limit_in_bytes"),
    "cgroup v2, on a parent": ("0::/pod/box", "pod/memory.max"),
}


@pytest.fixture(scope="module")
def long_model(tiny_model, tmp_path_factory):
    """One full context takes 2 GiB."""
    folder = tmp_path_factory.mktemp("long")
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    config = transformers.AutoConfig.from_pretrained(
        tiny_model, max_position_embeddings=CONTEXT, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return partial(Rig, folder, tokenizer=str(tiny_model), device="cpu")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_of_one_gib(long_model, tmp_path, monkeypatch, container):
    group, limit = CONTAINERS[container]
    for name, text in (("proc/self/cgroup", group), (f"sys/fs/cgroup/{limit}", GIB)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "memory_bytes", partial(machine.memory_bytes, tmp_path))
    with long_model() as rig, rig.held():
        capacity = rig.llm.stats().kv_blocks_total * rig.backend.block_size
        assert GIB / 8 < capacity * TOKEN_BYTES < GIB / 2
        assert capacity * TOKEN_BYTES + rig.backend.adapter_budget_bytes < GIB * 2 / 3
        with pytest.raises(InvalidRequestError, match=f"max_model_len.* {capacity:,} tokens"):
            rig.generate([5] * capacity)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_context_of_128k_commits_pages_as_they_are_used(long_model):
    before, used = resident_bytes(), 2048 * TOKEN_BYTES
    with long_model(kv_cache_memory_bytes=CONTEXT * TOKEN_BYTES) as rig:
        assert rig.llm.engine.max_model_len == CONTEXT
        gc.disable()  # Freeing an earlier test's garbage would hide the growth.
        idle = resident_bytes()
        assert idle - before < GIB / 4
        rig.generate([[first] * 256 for first in range(8)], greedy(1))
        assert used / 2 < resident_bytes() - idle < 4 * used
