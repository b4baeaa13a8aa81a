"""Images over HTTP, through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pytest

from tests.images.http.sending import (
    QUESTION,
    block,
    chat_part,
    data_url,
    input_part,
    png,
    text_part,
    user,
)
from tests.images.making import picture
from tests.media.hosts import hosting
from tests.server.rig import refusal, until
from tests.server.running import serving

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
BUDGET = 160 << 20


@pytest.fixture(scope="module")
def host():
    with hosting() as host:
        yield host


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tmp_path_factory.mktemp("photos")


@pytest.fixture(scope="module")
def server(image_model, host, photos):
    with serving(
        *(image_model("smolvlm"), "--served-model-name", "base", "--num-threads", 1),
        *("--device", "cpu", "--dtype", "float32", "--request-memory-bytes", BUDGET),
        *("--allowed-media-domains", host.name, "--allowed-local-media-path", photos),
        *(
            "--limit-mm-per-prompt",
            '{"image": 3}',
            "--enable-log-requests",
            "--trust-request-chat-template",
        ),
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def chat(client, messages, **fields):
    answer = client.chat.completions.create(
        model="base", messages=messages, max_tokens=6, extra_body=GREEDY | fields
    )
    assert answer.usage.prompt_tokens == len(answer.prompt_token_ids)
    return answer.prompt_token_ids, answer.choices[0].token_ids


def respond(client, items, fields=GREEDY, **options):
    return client.responses.create(
        model="base", input=items, max_output_tokens=6, extra_body=fields, **options
    )


def tokens(answer):
    return answer.prompt_token_ids, answer.token_ids


def message(claude, messages, **fields):
    options = {"model": "base", "max_tokens": 6, "extra_body": GREEDY | fields}
    return tokens(claude.messages.create(messages=messages, **options))


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}], ids=str)
def test_three_protocols_give_transformers_tokens(server, client, claude, image_oracle, options):
    fields, url = {"mm_processor_kwargs": options}, data_url(png())
    messages = user(text_part("hello"), chat_part(url), text_part())
    prompt, output = expected = chat(client, messages, **fields)
    text = f"<|im_start|>user\nhello<image>{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    oracle = image_oracle("smolvlm")
    assert prompt == oracle.tokens(text, [picture()], **options)
    logits = oracle.logits(text, [picture()], output, **options)
    assert output == logits[len(prompt) - 1 : -1].argmax(-1).tolist()

    items = user(text_part("hello"), input_part(url), text_part())
    blocks = user(text_part("hello"), block(png()), text_part())
    assert tokens(respond(client, items, GREEDY | fields)) == expected
    assert message(claude, blocks, **fields) == expected
    assert (
        server.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"]
        == prompt
    )
    for counted in (
        client.responses.input_tokens.count(input=items, extra_body=fields),
        claude.messages.count_tokens(model="base", messages=blocks, extra_body=fields),
    ):
        assert counted.input_tokens == len(prompt)


def test_a_tools_result_holds_an_image(client, claude):
    url, start = data_url(png(1)), {"role": "user", "content": "hello"}
    function = {"name": "look", "arguments": "{}"}
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": function}]}
    result = {"role": "tool", "tool_call_id": "a", "content": [text_part(), chat_part(url)]}
    expected = chat(client, [start, call, result])
    assert len(expected[0]) > len(chat(client, [start, call, result | {"content": QUESTION}])[0])

    output = {"type": "function_call_output", "output": [text_part(), input_part(url)]}
    items = [start, {"type": "function_call", "call_id": "a"} | function, output | {"call_id": "a"}]
    assert tokens(respond(client, items)) == expected
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text_part(), block(png(1))]}
    turns = [start, {"role": "assistant", "content": [use]}, *user(result)]
    assert message(claude, turns) == expected


def test_allowed_addresses_and_files_give_what_a_data_url_does(
    server, client, claude, host, photos
):
    (photos / "a.png").write_bytes(data := png(2))
    expected = chat(client, user(chat_part(data_url(data))))
    signed = host.add(data) + "?signature=SECRET"
    for url in signed, (photos / "a.png").as_uri():
        assert chat(client, user(chat_part(url))) == expected
        assert (
            message(claude, user({"type": "image", "source": {"type": "url", "url": url}}))
            == expected
        )
    with hosting() as other:
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[1\].*media_domains"):
            respond(client, user(text_part(), input_part(other.add(data) + "?signature=SECRET")))
        assert not other.asked
    for part in {"type": "image", "path": signed}, {"image_pil": signed}:
        assert chat(client, user(part)) == expected
    chat(client, user(text_part("the last")))
    until(lambda: "the last" in server.log.read_text())
    log = server.log.read_text()
    assert QUESTION in log and "SECRET" not in log and "iVBOR" not in log


def test_a_late_system_message_joins_a_turn_with_an_image(client, claude, image_model):
    template = (image_model("smolvlm") / "chat_template.jinja").read_text()
    strict = "{% if messages[-1].role == 'system' %}{{ raise_exception('Late.') }}{% endif %}"
    turns = [*user(block(png())), {"role": "system", "content": QUESTION}]
    expected = chat(client, user(chat_part(data_url(png())), text_part()))
    assert message(claude, turns, chat_template=strict + template) == expected


def test_a_stored_response_keeps_its_images(client):
    urls = data_url(png(3)), data_url(png(4))
    first = respond(client, asked := user(*map(input_part, urls), text_part()))
    more = user(text_part("hello"))
    whole = respond(client, [*asked, *(each.to_dict() for each in first.output), *more])
    assert tokens(respond(client, more, previous_response_id=first.id)) == tokens(whole)

    [item] = client.responses.input_items.list(first.id).data
    assert [part.type for part in item.content] == ["input_image", "input_image", "input_text"]
    assert item.content[0].image_url is None
    assert tokens(respond(client, [{"id": item.id}])) == tokens(first)
    [item] = client.responses.input_items.list(first.id, include=["message.input_image.image_url"])
    assert (item.content[0].image_url, item.content[1].image_url) == urls


def test_truncation_drops_turns_with_too_many_images(client):
    turns = [*(user(input_part(data_url(png(seed))))[0] for seed in range(4))]
    with pytest.raises(openai.BadRequestError, match="limit_mm_per_prompt"):
        respond(client, turns)
    assert tokens(respond(client, turns, truncation="auto")) == tokens(respond(client, turns[1:]))


def test_photos_of_ten_megabytes_count_as_their_bytes_and_not_as_text(server, client):
    url = data_url(png(5).ljust(10_000_000))
    expected = chat(client, user(*[chat_part(data_url(png(5)))] * 3))
    large = respond(client, user(*[input_part(url)] * 3))
    assert tokens(large) == expected
    assert large.store is False  # The store has a tenth of the budget.

    def post(content, **fields):
        return server.http.post(
            CHAT,
            content=json.dumps({"messages": content} | fields),
            headers={"content-type": "application/json"},
        )

    assert "for its text" in refusal(
        post(user(text_part()), documents=[{"url": url[: 1 << 20]}]), 400
    )
    assert "16,777,216 bytes" in refusal(post(user(text_part()), documents=[{"url": url}] * 2), 413)


def test_the_cache_has_metrics_and_the_model_says_that_it_reads_images(server, client):
    names = "vllm:mm_cache_queries", "vllm:mm_cache_hits", "multigraft:encoded_crops"
    before = [server.metric(f"{name}_total") for name in names]
    for start in "hello", "world":
        whole = {"mm_processor_kwargs": {"do_image_splitting": False}}
        chat(client, user(text_part(start), chat_part(data_url(png(6)))), **whole)
    expected = [before[0] + 2, before[1] + 1, before[2] + 1]
    until(lambda: [server.metric(f"{name}_total") for name in names] == expected)
    assert server.metric("multigraft:mm_cache_bytes") > 0
    assert client.models.retrieve("base").input_modalities == ["text", "image"]


@pytest.mark.parametrize(
    ("part", "fields", "said"),
    [
        (chat_part(data_url(png()[:3000])), {}, "damaged"),
        ({"type": "input_audio", "input_audio": {"data": data_url(png())}}, {}, "audio"),
        ({"type": "video_url", "video_url": {"url": data_url(png())}}, {}, "video"),
        ({"type": "file", "file": {"file_data": data_url(png())}}, {}, "file"),
        (chat_part(data_url(png())), {"max_dynamic_patch": 2}, "max_dynamic_patch"),
        (chat_part(data_url(png())), {"media_io_kwargs": {"image": {"a": 1}}}, "media_io_kwargs"),
        (text_part(), {"multi_modal_data": {"image": data_url(png())}}, "multi_modal_data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_which_and_repeats_no_data(server, part, fields, said):
    text = refusal(server.http.post(CHAT, json={"messages": user(part)} | fields), 400)
    assert said in text and "iVBOR" not in text
