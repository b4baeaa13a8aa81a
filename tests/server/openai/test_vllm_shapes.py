"""What programs written for vLLM's server read from a response."""

from itertools import accumulate

import openai
import pytest

from multigraft.utils.redaction import redact

HI = [{"role": "user", "content": "Hi"}]
USUAL = {"model": "base", "max_tokens": 2}


def test_what_was_not_asked_for_is_null(api_client):
    complete, chat = api_client.completions.create, api_client.chat.completions.create
    for each in (complete(prompt="Hi", **USUAL), *complete(prompt="Hi", stream=True, **USUAL)):
        [choice] = each.choices
        assert choice.prompt_logprobs is choice.token_ids is choice.prompt_token_ids is None
    whole, chunks = chat(messages=HI, **USUAL), [*chat(messages=HI, stream=True, **USUAL)]
    assert whole.prompt_logprobs is whole.prompt_token_ids is chunks[0].prompt_token_ids is None
    assert whole.kv_transfer_params is whole.choices[0].message.reasoning is None
    assert {each.choices[0].token_ids for each in (whole, *chunks)} == {None}


@pytest.mark.parametrize(
    ("side", "count", "kept"),
    [("right", 3, slice(3)), ("left", 3, slice(-3, None)), ("right", -1, slice(1023))],
)
def test_truncation_side(api_client, side, count, kept):
    tokens = [3 + index % 200 for index in range(1100)]
    fields = {"truncate_prompt_tokens": count, "truncation_side": side, "return_token_ids": True}
    [choice] = api_client.completions.create(prompt=tokens, extra_body=fields, **USUAL).choices
    assert choice.prompt_token_ids == tokens[kept]


@pytest.mark.parametrize("prompt", [[3] * 1024, "a " * 10**5], ids=["tokens", "characters"])
def test_a_long_prompt_is_refused_in_openais_words_which_the_log_keeps(api_client, prompt):
    with pytest.raises(openai.BadRequestError) as raised:
        api_client.completions.create(prompt=prompt, **USUAL)
    message = raised.value.body["message"]
    assert message.startswith("This model's maximum context length is 1,024 tokens")
    assert f"the prompt has {len(prompt):,} " in message
    assert redact(message) == message


def test_each_kind_of_text_part_is_content(api):
    def tokens(content):
        messages = [*HI, {"role": "assistant", "content": content}, *HI]
        return api.http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    assert tokens([{"type": "refusal", "refusal": "No"}]) == tokens("No")
    for kind in ("text", "input_text", "output_text"):
        assert tokens([{"type": kind, "text": "No"}]) == tokens("No")


def test_each_chunk_of_a_chat_counts_the_tokens_so_far(api_client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"stream_options": options, "return_token_ids": True, "ignore_eos": True}
    stream = api_client.chat.completions.create(
        messages=HI, stream=True, extra_body=fields, **USUAL
    )
    *chunks, _ = stream
    counts = accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*counts]
    assert chunks[0].usage.completion_tokens == 0


def test_a_positions_own_token_is_first_in_its_top_logprobs(api_client):
    fields = {"echo": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    [choice] = api_client.completions.create(prompt="Once upon", extra_body=fields, **USUAL).choices
    assert [next(iter(top)) for top in choice.logprobs.top_logprobs[1:]] == choice.logprobs.tokens[
        1:
    ]
