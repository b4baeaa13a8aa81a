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


def test_lookup_stands_in_for_int4(model, caplog):  # noqa: F811
    with LLM(model[0], speculative_config={"quantization": "int4"}, **OPTIONS) as llm:
        assert llm.engine.draft is None
    assert "lookup, because int4 runs only on a CPU" in caplog.text
