"""Batch files with images, in each provider's lines."""

import base64
import json
import shutil

from multigraft.api.engine_config import EngineConfig
from multigraft.jobs.identity import Identity
from multigraft.jobs.lines import parse
from multigraft.server.settings import ServerSettings
from tests.images.http.sending import (
    QUESTION,
    block,
    chat_part,
    data_url,
    encoded,
    input_part,
    png,
    text_part,
    user,
)
from tests.images.making import make_model
from tests.jobs.rig import batch, read, request, write

GREEDY = {"temperature": 0, "max_tokens": 4, "return_token_ids": True, "logprobs": True}


def line(name, *parts, key="body"):
    return {"custom_id": name, key: GREEDY | {"messages": user(*parts)}}


def test_every_providers_line_gets_one_answer_and_the_job_resumes(image_model, tmp_path):
    model = shutil.copytree(image_model("smolvlm"), tmp_path / "model")
    (tmp_path / "a.png").write_bytes(data := png())
    source, target, text = tmp_path / "in", tmp_path / "out", {"text": QUESTION}
    flags = "--model", model, "-i", source, "-o", target, "--allowed-local-media-path", tmp_path
    whole = "--mm-processor-kwargs", '{"do_image_splitting": false}'
    write(source, [request("text")])
    assert not batch(*flags)

    inline = {"mimeType": "image/png", "data": base64.urlsafe_b64encode(data).decode()}
    nova = {"image": {"format": "png", "source": {"bytes": encoded(data)}}}
    url = (tmp_path / "a.png").as_uri()
    lines = [
        line("openai", chat_part(data_url(data)), text_part()),
        line("file", chat_part(url), text_part()),
        line("mistral", {"type": "image_url", "image_url": data_url(data)}, text_part()),
        line("anthropic", block(data), text_part(), key="params"),
        line("nova", nova, text, key="modelInput"),
        line("bedrock", chat_part(data_url(data)), text_part(), key="modelInput"),
        line("gemini", {"inlineData": inline}, text, key="request"),
        line("vertex", {"fileData": {"fileUri": url}}, text, key="request"),
        line("other", chat_part(data_url(png(1))), text_part()),
    ]
    write(source, [request("text"), *lines])
    assert not batch(*flags, *whole)  # That option did not count for the line of text.
    *same, other = (each["response"]["body"]["choices"] for each in read(target)[1:])
    assert same == [same[0]] * 8 and other != same[0]

    before = target.read_bytes()
    assert not batch(*flags, *whole)
    assert "mm_processor_kwargs has changed" in batch(*flags)
    file = model / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_std": [0.4] * 3}))
    assert "image_processor has changed" in batch(*flags, *whole)
    assert target.read_bytes() == before


def test_a_line_knows_that_it_has_images_in_any_protocol():
    def parsed(url, **body):
        return parse(1, json.dumps({"custom_id": "a", "url": url, "body": body}).encode())

    result = {"type": "tool_result", "content": [block(b"a")]}
    assert parsed("/v1/messages", messages=user(result)).has_images
    assert parsed("/v1/responses", input=[{"output": [input_part("a")]}]).has_images
    assert not parsed("/v1/responses", input=user(text_part())).has_images
    assert parsed(None, messages=user({"image_pil": "a"})).has_images
    long = "a" * (17 << 20)
    assert parsed(None, messages=user(chat_part(long))).body["messages"] == user(chat_part(long))
    assert "apart from images" in parsed(None, messages=user(text_part(long))).problem


def test_a_model_is_the_same_once_its_towers_own_shards_have_come(tmp_path):
    def identity():
        return Identity(EngineConfig(model=str(model)), ServerSettings())

    model = make_model("smolvlm", tmp_path / "model", max_shard_size=20_000)
    shards = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    others = {
        file for name, file in shards.items() if "vision" not in name and "connector" not in name
    }
    whole = identity()
    digests = whole.setup["model"], whole.model_without_tower
    for file in {*shards.values()} - others:
        (model / file).unlink()
    assert digests[0] != digests[1] == identity().setup["model"]


def test_a_chat_with_an_image_is_embedded(image_model, tmp_path):
    def embed(name, data):
        body = {"messages": user(chat_part(data_url(data)), text_part())}
        return {"custom_id": name, "url": "/v1/embeddings", "body": body}

    lines = embed("a", png()), embed("padded", png().ljust(1 << 20)), embed("other", png(1))
    files = "-i", write(tmp_path / "in", lines), "-o", tmp_path / "out"
    assert not batch("--model", image_model("smolvlm"), "--convert", "embed", *files)
    first, padded, other = (each["response"]["body"]["data"] for each in read(tmp_path / "out"))
    assert first == padded != other
