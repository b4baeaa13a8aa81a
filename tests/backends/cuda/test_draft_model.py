"""A draft model on the CUDA back end."""

import torch

from multigraft import LLM
from tests.backends.cuda.test_engine import OPTIONS, PROMPTS, model  # noqa: F401
from tests.engine.drafting import agreement, drafts_fixture  # noqa: F401
from tests.engine.rig import greedy, tokens


def test_drafts_equal_transformers(model, drafts):  # noqa: F811
    folder, oracle = model
    with LLM(folder, spec_model=folder, **OPTIONS) as llm:
        [output] = llm.generate(PROMPTS[1:], greedy(7))
        assert llm.stats().num_accepted_tokens
    [expected] = oracle.generate(torch.tensor(PROMPTS[1:]), do_sample=False, max_new_tokens=7)
    assert list(tokens(output)) == expected[3:].tolist()
    assert agreement(drafts) == 1


def test_the_base_drafts_for_itself_in_int4(model):  # noqa: F811
    options = OPTIONS | {"dtype": "float16", "speculative_config": {"quantization": "int4"}}
    with LLM(model[0], **options) as llm:
        [output] = llm.generate(PROMPTS[1:], greedy(4))
        assert llm.engine.draft.config.carries_adapters
        assert llm.stats().num_draft_tokens
    [expected] = model[1].generate(torch.tensor(PROMPTS[1:]), do_sample=False, max_new_tokens=4)
    assert list(tokens(output)) == expected[3:].tolist()
