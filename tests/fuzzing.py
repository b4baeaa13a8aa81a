"""Seeded Hypothesis settings, and JSON that is nearly right. FUZZ_SCALE multiplies the examples."""

import copy
import math
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

# Hypothesis also draws the constants of whichever modules are imported, so the examples would
# depend on the tests that ran before. A longer search keeps those constants.
if "FUZZ_SCALE" not in os.environ:
    providers._get_local_constants = lambda: providers._local_constants

INTEGERS = st.integers(-2, 70) | st.sampled_from(
    [2**power + step for power in (12, 16, 20, 24, 31, 32, 40, 63, 64, 1100) for step in (-1, 0)]
)
FLOATS = st.sampled_from([0.0, 0.5, -1.0, 1e-45, 1e-300, 3e38, 1e300, math.inf, math.nan])
TEXTS = st.text(st.characters() | st.sampled_from("\ud800\0.*()[]{}\\|?+%"), max_size=8)


def fuzz(num_examples):
    return settings(
        max_examples=num_examples * int(os.environ.get("FUZZ_SCALE", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def json_values(words):
    texts = st.sampled_from(words) | TEXTS
    leaves = st.one_of(st.none(), st.booleans(), INTEGERS, FLOATS, texts)
    return leaves | st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=4,
    )


def edited(draw, document, keys, values):
    """A copy with up to three values, at any depth, replaced, removed or added under `keys`."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(document))
        if not places or draw(st.booleans()):
            tables = [document, *(at[key] for at, key in places if isinstance(at[key], dict))]
            draw(st.sampled_from(tables))[draw(st.sampled_from(keys))] = copy.deepcopy(draw(values))
            continue
        at, key = draw(st.sampled_from(places))
        if draw(st.integers(0, 4)) == 4:
            del at[key]
        else:
            alike = {int: INTEGERS, float: FLOATS}.get(type(at[key]), values)
            at[key] = copy.deepcopy(draw(alike | values))
    return document


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
