import random

import pytest

from multigraft.core.speculation.lookup import Lookup
from multigraft.core.speculation.tokens import as_text, longest_match
from tests.core.speculation.replay import words


def follow(prompt, answer, min_match=0, max_match=32):
    """Return the next draft, and how many of the answer's tokens were foreseen."""
    lookup, num_right = Lookup(as_text(prompt), None, {}, min_match, max_match), 0
    for count in range(len(answer) + 1):
        lookup.read([*prompt, *answer[:count]])
        lookup.search("", False)
        draft, chances = lookup.draft(6, 0)
        assert chances == sorted(chances, reverse=True)
        num_right += bool(draft) and draft[:1] == answer[count : count + 1]
    return draft, num_right


def test_every_token_has_a_character():
    tokens = [0, 255, 0xD800, 0xDC00, 0xFEFF, 2**16, 2**18 + 2**16, 0, 0]
    assert [*map(ord, as_text(tokens))] == tokens


def test_the_match_is_the_latest_of_the_longest():
    rng = random.Random(0)
    for _ in range(500):
        source, suffix = ("".join(rng.choices("abc", k=rng.randint(1, most))) for most in (30, 6))
        least = rng.randint(1, 3)
        found = [
            (length, end)
            for length in range(least, len(suffix) + 1)
            for end in range(len(source))
            if source[:end].endswith(suffix[-length:])
        ]
        assert longest_match(source, suffix, least)[::-1] == max(found, default=(0, 0))


def test_a_longer_match_beats_an_earlier_one_within_the_limits():
    prompt, answer = [5, 3, 20, 21, 1, 2, 3, 10, 11, 99], [1, 2, 3]
    assert follow(prompt, answer)[0][:2] == [10, 11]
    assert follow(prompt, answer, min_match=3)[0][:2] == [10, 11]
    assert follow(prompt, answer, min_match=4)[0] == []
    lookup = Lookup(as_text([*prompt, *answer]), None, {}, 0, 1)
    lookup.search("", False)
    assert lookup.draft(2, 0)[0] == [20, 21]


def test_a_loop_is_drafted_past_the_end_of_the_answer():
    assert follow([9], [1, 2, 1, 2, 1])[0] == [2, 1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("num_removed", "added", "num_missed"), [(1, [7], 1), (0, [7, 8], 3), (3, [], 1), (2, [7], 2)]
)
def test_a_source_is_followed_after_an_edit(num_removed, added, num_missed):
    """Each token comes again later, so the latest match would lead away from the source."""
    passage = words(40)
    prompt = [*passage, *(token for each in passage[20:] for token in (each, 5)), 6]
    answer = [*passage[:20], *added, *passage[20 + num_removed :]]
    assert follow(prompt, answer)[1] == len(answer) - 1 - num_missed
