"""No Python value gets past the bindings. A stray read shows for certain under `make sanitize`."""

import math
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.binding import Binding
from multigraft.backends.interface import ModuleDelta, Rows, SampleSpec, Sampling, SequenceInput
from multigraft.model import ops
from multigraft.model.cache import cache_layout
from multigraft.model.operands import Buffer, Columns, Weight
from multigraft.model.program import projections
from tests.backends.programs import (
    GEMMA,
    GEMMA4,
    GPT2,
    GPT_OSS,
    LFM,
    MIXTURE,
    MPT,
    NEMOTRON,
    QWEN_NEXT,
    VOCAB_SIZE,
    random_adapter,
    random_weight,
)
from tests.backends.test_formats import FORMATS, InMemory, random_values
from tests.fuzzing import FLOATS, INTEGERS, fuzz

REFUSALS = ValueError, IndexError, TypeError, RuntimeError
PROGRAMS = GEMMA, GPT2, MIXTURE, MPT, QWEN_NEXT, NEMOTRON, LFM, GPT_OSS, GEMMA4
LIMITS = 40, 64, 16, 4, 3, 2  # rows, context, block size, blocks, slots and threads
EPILOGUE = _native.Epilogue(False, 1, 0, 0)

numbers = INTEGERS | st.sampled_from([-(2**31), VOCAB_SIZE - 1, VOCAB_SIZE, VOCAB_SIZE + 2**16])
machines = st.tuples(st.sampled_from(_native.instruction_sets()), st.booleans())
read = cache(random_weight)


def ones(*shape):
    return np.ones(shape, np.float32)


def runner_of(model, limits=LIMITS, program=GEMMA):
    tables = [limits[3]] * len(cache_layout(program).windows)
    return _native.Runner(model, *limits[:3], tables, *limits[4:], False, True)


def good_input(*adapters, program=GEMMA):
    sample_spec = SampleSpec(Sampling(temperature=1.0), VOCAB_SIZE, 0.5, 2, history=[1, 2])
    blocks, blend = [[0, 1]] * len(cache_layout(program).windows), [(x, 1.0) for x in adapters]
    return SequenceInput(
        [*range(1, 20)], 0, blocks, blend, [sample_spec], [3], 2, 0, 0, [(7, 1), (19, 2)]
    )


@cache
def built(index, machine):
    binding = Binding(PROGRAMS[index], read, *machine, None, 1)
    adapter = binding.adapter(random_adapter(PROGRAMS[index], 3))
    return binding, runner_of(binding.model, program=PROGRAMS[index]), adapter


def near(value):
    """Mostly of the same type, so that it gets as far as the checks."""
    if isinstance(value, bool):
        return st.booleans()
    if isinstance(value, int):
        return numbers
    if isinstance(value, float):
        return FLOATS | st.floats(0, 1)
    if isinstance(value, bytes):
        return st.binary(max_size=20)
    return st.lists(numbers, max_size=4) | st.sampled_from([None, 3, "ab", [0.5], [[]]])


@fuzz(300)
@given(st.integers(0, len(PROGRAMS) - 1), machines, st.booleans(), st.data())
def test_any_work_is_run_or_refused(index, machine, is_adapted, data):
    _, runner, adapter = built(index, machine)
    good = good_input(*[adapter] * is_adapted, program=PROGRAMS[index])
    expected = runner.run([good])
    parts = (
        good._asdict(),
        good.sample_specs[0]._asdict(),
        {
            field.name: getattr(good.sample_specs[0].sampling, field.name)
            for field in fields(Sampling)
            if field.init
        },
    )
    places = [
        (part, name) for part in parts for name in part if name not in ("sample_specs", "sampling")
    ]
    small = st.integers(-1, 4) | numbers
    special = {
        "blocks": st.lists(st.lists(small, max_size=4), max_size=4) | near(None),
        "state": small,
        "state_writes": st.lists(st.tuples(st.integers(-1, 21) | numbers, small), max_size=3),
        "logit_bias": st.lists(st.tuples(numbers, FLOATS), max_size=2),
        "adapters": st.lists(st.tuples(st.sampled_from([adapter, None, 1]), FLOATS), max_size=3),
    }
    for part, name in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=4)):
        part[name] = data.draw(special.get(name, near(part[name])))
    sample_spec = SampleSpec(**parts[1] | {"sampling": SimpleNamespace(**parts[2])})
    before = data.draw(st.sampled_from([0, 0, 1, 17, 18]))
    specs = [*good.sample_specs * before, sample_spec]
    with suppress(*REFUSALS):
        [(_, tokens, *_)] = runner.run([SequenceInput(**parts[0] | {"sample_specs": specs})])
        assert all(-1 <= x < spec.vocab_size for x, spec in zip(tokens, specs, strict=True))
    with suppress(*REFUSALS):
        count = data.draw(small)
        pooling = SequenceInput(**parts[0] | {"sample_specs": (), "num_hidden": count})
        [(*_, hidden)] = runner.run([pooling])
        assert len(hidden) == 4 * count * PROGRAMS[index][-1].src.width
    assert runner.run([good]) == expected


@fuzz(200)
@given(st.integers(0, len(PROGRAMS) - 1), machines, st.data())
def test_any_change_is_applied_or_refused(index, machine, data):
    binding, runner, _ = built(index, machine)
    shapes = {name: part.weight.shape for name, part in projections(PROGRAMS[index]).items()}
    name = data.draw(st.sampled_from(["head", "tokens", "norm"]) | st.sampled_from([*shapes]))
    outputs, inputs = shapes.get(name, (72, VOCAB_SIZE if name == "tokens" else 72))

    def size(right):
        return data.draw(st.sampled_from([right] * 6 + [0, 1, right - 1, right + 1, right + 64]))

    rank, indices = size(3), data.draw(st.lists(st.integers(-1, outputs + 70), max_size=2))
    choices = [
        {"a": ones(rank, size(inputs)), "b": ones(size(outputs), size(rank or 1))},
        {"rows": Rows(indices, ones(size(len(indices) or 1), size(inputs)))},
        {"gain": ones(size(outputs))},
        {"bias": ones(size(outputs))},
        {"input_gain": ones(size(inputs))},
    ]
    chosen = data.draw(st.lists(st.sampled_from(choices), min_size=1, max_size=3))
    with suppress(*REFUSALS):
        adapter = binding.adapter({name: ModuleDelta(**dict(x for c in chosen for x in c.items()))})
        seq_input = good_input(adapter, program=PROGRAMS[index])
        runner.run(
            [seq_input._replace(target_vocab_size=VOCAB_SIZE + data.draw(st.integers(0, 200)))]
        )
    assert runner.run([good_input(program=PROGRAMS[index])])[0][0]


class Meddler:
    """Stands in for a model while it is built, and changes one argument of one call."""

    def __init__(self, model, data, most_calls=150):
        self.model, self._data, self._seen = model, data, {}
        self._calls_left = data.draw(st.integers(0, most_calls))

    def __getattr__(self, name):
        return self.meddling(getattr(self.model, name))

    def meddling(self, function):
        def call(*arguments):
            arguments = list(arguments)
            for each in arguments:
                self._seen.setdefault(type(each), []).append(each)
            self._calls_left -= 1
            if self._calls_left == -1:
                at = self._data.draw(st.integers(0, len(arguments) - 1))
                old = arguments[at]
                others = st.sampled_from(self._seen[type(old)])
                is_number = isinstance(old, int | float)
                arguments[at] = self._data.draw(near(old) if is_number else others)
            return function(*arguments)

        return call


@fuzz(300)
@given(st.sampled_from(PROGRAMS), machines, st.sampled_from([None, "int8", "int4"]), st.data())
def test_any_program_is_run_or_refused(program, machine, quantization, data):
    meddler = Meddler(_native.Model(*machine, 1), data)
    with pytest.MonkeyPatch.context() as patch, suppress(*REFUSALS):
        patch.setattr(_native, "Model", lambda *_: meddler)
        for name in ("Columns", "Recurrence", "Routing"):
            patch.setattr(_native, name, meddler.meddling(getattr(_native, name)))
        Binding(program, read, *machine, quantization if machine[1] else None, 1)
        runner = runner_of(meddler.model, program=program)
        [(_, [token], *_)] = runner.run([good_input(program=program)])
        assert -1 <= token < VOCAB_SIZE


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("min_p", value) for value in (1.5, math.nan)],
        *[("top_p", value) for value in (-1.0, math.nan)],
        *[("temperature", value) for value in (-1.0, math.nan)],
        ("frequency_penalty", math.inf),
        ("logit_bias", ((1, math.nan),)),
    ],
)
def test_sampling_that_could_leave_no_candidate(field, value):
    _, runner, _ = built(0, ("portable", False))
    sample_spec = SampleSpec(Sampling(**{"temperature": 1.0, field: value}), VOCAB_SIZE)
    with pytest.raises(ValueError, match=r"out of range|not finite"):
        runner.run([good_input()._replace(sample_specs=[sample_spec])])


BAD_STATE = {
    "slot is out of range": [
        {"state": -1},
        {"state": 3},
        {"state_writes": [(6, 3)]},
        {"state_writes": [(6, -1)]},
    ],
    "position is out of range": [
        {"state_writes": writes}
        for writes in ([(4, 1)], [(24, 1)], [(7, 1), (7, 2)], [(8, 1), (7, 2)], [(-(2**31), 1)])
    ],
    "written twice": [{"state_writes": [(6, 1), (7, 1)]}],
    "read and written": [{"state_writes": [(6, 0)]}],
    "a table for each window": [{"blocks": []}, {"blocks": [[0, 1]] * 2}],
}


@pytest.mark.parametrize("message", BAD_STATE)
def test_bad_slots_and_tables(message):
    _, runner, _ = built(PROGRAMS.index(QWEN_NEXT), ("portable", False))
    good = good_input(program=QWEN_NEXT)._replace(start=4)
    runner.run([good])
    for changes in BAD_STATE[message]:
        with pytest.raises(ValueError, match=message):
            runner.run([good._replace(**changes)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"state": 2, "state_writes": []}, "read and written"), ({}, "written twice")],
)
def test_slot_that_another_input_writes(changes, message):
    _, runner, _ = built(PROGRAMS.index(QWEN_NEXT), ("portable", False))
    good = good_input(program=QWEN_NEXT)._replace(start=4)
    with pytest.raises(ValueError, match=message):
        runner.run([good, good._replace(**changes)])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (ops.Attend, {"layer": 9}, "no earlier Attend"),
        (ops.Attend, {"window": 5}, "no earlier Attend"),
        (ops.Attend, {"num_kv_heads": 2}, "no earlier Attend"),
        (ops.Attend, {"sinks": Weight("sinks", (5,))}, "sinks"),
        (ops.Norm, {"weight": Weight("norm", (71,))}, "does not fit"),
        (ops.Gate, {"gate": Columns(Buffer("gate", 14), 1, 14)}, "do not fit"),
        (ops.Gate, {"gate": Columns(Buffer("gate", 14), 0, 4)}, "must divide"),
        (ops.Gather, {"dst": Buffer("dst", 3)}, "wrong width"),
        (ops.ScaleByPosition, {"period": 0}, "out of range"),
        (ops.Convolve, {"weight": Weight("taps", (7, 1, 1))}, "wrong size"),
        (ops.DeltaRule, {"key_size": 13}, "wrong width"),
        (ops.DeltaRule, {"num_key_heads": 3}, "must divide"),
        (ops.DeltaRule, {"a_log": Weight("a", (3,))}, "for each head"),
        (ops.SelectiveScan, {"skip": Weight("skip", (5,))}, "for each head"),
        (ops.Experts, {"routing": ops.Routing(6)}, "top_k"),
        (ops.Experts, {"routing": ops.Routing(2, num_groups=5)}, "top_k"),
        (ops.Experts, {"routing": ops.Routing(2, num_groups=2)}, "groups"),
        (ops.Experts, {"routing": ops.Routing(2, choice_bias=Weight("b", (4,)))}, "wrong size"),
        (ops.Experts, {"dst": Buffer("dst", 71)}, "shapes differ"),
    ],
)
def test_op_that_does_not_fit(kind, changes, message):
    program = next(each for each in PROGRAMS[::-1] if kind in map(type, each))
    at = max(index for index, op in enumerate(program) if type(op) is kind)
    with pytest.raises(ValueError, match=message):
        Binding((*program[:at], replace(program[at], **changes)), read, "portable", False, None, 1)


def test_parts_of_another_model():
    own, other = (_native.Model("portable", narrow, 1) for narrow in (False, True))
    src, dst = own.buffer(8, True), own.buffer(8, False)
    stranger = _native.Projection(other.matrix(8, 8), [], None)
    with pytest.raises(ValueError, match="another model's matrix"):
        own.linear(src, dst, [stranger], EPILOGUE)
    (_, runner, _), (_, _, adapter) = (built(index, ("portable", False)) for index in (0, 1))
    with pytest.raises(ValueError, match="another model"):
        runner.run([good_input(adapter)])


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        (-64, (64, 8)),
        (1, (99, 8)),
        (0, (65, 8)),
        (64, (64, 8)),
        (0, (64, 9)),
        (2**31 - 64, (64, 8)),
    ],
)
def test_rows_that_do_not_fit_their_matrix(first, shape):
    own, other = (_native.Model("portable", True, 1) for _ in range(2))
    with pytest.raises(ValueError, match="does not fit"):
        own.pack(own.matrix(100, 8), first, ones(*shape))
    with pytest.raises(ValueError, match="another model's matrix"):
        own.pack(other.matrix(*shape), 0, ones(*shape))


@fuzz(150)
@given(machines, st.sampled_from(list(FORMATS.values())), st.data())
def test_any_quantized_matrix_is_run_or_refused(machine, own, data):
    weight, meddler = GPT2[0].tokens, Meddler(_native.Model(machine[0], True, 1), data, 20)
    values = random_values(own, weight.shape, 0, shuffled=data.draw(st.booleans()))
    name = data.draw(st.sampled_from([None, "bits", "group", "scale_dtype", "offsets", "is_fp8"]))
    if name:  # The format no longer describes its arrays.
        other = data.draw(st.sampled_from(list(FORMATS.values())))
        values = replace(values, format=replace(own, **{name: getattr(other, name)}))
    if values.order is not None:
        values.order[0] = data.draw(near(0).filter(lambda index: abs(index) < 2**31))
    tensors = {weight: InMemory(None, weight.name, weight.shape, values.format, values)}
    with pytest.MonkeyPatch.context() as patch, suppress(*REFUSALS):
        patch.setattr(_native, "Model", lambda *_: meddler)
        Binding(GPT2, read, machine[0], True, None, 1, tensors)
        [(_, [token], *_)] = runner_of(meddler.model, program=GPT2).run([good_input(program=GPT2)])
        assert -1 <= token < VOCAB_SIZE


def test_module_changed_twice():
    binding, _, _ = built(0, ("portable", False))
    change = binding._export("head", ModuleDelta(ones(2, 72), ones(VOCAB_SIZE, 2)))
    with pytest.raises(ValueError, match="twice"):
        _native.Adapter(binding.model, [change, change])


def test_step_keeps_an_adapter_that_python_drops():
    binding, runner, _ = built(0, ("portable", False))
    seq_input = good_input(binding.adapter(random_adapter(GEMMA, 3)))
    expected = runner.run([seq_input])

    class Dropping:
        def __index__(self):
            seq_input.adapters.clear()
            return 2

    assert runner.run([seq_input._replace(num_target_logprobs=Dropping())]) == expected


def test_list_that_shrinks_while_it_is_read():
    _, runner, _ = built(0, ("portable", False))

    class Shrinking:
        def __index__(self):
            del tokens[3:]
            return 3

    tokens = [1, 2, Shrinking(), *range(1000)]
    good = good_input()._replace(state_writes=[])
    found, expected = (runner.run([good._replace(tokens=x)]) for x in (tokens, [1, 2, 3]))
    assert found == expected


@pytest.mark.parametrize("place", range(len(LIMITS)))
@pytest.mark.parametrize("value", [0, -1, -(2**31)])
def test_limits_out_of_range(place, value):
    value = value or -2 * (place == 4)  # There may be no slots.
    binding, _, _ = built(0, ("portable", False))
    with pytest.raises(ValueError, match="out of range"):
        runner_of(binding.model, (*LIMITS[:place], value, *LIMITS[place + 1 :]))


SHORT_OF_MEMORY = """
import resource
from multigraft.backends.cpu import _native
from tests.native.test_bindings import *

binding = Binding(GEMMA, read, "portable", False, None, 1)
runner, model = runner_of(binding.model), _native.Model("portable", False, 1)
expected, dst = runner.run([good_input()]), model.buffer(8, False)
big, many = np.zeros((2**20, 72), np.float32), (0,) * 2**24
delta = ModuleDelta(big, np.zeros((VOCAB_SIZE, 2**20), np.float32))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**25,) * 2)
for attempt in (
    lambda: model.matrix(*big.shape),
    lambda: model.angles(dst, many, 1.0, ()),
    lambda: binding.adapter({"head": delta}),
    lambda: runner_of(binding.model, (2**20, 64, 16, 4, 0, 1)),
    lambda: runner_of(binding.model, (40, 64, 16, 2**20, 0, 1)),
    lambda: runner.run([good_input()._replace(tokens=many)]),
):
    with pytest.raises(MemoryError):
        attempt()
with pytest.raises((MemoryError, RuntimeError)):  # no room for the threads' stacks
    _native.Model("portable", False, 1000)
assert runner.run([good_input()]) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_failed_allocation_is_an_exception(request):
    subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], cwd=request.config.rootpath, check=True)
