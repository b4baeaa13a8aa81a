"""A step's batch as plain tuples and lists, which pickle without a Python call for each."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any

from multigraft.backends.interface import Batch, SampleSpec, Sampling, SequenceInput

_SAMPLING_FIELDS = attrgetter(*(field.name for field in fields(Sampling) if field.init))


def pack(batch: Batch, number_of: Callable[[object], int]) -> list[tuple[Any, ...]]:
    return [
        (
            [*each.tokens],
            [(number_of(adapter), strength) for adapter, strength in each.adapters],
            [(_SAMPLING_FIELDS(spec.sampling), spec[1:]) for spec in each.sample_specs],
            each.start,
            each.blocks,
            each[5:],
        )
        for each in batch
    ]


def unpack(packed: Sequence[tuple[Any, ...]], adapter_of: Callable[[int], object]) -> Batch:
    sampling = cache(Sampling)  # A frozen dataclass is slow to make, and requests are often alike.
    return [
        SequenceInput(
            tokens,
            start,
            blocks,
            [(adapter_of(number), strength) for number, strength in adapters],
            [SampleSpec(sampling(*rules), *others) for rules, others in specs],
            *rest,
        )
        for tokens, adapters, specs, start, blocks, rest in packed
    ]
