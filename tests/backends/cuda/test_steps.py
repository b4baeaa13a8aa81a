"""What only the CUDA back end does: graphs, memory and failures."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import prompts
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.backends.interface import DeviceLostError, ModuleDelta, SampleSpec, Sampling
from multigraft.errors import EngineClosedError, ModelError
from multigraft.model.ops import Routing
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import DTYPES, PLACE, cuda_target, needs_gpu
from tests.backends.forking import run_in_fork
from tests.backends.programs import (
    LLAMA,
    VOCAB_SIZE,
    random_adapter,
    random_weight,
    rotary,
)
from tests.backends.rig import Rig, assert_close
from tests.backends.test_conformance_drafts import verify

EXACT, TOLERANCE = cuda_target("float32"), 5e-5
ONE_LAYER = build_program(replace(programs._LLAMA, layers=programs._LLAMA.layers[:1]))
RECURRENT = build_program(programs._with_layers((programs._DELTA_NET,)))
SCORED = SampleSpec(Sampling(), VOCAB_SIZE, num_logprobs=VOCAB_SIZE)


def started(rig, length, *adapters):
    """A sequence with blocks to grow into, and all but its last token in the cache."""
    sequence = rig.sequence(length + 16, *adapters)[:length]
    rig.backend.run([rig.seq_input(sequence[:-1])])
    return sequence[length - 1 :]


def decode(rig, sequences, **fields):
    """Check one step, and return the sequences with the tokens that it sampled."""
    batch = [rig.seq_input(s, sample_specs=[SCORED], key=s.tokens[0], **fields) for s in sequences]
    following = []
    for each, output in zip(sequences, rig.backend.run(batch), strict=True):
        if not output.deferred:
            assert_close(rig.logits_of(output), rig.expected(each)[-1:], TOLERANCE)
            each = replace(each, tokens=[*each.tokens, *output.tokens], start=len(each.tokens))
        following.append(each)
    return following


def watch_halves(monkeypatch):
    """A list that gets the bucket's rows for each half of a pass, or 0 if it is in no graph."""
    sizes, run = [], Forward._run

    def watched(forward, half, tables, function):
        sizes.append(tables.bucket.rows)
        run(forward, half, tables, function)

    monkeypatch.setattr(Forward, "_run", watched)
    return sizes


def test_one_graph_serves_mixed_steps_of_any_layout(monkeypatch):
    monkeypatch.setattr(prompts, "LEAST_TOKENS", 1000)  # A T4 would run these steps eagerly.
    sizes, rig = watch_halves(monkeypatch), Rig(EXACT, ONE_LAYER)
    first, second = (random_adapter(ONE_LAYER, {"v": 3, "head": 20}, seed) for seed in (1, 2))
    a, b, c, d = (rig.sequence(*s) for s in ([90, first], [30, second], [80], [3, second, first]))
    # The first step has a long LoRA tile, and none may be left of it in the second.
    for step in ([a[:89], b[:2], c[:1], d[:2]], [d[2:], c[1:], b[2:], a[89:]]):
        decode(rig, step)
    assert (sizes, len(rig.backend._forward._replays)) == ([128, 4] * 2, 2)


def test_each_half_without_a_graph_is_one_that_the_docs_list(monkeypatch):
    monkeypatch.setattr("multigraft.backends.cuda.steps.buckets._LONG_SIZES", (32,))
    sizes, rig = watch_halves(monkeypatch), Rig(EXACT, ONE_LAYER)
    gain = {"0.down": ModuleDelta(input_gain=np.full(programs._MLP.inner_size, 2, np.float32))}
    small = random_adapter(ONE_LAYER, {"v": 1})
    for sequence in (rig.sequence(33), rig.sequence(1, gain), rig.sequence(1, *[small] * 5)):
        decode(rig, [sequence])
    assert sizes == [0, 1, 0, 0, 0, 0]


def test_tables_of_the_largest_head_lie_where_its_graph_reads_them(monkeypatch):
    rig = Rig(EXACT, ONE_LAYER, max_num_seqs=2**15, max_num_batched_tokens=2**15)
    forward, buckets = rig.backend._forward, rig.backend._buckets
    inputs, _ = forward.reader.read([rig.scoring(rig.sequence(2, random_adapter(ONE_LAYER, 1)))])
    monkeypatch.setattr(Forward, "_run", lambda *_: None)
    monkeypatch.setattr(Device, "tensor", lambda *_: pytest.fail("a table got a tensor of its own"))
    forward.launch(inputs, buckets=(buckets.body[-1], buckets.head[-1]))


def test_draft_with_state_replays_a_graph_and_survives_halving(monkeypatch):
    sizes = watch_halves(monkeypatch)
    rig = Rig(EXACT, RECURRENT, max_num_seqs=2, spec_method="ngram")
    sequence = rig.sequence(8)
    verify(rig, sequence[:3], rig.sequence(1))
    assert sizes == [4, 4]
    cramp(monkeypatch, 2)
    verify(rig, sequence[2:7], num_targets=1)
    verify(rig, sequence[4:5])


def test_enforce_eager_uses_no_graph(monkeypatch):
    monkeypatch.delattr(Device, "capture")
    rig = Rig(EXACT, ONE_LAYER, enforce_eager=True)
    decode(rig, [started(rig, 3)])
    assert not rig.backend.runs_ahead


def test_large_states_are_split():
    mixer = replace(programs._DELTA_NET, key_size=100, value_size=20, num_key_heads=1)
    rig = Rig(EXACT, build_program(programs._with_layers((replace(mixer, num_value_heads=3),))))
    sequence = rig.sequence(4)
    rig.check(sequence[:3], tolerance=TOLERANCE)
    rig.check(sequence[3:], tolerance=TOLERANCE)


def test_token_past_a_shorter_second_embedding_gets_zeros_from_it():
    inputs = replace(programs._INPUTS, vocab_size=50)
    gate = replace(programs._GEMMA4.layers[0][2], inputs=inputs)
    spec = programs._with_layers((programs._CONV, gate), before_layers=(inputs,))
    rig = Rig(EXACT, build_program(spec))
    rig.check(rig.sequence([49, 50, 100]), tolerance=TOLERANCE)


def cramp(monkeypatch, max_rows):
    launch = Forward.launch

    def cramped(forward, batch, *rest):
        launched = launch(forward, batch, *rest)  # The failure comes after the cache was written.
        if len(launched.finite) > max_rows:
            raise torch.OutOfMemoryError
        return launched

    monkeypatch.setattr(Forward, "launch", cramped)


def test_step_that_runs_out_of_memory_is_shrunk(monkeypatch):
    rig = Rig(EXACT, ONE_LAYER)
    cramp(monkeypatch, 8)
    long, short = rig.sequence(27), rig.sequence(3)
    batch = [rig.scoring(long, 15)._replace(sample_specs=[SCORED]), rig.scoring(short)]
    for output, sequence in zip(rig.backend.run(batch), (long, short), strict=True):
        assert_close(rig.logits_of(output), rig.expected(sequence)[-16:], TOLERANCE)


def test_hidden_states_keep_the_bodys_graph_and_never_pass_the_lm_head(monkeypatch):
    sizes, rig = watch_halves(monkeypatch), Rig(EXACT, ONE_LAYER)
    num_rows, gemm = [], Device.gemm_float32
    monkeypatch.setattr(Device, "gemm_float32", lambda *a: num_rows.append(len(a[1])) or gemm(*a))
    pooled = rig.seq_input(rig.sequence(7), num_hidden=7)
    rig.backend.run([pooled])
    assert (sizes, num_rows) == ([8], [])
    rig.backend.run([pooled, rig.seq_input(rig.sequence(1), sample_specs=[SCORED])])
    assert (sizes, num_rows) == ([8, 8, 1], [1])


def test_hidden_states_survive_halving(monkeypatch):
    rig = Rig(EXACT, RECURRENT)
    cramp(monkeypatch, 3)
    sequence = rig.sequence(9)
    [output] = rig.backend.run([rig.seq_input(sequence, num_hidden=6)])
    rig.check_hidden(output, sequence, 6, TOLERANCE)


def test_halves_of_a_sequence_carry_its_state_and_keep_every_snapshot(monkeypatch):
    rig = Rig(EXACT, RECURRENT)
    sequence = rig.sequence(20)
    rig.check(sequence[:3], tolerance=TOLERANCE)
    slots = {3: sequence.slots[3]} | {at: rig.slot() for at in (6, 11, 19)}
    seq_input = rig.scoring(sequence[3:19], 10)._replace(state_writes=[*slots.items()][1:])
    with monkeypatch.context() as patch:
        cramp(patch, 2)  # Three halvings take all the scratch slots.
        [output] = rig.backend.run([seq_input])
    assert_close(rig.logits_of(output), rig.expected(sequence[9:19]), TOLERANCE)
    forks = (replace(sequence, slots={at: slot})[at : at + 1] for at, slot in slots.items())
    rig.check(*forks, tolerance=TOLERANCE)


def test_graph_with_state_writes_only_its_slots_and_is_never_launched_ahead(monkeypatch):
    sizes = watch_halves(monkeypatch)
    rig = Rig(EXACT, RECURRENT)
    states = rig.backend._forward._cache.values()
    for state in states:
        state.normal_()
    sequences = [started(rig, length) for length in (2, 3, 4, 5)]
    sizes.clear()
    for count in (4, 3, 3, 3):  # The graph of four rows then has one of padding.
        before = [state.clone() for state in states]
        sequences = decode(rig, sequences[:count])
        written = sorted(each.slots[each.start] for each in sequences)
        for old, new in zip(before, states, strict=True):
            assert (old != new).any(1).nonzero().ravel().tolist() == written
    assert (sizes, rig.backend.runs_ahead) == ([4] * 8, False)


def test_warm_up_and_trial_step_run_with_state_and_two_tables(monkeypatch):
    monkeypatch.setattr(Device, "peak_bytes", lambda _, function: [function(), 0][1])
    monkeypatch.setattr(Device, "memory", lambda _: (2**22, 2**22))
    layers = (programs._CONV,), (programs._ATTENTION,), (replace(programs._ATTENTION, window=5),)
    program = build_program(programs._with_layers(*layers))
    options = {"max_num_batched_tokens": 2, "enforce_eager": True, "kv_cache_memory_bytes": None}
    rig = Rig(EXACT, program, **options)
    rig.backend.warm_up()
    rig.check(rig.sequence(2), tolerance=TOLERANCE)


@needs_gpu
def test_step_is_shrunk_when_the_allocator_really_refuses():
    wide = programs._with_layers((programs._ATTENTION, replace(programs._MLP, inner_size=2**16)))
    rig = Rig(EXACT, build_program(wide))
    sequence = rig.sequence(512)  # whose MLP takes 384 MiB
    rig.logits(sequence[:2])
    torch.cuda.empty_cache()
    room, total = torch.cuda.memory_reserved() + (256 << 20), torch.cuda.mem_get_info()[1]
    refusals = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(room / total)
    try:
        rig.check(sequence, tolerance=TOLERANCE)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > refusals


def test_failed_step_means_a_lost_device_only_if_the_device_stays_broken(monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    rig = Rig(EXACT, ONE_LAYER)
    monkeypatch.setattr(Forward, "launch", fail)
    with pytest.raises(RuntimeError):
        rig.logits(rig.sequence(2))
    monkeypatch.setattr(Device, "check", fail)
    with pytest.raises(DeviceLostError, match="illegal memory access"):
        rig.logits(rig.sequence(2))


def test_cache_takes_what_the_trial_step_and_the_adapters_leave(monkeypatch):
    monkeypatch.setattr(Device, "memory", lambda _: (90_000_000, 100_000_000))
    monkeypatch.setattr(Device, "peak_bytes", lambda *_: 7_000_000)

    def build(share):
        options = {"dtype": "float16", "adapter_memory_bytes": 3_000_000, "enforce_eager": True}
        config = EngineConfig(gpu_memory_utilization=share, **options)
        return CudaBackend(LLAMA, random_weight, config, 64, PLACE)

    block_bytes = 16 * 2 * 2 * 40 * 2
    assert build(0.5).cache_size.num_blocks == (40_000_000 // block_bytes,)
    assert build(1.0).cache_size.num_blocks == (80_000_000 // block_bytes,)  # all that is free
    with pytest.raises(ModelError, match="gpu_memory_utilization"):
        build(0.1)


def test_forked_child_is_told_what_to_do(monkeypatch):
    rig = Rig(EXACT, ONE_LAYER)
    monkeypatch.setattr(rig.backend, "_device", SimpleNamespace(is_gpu=True))
    rig.backend.after_fork()  # The process that made the back end may go on.

    def in_child():
        with pytest.raises(EngineClosedError, match="spawn"):
            rig.backend.after_fork()

    run_in_fork(in_child)


_WIDE = replace(programs._ATTENTION, num_heads=8, head_size=128, scale=0.1, rotary=rotary(64))
FULL_SIZED = {
    "dense": (_WIDE, replace(programs._MLP, inner_size=2816)),
    "experts": (_WIDE, replace(programs._EXPERTS, routing=Routing(5), inner_size=320)),
    "wide heads": (replace(_WIDE, head_size=512, scale=0.05),),
    "delta rule": (replace(programs._DELTA_NET, key_size=128, value_size=128),),
    "scan": (replace(programs._NEMOTRON.layers[0][0], state_size=128, head_size=64),),
}


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", FULL_SIZED)
def test_shapes_that_fill_the_kernels_tiles(dtype, layer):
    program = build_program(programs._with_layers(*[FULL_SIZED[layer]] * 2, hidden_size=1024))
    rig = Rig(cuda_target(dtype), program)
    tolerance = {"float32": 2e-4, "float16": 0.02, "bfloat16": 0.1}[dtype]
    adapters = [[random_adapter(program, rank, rank)] for rank in (16, 72)] + [[]]
    sequences = [rig.sequence(n, *own) for n, own in zip((500, 12, 90), adapters, strict=True)]
    expected = [rig.expected(sequence) for sequence in sequences]
    for start, stop in ((0, -2), (-2, -1), (-1, None)):
        spans = [slice(start % len(each.tokens), stop) for each in sequences]
        found = rig.logits(*(each[span] for each, span in zip(sequences, spans, strict=True)))
        for logits, wanted, span in zip(found, expected, spans, strict=True):
            assert_close(logits, wanted[span], tolerance)
