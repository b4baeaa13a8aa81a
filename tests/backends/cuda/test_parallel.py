"""Two ranks against one. They talk through gloo unless each has a GPU of its own."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from multigraft.backends.cuda.tp.driver import ParallelBackend
from multigraft.backends.cuda.tp.shard import Shard
from multigraft.backends.interface import DeviceLostError, ModuleDelta, Rows
from multigraft.model import ops
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.recurrent import Mamba2
from multigraft.model.cache import cache_layout
from multigraft.model.program import build_program, projections
from tests.backends import programs
from tests.backends.cuda.targets import PLACE, cuda_target, needs_gpu
from tests.backends.programs import LLAMA, MPT, random_weight, rotary
from tests.backends.rig import Rig, assert_close
from tests.backends.test_conformance_drafts import verify
from tests.backends.test_conformance_features import biases, dora, ia3, noise

TWO_GPUS = torch.cuda.device_count() > 1
PLACES = [torch.device("cuda", i) for i in range(2)] if TWO_GPUS else [PLACE] * 2
EAGER = PLACE.type == "cuda" and not TWO_GPUS  # gloo cannot be captured in a graph

# All that is cut: a fused projection, biases, norms of heads, slopes, an MLP and experts.
_FUSED = replace(
    programs._ATTENTION,
    qkv=("{}.qkv",),
    query_key_norms=programs._HEAD_NORMS,
    scale=0.3,
    rotary=rotary(7),
    slopes=(0.5, 0.4, 0.3, 0.2, 0.1, 0.0),
    qkv_bias=True,
    out_bias=True,
)
PROGRAM = build_program(
    programs._with_layers(
        (_FUSED, replace(programs._MLP, biased=True)),
        (_FUSED, replace(programs._EXPERTS, num_experts=3)),
    )
)

# One of each block of the hybrid programs.
[_MAMBA], _, [_LATENT] = programs._NEMOTRON.layers
HYBRID = build_program(
    programs._with_layers(
        (replace(programs._LOCAL, gate_in_query=True, sinks="{}.sinks"), programs._CONV),
        (replace(programs._GLOBAL, head_gate="{}.head_gate", query_growth=(0.4, 2)), _MAMBA),
        (replace(programs._DELTA_NET, fused_by_head=True), replace(_LATENT, biased=True)),
        (replace(programs._LOCAL, kv_layer=0), programs._GEMMA4.layers[0][2]),
        before_layers=(programs._INPUTS,),
    )
)


def two_ranks(program, _, config, max_model_len):
    return ParallelBackend(program, random_weight, config, max_model_len, PLACES)


def test_two_ranks_answer_as_one_and_a_dead_rank_ends_both():
    target = cuda_target("float32")
    one, two = (
        Rig(each, PROGRAM, enforce_eager=EAGER)
        for each in (target, target._replace(build=two_ranks))
    )
    additive = biases(PROGRAM)
    for name in ("0.qkv", "0.out"):
        inputs = projections(PROGRAM)[name].weight.shape[1]
        rows = Rows(np.int32([1, 65, 70]), noise(0, 3, inputs, size=0.2))
        additive[name] = additive[name]._replace(rows=rows)
    sequences = [one.sequence(5, each) for each in (dora(PROGRAM) | ia3(PROGRAM), additive)]
    sequences.append(one.sequence(20))
    for step in ([each[:-1] for each in sequences], [sequences[2][19:]]):
        for found, expected in zip(two.logits(*step), one.logits(*step), strict=True):
            assert_close(found, expected, 2e-5)
        with pytest.raises(ValueError, match="vocabulary"):
            two.logits(two.sequence([-1]))

    os.kill(two.backend.processes[1].pid, signal.SIGKILL)
    with pytest.raises(DeviceLostError):
        two.logits(sequences[2][19:])
    assert [process.returncode for process in two.backend.processes] == [-signal.SIGKILL] * 2


def test_two_ranks_run_the_hybrid_blocks():
    rig = Rig(cuda_target("float32")._replace(build=two_ranks), HYBRID, enforce_eager=EAGER)
    norm = ModuleDelta(gain=1 + noise(1, _MAMBA.num_heads * _MAMBA.head_size, size=0.3))
    sequence = rig.sequence(7, programs.random_adapter(HYBRID, 2) | {"1.mixer.norm": norm})
    text = rig.sequence(3)
    batch = [rig.seq_input(text, num_hidden=2), rig.scoring(sequence[:5], 2)]
    pooled, output = rig.backend.run(batch)
    rig.check_hidden(pooled, text, 2, 5e-5)
    assert_close(rig.logits_of(output), rig.expected(sequence[3:5]), 5e-5)
    verify(rig, sequence[5:], tolerance=5e-5)

    # The last layer that stores anything gets a NaN in the second rank's heads alone.
    bad = programs.random_adapter(HYBRID, {"in_proj_qkvz": 1})
    bad["2.mixer.in_proj_qkvz"].b[-50] = np.nan
    [output] = rig.backend.run([rig.seq_input(rig.sequence(2, bad))])
    assert not output.finite


@needs_gpu
def test_collectives_are_captured_in_graphs():
    """One rank is enough for that, so one GPU is too."""

    def one_rank(program, _, config, max_model_len):
        return ParallelBackend(program, random_weight, config, max_model_len, [PLACE])

    rig = Rig(cuda_target("float32")._replace(build=one_rank), LLAMA, max_num_seqs=2)
    sequence = rig.sequence(9, programs.random_adapter(LLAMA, 4))
    rig.check(sequence[:8], tolerance=5e-5)
    rig.check(sequence[8:], tolerance=5e-5)
    assert rig.backend.runs_ahead


def test_more_ranks_than_key_heads_share_them():
    whole = projections(LLAMA)["0.k"].weight
    for rank in range(6):
        shard = Shard(LLAMA, random_weight, rank, 6)
        own = shard.read(projections(shard.program)["0.k"].weight)
        np.testing.assert_array_equal(own, np.split(random_weight(whole), 2)[rank // 3])


@pytest.mark.parametrize(("program", "count"), [(LLAMA, 4), (MPT, 3)], ids=["uneven", "one norm"])
def test_attention_that_does_not_split_stays_whole(program, count):
    shard = Shard(program, random_weight, 1, count)
    assert shard.has_whole_heads
    assert cache_layout(shard.program) == cache_layout(program)
    assert len(shard.partial_ops) == 2  # the MLPs


@pytest.mark.parametrize("name", ["QWEN_NEXT", "NEMOTRON", "LFM", "GPT_OSS", "GEMMA4"])
def test_every_mixer_mlp_and_expert_of_a_hybrid_is_split(name):
    program = getattr(programs, name)
    shard = Shard(program, random_weight, 1, 2)
    assert not shard.has_whole_heads
    for index, (own, whole) in enumerate(zip(shard.program, program, strict=True)):
        if whole.state_values or isinstance(whole, ops.Attend | ops.Activate):
            assert own.dst.width == whole.dst.width // 2
        elif isinstance(whole, ops.Experts):
            assert index in shard.partial_ops


@pytest.mark.parametrize(
    "spec",
    [
        programs._with_layers((_MAMBA,)).with_blocks(Mamba2, num_groups=1),
        programs._with_layers(
            (programs._ATTENTION,),
            (replace(programs._LOCAL, window=0, kv_layer=0, whole_norms=True),),
        ),
        programs._with_layers((programs._ATTENTION,)).with_blocks(Attention, num_kv_heads=3),
    ],
    ids=["one norm for all heads", "KV of a whole layer", "uneven groups"],
)
def test_block_that_one_op_or_rank_cannot_split_stays_whole(spec):
    program = build_program(spec)
    for rank in range(2):
        shard = Shard(program, random_weight, rank, 2)
        assert (shard.program, shard.partial_ops, shard.has_whole_heads) == (program, set(), True)
