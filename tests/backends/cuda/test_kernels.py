"""Paths of the kernels that only large steps take: long rows, split contexts and many tiles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from multigraft.backends.cuda.kernels import attention, lora, sampling
from multigraft.backends.cuda.steps import attention_tiles
from multigraft.backends.interface import SampleSpec, Sampling
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import HAS_GPU, cuda_target
from tests.backends.programs import random_adapter
from tests.backends.rig import Rig
from tests.backends.test_conformance_sampling import check_draws, mask, random_logits

EXACT, TOLERANCE = cuda_target("float32"), 5e-5
SIZE = 2 * sampling._TILE_VALUES + 77


def spec(uniform=0.83, **rules):
    """The processed logprob of its token shows a cut that is out by one logit."""
    return SampleSpec(Sampling(**{"temperature": 1.0} | rules), SIZE, uniform, 2)


def test_vocabulary_of_several_tiles():
    flat, peaked = random_logits(2, SIZE, spread=1)
    peaked[[5, 9000, SIZE - 1]] = 12, 13, 13
    tied = np.where(np.arange(SIZE) % 3, 1, 2).astype(np.float32)
    cases = [
        (flat, spec(top_p=0.9)),
        (flat, spec(top_k=3000, top_p=0.3, logit_bias=((1, -100.0),))),
        (flat, spec(top_k=50)._replace(allowed=mask([3, 8191, 8192, SIZE - 1], SIZE))),
        (flat, spec(min_p=0.1)._replace(vocab_size=9000)),
        (flat, spec(top_p=0.9, temperature=1e-5)),
        (peaked, spec(top_p=0.6)),
        (peaked, spec(top_k=1)),
        (peaked, spec(temperature=0)),
        (tied, spec(top_p=0.7)),
    ]
    logits, specs = zip(*cases, strict=True)
    check_draws(EXACT, np.stack(logits), specs)


@pytest.mark.skipif(HAS_GPU, reason="counts the interpreter's loads")
@pytest.mark.parametrize("spread", [1, 4])
def test_top_p_reads_a_long_row_a_few_times(monkeypatch, spread):
    size, counts, builder = 128256, [], interpreter.interpreter_builder
    load = builder.create_masked_load
    monkeypatch.setattr(
        builder, "create_masked_load", lambda *a: counts.append(a[1].data.sum()) or load(*a)
    )
    logits = spread * torch.randn((1, size), generator=torch.Generator().manual_seed(0))
    floats = torch.tensor([1.0, -np.inf, 0.9, 0.5]).view(torch.int32)
    specs = torch.cat([torch.tensor([0, size, -1, 0], dtype=torch.int32), floats])
    sampling.sample(logits, x := logits.clone(), specs, specs)
    ordered = logits[0].double().sort(descending=True).values
    assert x.isfinite().sum() == (ordered.softmax(0).cumsum(0) < 0.9).sum() + 1
    # Three passes are those of plain sampling. Bisecting the whole row would add about 19.
    assert 3 < sum(counts) / size < 9


def test_long_contexts_are_split(monkeypatch):
    monkeypatch.setattr(attention_tiles, "_LEAST_SPLIT", 8)
    monkeypatch.setattr("multigraft.backends.cuda.geometry._PROGRAMS_A_CORE", 12)
    splits, cut = {}, attention_tiles._cut

    def watched(spans, chosen, window, *rest):
        table, num_partials = cut(spans, chosen, window, *rest)
        splits[window] = table[5 :: attention.TILE_FIELDS.value].max(initial=splits.get(window, 0))
        return table, num_partials

    monkeypatch.setattr(attention_tiles, "_cut", watched)
    windowed = replace(programs._ATTENTION, rotary=None, window=70, sinks="{}.sinks")
    program = build_program(programs._with_layers((programs._ATTENTION,), (windowed,)))
    rig = Rig(EXACT, program)
    long, short = rig.sequence(150), rig.sequence(3)
    rig.check(long[:140], short[:1], tolerance=TOLERANCE)
    for step in ((long[140:149], short[1:2]), (long[149:], short[2:])):
        splits.clear()
        rig.check(*step, tolerance=TOLERANCE)
        assert splits[0] > 1 and splits[70] > 1


def test_lora_programs_stride_over_tiles_and_columns(monkeypatch):
    monkeypatch.setattr(lora, "_AMPLE_PROGRAMS", 1)
    monkeypatch.setattr(lora, "_LEAST_TILE_LANES", 2)
    monkeypatch.setattr(lora, "_MOST_COLUMN_LANES", 2)
    program = build_program(programs._with_layers((replace(programs._MLP, inner_size=700),)))
    rig = Rig(EXACT, program)
    a, b = (random_adapter(program, {"up": rank, "down": 2}, rank) for rank in (3, 20))
    sequences = [rig.sequence(1, *own) for own in ([a], [b], [a, (b, 0.5)], [])]
    rig.check(*sequences, tolerance=TOLERANCE)
