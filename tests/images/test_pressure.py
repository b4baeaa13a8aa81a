"""Rule 5 with images, where the cache runs out, drafts are verified, and states are pooled."""

from dataclasses import replace

import pytest

from multigraft import PoolingParams
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.core.speculation.speculator import AdaptiveSpeculator
from tests.engine.rig import greedy
from tests.images.making import FAMILIES
from tests.images.test_engine import asking, bits, open_llm, run

BLOCK_SIZE, NUM_OUTPUTS = 16, 48


def hidden_states(llm, prompts, adapters):
    options = {"lora_request": adapters, "pooling_task": "token_embed", "use_tqdm": False}
    return [each.outputs.data.tolist() for each in llm.encode(prompts, PoolingParams(), **options)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_cache_and_drafts_change_no_bit(family, image_model, image_adapter, monkeypatch):
    prompts = [asking(family, [seed]) for seed in (0, 1, 0)]
    adapters, params = [None, None, image_adapter(family)], greedy(NUM_OUTPUTS, logprobs=3)
    samples = replace(params, n=3, temperature=1, seed=1)
    requests = [*zip(prompts, (samples, params, params), adapters, strict=True)]
    with open_llm(image_model(family), enable_prefix_caching=False) as llm:
        wanted, states = run(llm, *requests), hidden_states(llm, prompts, adapters)
    answers = [[*x.prompt_token_ids, *each.token_ids] for x in wanted for each in x.outputs]
    length = max(map(len, answers))

    def propose(_, candidates, *__):
        """What follows in the right answer, and at times with a wrong last token."""
        drafts = {}
        for sequence, most in candidates:
            at = len(known := sequence.tokens.tolist())
            draft = next(each for each in answers if each[:at] == known)[at : at + min(most, 3)]
            drafts[sequence] = [*draft[:-1], draft[-1] ^ (at % 3 == 0)]
        return drafts

    def divide(sizer, *_):
        """One sequence fits, so the samples of one prompt must preempt each other."""
        num_blocks = (length // BLOCK_SIZE + 2,) * len(sizer.layout.windows)
        return CacheSize(num_blocks, 16 if sizer.layout.state_values else 0)

    monkeypatch.setattr(AdaptiveSpeculator, "propose", propose)
    monkeypatch.setattr(CacheSizer, "divide", divide)
    options = {"block_size": BLOCK_SIZE, "max_model_len": length, "max_num_batched_tokens": 80}
    options |= {"speculative_config": {"method": "ngram"}, "mm_processor_cache_gb": 0}
    with open_llm(image_model(family), **options) as llm:
        # Alone, the samples preempt each other however long an image takes to read.
        assert bits(*run(llm, requests[0])) == bits(wanted[0])
        assert llm.stats().num_preemptions
        assert [*map(bits, run(llm, *requests))] == [*map(bits, wanted)]
        assert hidden_states(llm, prompts, adapters) == states
        stats = llm.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert not stats.kv_blocks_used
