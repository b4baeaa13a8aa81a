import pytest

from multigraft.core.budget import TokenBudget


@pytest.mark.parametrize(("num_tokens", "taken"), [(230, 230), (256, 256), (257, 242), (900, 242)])
def test_a_chunk_may_pass_its_cost_a_little_to_finish_a_prompt(num_tokens, taken):
    assert TokenBudget(256, break_even_context=2000).take_chunk(0, num_tokens) == taken


def test_a_late_chunk_does_not_finish_a_prompt_at_twice_its_cost():
    assert TokenBudget(256, break_even_context=2000).take_chunk(2000, 256) == 127
