"""`StopFinder` against a plain search of the text, and the work that it does."""

import random
import sys
import tracemalloc

import pytest

from multigraft.text.stops import StopAutomaton, StopFinder


def finder(stops):
    return StopFinder(StopAutomaton({each: each for each in stops}))


def num_lines(work):
    """How many lines of Python it runs."""
    events, before = [], sys.gettrace()

    def trace(_, event, __):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return events.count("line")


def test_matches_and_held_text_are_those_of_a_plain_search():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab🦜", [4, 2, 1], k=rng.randint(1, longest)))

    for _ in range(1500):
        stops, text = {word(6) for _ in range(rng.randint(1, 5))}, ""
        found = finder(stops)
        for _ in range(12):
            piece, check, before = word(4)[1:], rng.random() < 0.4, len(text)
            text += piece
            match, starts = found.push(piece, check), range(len(text) + 1)
            wanted = [
                (start, stop)
                for start in starts
                for stop in stops
                if check and text.startswith(stop, start) and start + len(stop) > before
            ]
            if wanted:
                start, stop = min(wanted)
                assert match == (text[start:], stop, stop)
                break
            begun = {stop[:end] for stop in stops for end in range(len(stop))}
            assert match is None
            assert found.held == next(text[at:] for at in starts if text[at:] in begun)


@pytest.mark.parametrize(
    "stops",
    [[f"a a {number}" for number in range(1024)], ["a " * 2000 + "b"]],
    ids=["many", "long"],
)
def test_a_tokens_cost_does_not_grow_with_the_stop_strings(stops):
    def cost(stops):
        found = finder(stops)
        return num_lines(lambda: [found.push(" a", True) for _ in range(3000)])

    assert cost(stops) <= cost(["a a 0"])


def test_the_automaton_knows_its_size():
    rng = random.Random(0)
    stops = {"".join(rng.choices("abcdefgh", k=24)): "" for _ in range(1024)}
    tracemalloc.start()
    automaton, (size, _) = StopAutomaton(stops), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size <= automaton.num_bytes <= 2 * size
