import random
import tracemalloc

import pytest

from multigraft.core.speculation import scopes, speculator
from multigraft.core.speculation.cost import StepCost
from multigraft.core.speculation.lookup import Lookup
from multigraft.core.speculation.speculator import DraftLimits
from multigraft.core.speculation.spelling import Speller
from tests.core.speculation.replay import Machine, Model, free_up_to, sequence, words

SCOPE = {"salt": "a", "adapters": [("first", 1.0)]}


def copying(count=400, seed=0):
    passage = words(count, seed)
    return sequence([*passage, 1], passage, salt=f"copy {seed}")


def prose(count=400, seed=0):
    """Words recur, and what follows them mostly does not."""
    text = random.Random(seed).choices(range(300), [1 / rank for rank in range(1, 301)], k=count)
    return sequence(text[:40], text[40:], salt=f"prose {seed}")


@pytest.mark.parametrize(("free_rows", "least"), [(3, 2.6), (8, 6), (100, 20)])
def test_a_copy_takes_the_rows_that_a_machine_has_to_spare(free_rows, least):
    assert Machine(free_up_to(free_rows)).speedup(copying(1000)) > least


@pytest.mark.parametrize("cost", [free_up_to(1), free_up_to(8), lambda rows: 1 + 0.3 * (rows > 1)])
@pytest.mark.parametrize("size", [1, 8, 32])
def test_prose_is_no_slower(cost, size):
    batch = [prose(1000 if size == 1 else 150, seed) for seed in range(size)]
    assert Machine(cost).speedup(*batch) > 0.98


def test_a_full_batch_gets_no_drafts():
    machine = Machine(free_up_to(3))
    assert machine.speedup(*(copying(100, seed) for seed in range(32))) > 0.97
    assert sum(map(bool, machine.drafts)) < len(machine.drafts) / 4


def test_a_batch_finds_the_spare_rows_of_a_large_machine():
    assert Machine(free_up_to(128)).speedup(*(copying(200, seed) for seed in range(32))) > 1.8


def test_a_cost_is_learned_through_drift_and_stalls_and_then_forgotten():
    cost, truth, rng = StepCost(), free_up_to(4), random.Random(0)
    curve, speed = cost.curve(1, 100), 1.0
    prior = curve.costs
    for _ in range(400):
        rows, speed = rng.choice([0, 1, 3, 7, 15]), min(max(speed + rng.gauss(0, 0.05), 1), 2)
        cost.record(1, rows, 100, truth(1 + rows) * speed * (5 if rng.random() < 0.05 else 1))
    for rows in 1, 3, 7, 15:
        assert curve.costs[rows] == pytest.approx(truth(1 + rows) / truth(1), rel=0.08)
    assert cost.curve(1, 20_000).costs == prior
    for _ in range(7000):
        cost.record(1, 0, 100, 1.0)
    assert curve.costs == prior


def test_drafts_stay_within_their_limits():
    machine = Machine(free_up_to(100), DraftLimits(max_tokens=3))
    machine.speedup(copying(100))
    assert max(machine.drafts) == [3]
    batch = [copying(50, seed) for seed in range(2)]
    for each in batch:
        each.tokens.extend(each.whole[len(each.tokens) : -20])
    drafts = Machine().speculator.propose([(each, 19) for each in batch], 2, 3)
    assert sorted(map(len, drafts.values())) == [1, 2]


@pytest.mark.parametrize(
    ("options", "finishes", "later", "is_shared"),
    [
        ({}, True, {}, True),
        ({}, False, {}, False),
        ({}, True, {"salt": "b"}, False),
        ({}, True, {"salt": None}, False),
        ({}, True, {"adapters": []}, False),
        ({}, True, {"adapters": [("second", 1.0)]}, False),
        ({}, True, {"adapters": [("first", 0.5)]}, False),
        ({"shares_answers": False}, True, {}, False),
        ({"limits": DraftLimits(keeps_answers=False)}, True, {}, False),
    ],
)
def test_an_answer_is_drafted_only_in_its_own_scope(options, finishes, later, is_shared):
    machine, answer = Machine(**options), words(100)
    machine.speedup(sequence([1], answer, **SCOPE), finishes=finishes)
    speedup = machine.speedup(sequence([2], answer, **SCOPE | later))
    assert speedup > 2 if is_shared else not any(machine.drafts)


def test_earlier_answers_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(scopes, "MAX_BYTES", limit := 2**19)
    kept, record = scopes.Scopes(), dict.fromkeys(range(70), 0.0)
    tracemalloc.start()
    try:
        for number in range(600):
            size = 100_000 if number % 200 == 0 else 10
            own = {key: value + number for key, value in record.items()}
            kept.add(number.to_bytes(32), chr(number) * size, own)
            assert tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()
    assert kept.get((599).to_bytes(32))
    assert not kept.get((0).to_bytes(32))


def test_long_prompts_take_turns_and_samples_share_one(monkeypatch):
    searched, converted = [], []
    search, as_text = Lookup.search, speculator.as_text
    monkeypatch.setattr(Lookup, "search", lambda *all: searched.append(all[0]) or search(*all))
    monkeypatch.setattr(speculator, "as_text", lambda it: converted.append(1) or as_text(it))
    machine, prompt = Machine(), words(100_000)
    batch = [sequence(prompt[:10], [1, 2, 3]) for _ in range(12)]
    group = sequence(prompt, [1, 2, 3]).group
    for each in batch:
        each.group, each.tokens[:0] = group, type(each.tokens)("i", prompt)
    for _ in range(6):
        machine.speculator.propose([(each, 1) for each in batch], 12, 100)
    assert len({*searched}) == 12
    assert len(searched) < 6 * 12 / 2
    assert len(converted) == 1


def test_a_model_drafts_where_lookup_is_unsure():
    assert Machine(model=Model(0.7, 0.08, 0.005)).speedup(prose()) > 1.7
    alone = Machine().speedup(copying())
    assert Machine(model=Model(0.7, 0.08, 0.005)).speedup(copying()) > 0.9 * alone


@pytest.mark.parametrize("facts", [(0.0, 0.1, 0.005), (0.7, 1.0, 0.005)])
def test_a_model_that_does_not_pay_rests_and_is_retried(facts):
    machine = Machine(model=Model(*facts))
    machine.speedup(prose())
    assert machine.speedup(prose(2000, 1)) > 0.98
    machine.model.accuracy, machine.model.step_cost = 0.8, 0.1
    assert machine.speedup(prose(4000, 2)) > 1.2


def test_a_model_skips_a_prefill_that_a_short_answer_cannot_repay():
    machine = Machine(model=Model(0.9, 0.1, 0.01))
    assert machine.speedup(sequence(words(10_000), range(70_000 - 30, 70_000))) > 0.98


def test_a_stalled_step_does_not_make_a_batch_draft_at_a_loss_for_good():
    machine = Machine(free_up_to(3))
    for rows, seconds in (0, 1.0), (4, 0.8):
        machine.speculator.cost.record(4, rows, 100, seconds)
    machine.speedup(*(copying(30, seed) for seed in range(4)))
    assert machine.speculator.cost.curve(4, 100).costs[4] > 1.5


@pytest.mark.parametrize("size", [2, 4])
def test_a_copy_does_not_delay_the_prose_beside_it(size):
    batch = [prose(340), *(copying(300, seed) for seed in range(size - 1))]
    assert Machine(free_up_to(6)).speedup(*batch) > 0.98


def test_a_match_goes_on_in_the_order_of_the_prompt():
    lookup = Lookup("abcde" + "?" * 20 + "x1 x2 .", None, {}, 0, 32)
    for letter in "abcd!x":
        lookup.extend([ord(letter)])
        lookup.search("", False)
    assert lookup.draft(1, 0)[0] == [ord("1")]


def test_a_corrected_word_is_replaced_whole():
    class Letters:
        token_text = staticmethod(chr)

        def encode(self, text, _):
            return [*map(ord, text)]

    lookup = Lookup("01234teh cat.", Speller(Letters(), ""), {}, 0, 32)
    for letter in "01234#":
        lookup.extend([ord(letter)])
        lookup.search("", False)
    assert lookup.draft(4, 0)[0] == [*b" cat"]


def test_a_model_that_is_always_right_outranks_a_short_match():
    machine = Machine(model=Model(1.0, 0.08))
    machine.speedup(prose())
    assert machine.speculator.planner.worth(prose()) > 4
