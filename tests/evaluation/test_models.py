"""The loss on models with images, recurrent state and windows, against prompt logprobs."""

import pytest

from multigraft import LLM, SamplingParams, evaluate
from tests.images.making import FAMILIES, make_model, picture


def messages(number, has_image):
    image = [{"type": "image", "image": picture(number)}] * has_image
    question = {"type": "text", "text": "hello world " * 12 + f"what is {number} " * number}
    return [
        {"role": "user", "content": [*image, question]},
        {"role": "assistant", "content": f"that is {number} " * (1 + 3 * number)},
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_the_answers_are_those_of_a_chat(family, tmp_path):
    chats = [messages(number, has_image=number % 2) for number in range(6)]
    options = {"num_threads": 1, "max_model_len": 512, "max_num_batched_tokens": 96}
    with LLM(make_model(family, tmp_path), dtype="float32", **options) as llm:
        rows = [{"messages": each} for each in chats]
        [result] = evaluate(rows, llm=llm, generate=True, max_tokens=20, use_tqdm=False).results
        params = SamplingParams(temperature=0, max_tokens=20, prompt_logprobs=0)
        wholes = llm.chat(chats, params, add_generation_prompt=False, use_tqdm=False)
        asked = llm.chat([each[:1] for each in chats], params, use_tqdm=False)
    wanted = []
    for whole, prompt in zip(wholes, asked, strict=True):
        first = len(prompt.prompt_token_ids)
        pairs = [*zip(whole.prompt_token_ids, whole.prompt_logprobs, strict=True)][first:]
        wanted.append(-sum(position[token].logprob for token, position in pairs) / len(pairs))
    assert result.error is None
    assert result.metrics["loss"].values == pytest.approx(wanted, abs=1e-9)
    assert result.answers[:] == [each.outputs[0].text.strip() for each in asked]
