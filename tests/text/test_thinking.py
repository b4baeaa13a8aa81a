"""Where `ThinkingBudget` finds reasoning, and how it ends it."""

import pytest

from multigraft.backends.interface import Sampling
from multigraft.core.group import SequenceGroup
from multigraft.core.lookahead import Lookahead
from multigraft.core.request import Request, SamplingRules
from multigraft.core.sequence import Sequence
from multigraft.text.thinking import ThinkingBudget
from multigraft.text.tokenizer import Tokenizer

COUNT = " one two three four"


@pytest.fixture(scope="module")
def with_markers(smollm, tmp_path_factory):
    """Its markers are tokens: added ones as in Qwen 3, and special ones as in Magistral."""
    folder, hf = tmp_path_factory.mktemp("markers"), Tokenizer(smollm.path).hf
    hf.add_tokens(["<think>", "</think>"])
    hf.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    hf.save_pretrained(folder)
    return Tokenizer(folder)


def written(tokenizer, budget, prompt, intended):
    """The output of a model that writes `intended` whenever it is free to."""
    rule, output = ThinkingBudget(budget, tokenizer, tokenizer.size), []
    state = rule.start(tokenizer.encode(prompt))
    for token in tokenizer.encode(intended):
        while (forced := rule.forced_token(state)) is not None:
            output.append(forced)
            state = rule.advance(state, forced)
        output.append(token)
        state = rule.advance(state, token)
    return tokenizer.decode(output)


@pytest.mark.parametrize("name", ["smollm", "with_markers"])
@pytest.mark.parametrize(
    ("budget", "prompt", "intended", "expected"),
    [
        (2, "Hi", f"<think>{COUNT}", "<think> one two</think> three four"),
        (0, "Hi", f"\n<think>{COUNT}", f"\n<think></think>{COUNT}"),
        (1, "Hi", f"[THINK]{COUNT}", "[THINK] one[/THINK] two three four"),
        (1, "Hi", f"<repo_name><think>{COUNT}", "<repo_name><think> one</think> two three four"),
        (3, "Hi<think>\n", COUNT, " one two three</think> four"),
        (0, "Hi<think>So far", COUNT, f"</think>{COUNT}"),
        # These are left as they are.
        (5, "Hi", f"<think> one</think>{COUNT}{COUNT}", None),
        (0, "Hi", f"Write <think>{COUNT}", None),
        (0, "Hi<think>\n\n</think>\n\n", COUNT, None),
        (0, "What is <think>?<|im_end|>\n<|im_start|>assistant\n", COUNT, None),
    ],
)
def test_reasoning_ends_at_the_budget(request, name, budget, prompt, intended, expected):
    tokenizer = request.getfixturevalue(name)
    assert written(tokenizer, budget, prompt, intended) == (expected or intended)


def test_a_draft_is_held_to_the_budget_and_is_given_the_closing_marker(smollm):
    budget = ThinkingBudget(2, smollm, smollm.size)
    rules = SamplingRules(sampling=Sampling(), vocab_size=smollm.size, thinking_budget=budget)
    request = Request(prompt=smollm.encode("<think>"), rules=rules, max_tokens=20)
    sequence = Sequence(SequenceGroup(request, None, 0, 0), 0, 16, True)
    ahead = Lookahead(sequence)
    assert [*map(ahead.take, smollm.encode(COUNT))] == [True, True, False, False]
    while (token := ahead.forced_token()) is not None:
        assert ahead.take(token)
    assert smollm.decode(ahead.tokens) == " one two</think>"
    assert sequence.may_force_tokens and sequence.forced_token() is None
