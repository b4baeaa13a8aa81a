"""Images reach the engine from each Python front and from the command line."""

import asyncio
import io
import json
import sys

import numpy as np
import pytest
from PIL import Image

from multigraft import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from multigraft.cli.main import main
from multigraft.errors import InvalidRequestError
from tests.compat.conftest import vllm  # noqa: F401
from tests.images.making import picture, prompt

FAMILY = "smolvlm"
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
OPTIONS = {"device": "cpu", "dtype": "float32", "num_threads": 1}
ONE_CROP = {"do_image_splitting": False}
TEXT = prompt(FAMILY)


@pytest.fixture(scope="module")
def reader(image_model):
    with LLM(image_model(FAMILY), **OPTIONS) as llm:
        yield llm


def asked(*images, text="what is that"):
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def with_image(image, **keys):
    return {"prompt": TEXT, "multi_modal_data": {"image": image}, **keys}


def answer(outputs):
    [output] = outputs
    return output.prompt_token_ids, output.outputs[0].cumulative_logprob


def test_a_calls_processor_options_yield_to_a_prompts_own(reader, image_oracle):
    oracle, image = image_oracle(FAMILY), picture()
    split, whole = oracle.tokens(TEXT, [image]), oracle.tokens(TEXT, [image], **ONE_CROP)
    assert split != whole
    prompts = [with_image(image), with_image(image, mm_processor_kwargs={}), "hello"]
    for outputs in (
        reader.generate(prompts, GREEDY, mm_processor_kwargs=ONE_CROP),
        asyncio.run(reader.agenerate(prompts, GREEDY, mm_processor_kwargs=ONE_CROP)),
        reader.embed(prompts, mm_processor_kwargs=ONE_CROP),
    ):
        assert [output.prompt_token_ids for output in outputs[:2]] == [whole, split]
    assert "mm_processor_kwargs" not in prompts[0]


def test_chats_and_pooling_read_the_image(reader, image_oracle):
    oracle, chats = image_oracle(FAMILY), [asked(picture(seed)) for seed in (0, 1)]
    text = "<|im_start|>user\n<image>what is that<|im_end|>\n<|im_start|>assistant\n"
    outputs = reader.chat(chats, GREEDY, mm_processor_kwargs=ONE_CROP)
    for seed, output in enumerate(outputs):
        sample = output.outputs[0]
        rows = oracle.logprobs(output, text, [picture(seed)], **ONE_CROP)[-len(sample.token_ids) :]
        wanted = sum(row[token] for row, token in zip(rows, sample.token_ids, strict=True))
        assert sample.cumulative_logprob == pytest.approx(wanted, abs=1e-3)
    first, second = (output.outputs.embedding for output in reader.embed(chats))
    assert not np.allclose(first, second, atol=1e-3)


def test_streams_and_the_async_engine(reader, image_model):
    request = with_image(picture())
    wanted = reader.generate(request, GREEDY)[0].outputs[0]
    deltas = reader.stream(request, GREEDY)
    assert [token for each in deltas for token in each.outputs[0].token_ids] == wanted.token_ids

    async def last(engine):
        return [output async for output in engine.generate(request, GREEDY, "a")][-1]

    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(image_model(FAMILY), **OPTIONS))
    try:
        assert asyncio.run(last(engine)).outputs[0].cumulative_logprob == wanted.cumulative_logprob
    finally:
        engine.shutdown()


def test_programs_written_for_vllm(vllm, reader, image_model, image_oracle):  # noqa: F811
    from vllm.multimodal.utils import encode_image_url

    image, data = picture(), {"image": picture()}
    expanded = image_oracle(FAMILY).tokens(TEXT, [image])
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "enable_tower_connector_lora": True}
    with vllm.LLM(image_model(FAMILY), **OPTIONS, **options) as llm:
        for request in (
            vllm.TextPrompt(prompt=TEXT, multi_modal_data={"image": [image]}),  # lm-eval's
            vllm.TokensPrompt(prompt_token_ids=expanded, multi_modal_data=data),  # TRL's
            vllm.TokensPrompt(
                prompt_token_ids=llm.get_tokenizer().encode(TEXT), multi_modal_data=data
            ),
            with_image(image, multi_modal_uuids={"image": ["a"]}),
        ):
            wanted = answer(reader.generate(with_image(image), GREEDY))
            assert answer(llm.generate(request, GREEDY)) == wanted
        chat = asked(image)
        wanted = answer(reader.chat(chat, GREEDY, mm_processor_kwargs=ONE_CROP))
        chat[0]["content"][0] = {"type": "image_url", "image_url": {"url": encode_image_url(image)}}
        assert answer(llm.chat(chat, GREEDY, mm_processor_kwargs=ONE_CROP)) == wanted
        with pytest.raises(InvalidRequestError, match="limit_mm_per_prompt"):
            llm.chat(asked(image, image), GREEDY)


def test_vllms_helpers_for_images(vllm):  # noqa: F811
    from vllm.multimodal.image import convert_image_mode, rescale_image_size
    from vllm.multimodal.utils import encode_image_base64, encode_image_url, fetch_image

    clear = Image.new("RGBA", (8, 4), (9, 9, 9, 0))
    assert convert_image_mode(clear, "RGB").getcolors() == [(32, (255, 255, 255))]
    assert convert_image_mode(clear, "L").getcolors() == [(32, 9)]
    assert rescale_image_size(clear, 0.5, Image.Transpose.ROTATE_90).size == (2, 4)
    assert fetch_image(encode_image_url(picture())).tobytes() == picture().tobytes()
    assert fetch_image(encode_image_url(clear, image_mode="RGBA")).getpixel((0, 0)) == (255,) * 3
    assert encode_image_base64(clear).startswith("/9j/")
    with pytest.raises(InvalidRequestError, match=r"PIL\.Image\.open"):
        fetch_image("file:///photo.png")


@pytest.fixture
def command(monkeypatch, capsys, image_model, tmp_path):
    """Gives the output or the error of a command, in a folder that has 0.png and 1.png."""
    for seed in (0, 1):
        picture(seed).save(tmp_path / f"{seed}.png")
    monkeypatch.chdir(tmp_path)

    def run(name, *words, stdin=b""):
        flags = [f"--{key}={value}" for key, value in OPTIONS.items()]
        flags += ["--model", image_model(FAMILY), "--max-tokens", 4, "--temperature", 0]
        monkeypatch.setattr(sys, "argv", ["multigraft", name, *map(str, [*flags, *words])])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or capsys.readouterr().out

    return run


def texts(lines):
    return [json.loads(line)["text"] for line in lines.splitlines()]


def test_generate_shows_its_images_to_each_adapter(command, reader, image_adapter):
    adapters = [image_adapter(FAMILY, seed=seed) for seed in (0, 1)]
    flags = ["--image", "0.png", "--image=1.png", *(f"--adapter={each}" for each in adapters)]
    chats = [asked(picture(0), picture(1))] * 2
    wanted = [each.outputs[0].text for each in reader.chat(chats, GREEDY, lora_request=adapters)]
    assert texts(command("generate", "--json", *flags, stdin=b"what is that\n")) == wanted
    assert len({*wanted}) == 2

    [raw] = reader.generate(with_image(picture(1)), GREEDY)
    found = command("generate", TEXT, "--json", "--raw", "--image", "1.png")
    assert texts(found) == [raw.outputs[0].text]


def test_a_chats_first_message_has_the_image(command, monkeypatch):
    seen, stream = [], LLM.stream

    def watched(llm, chat, *arguments, **options):
        seen.append([isinstance(message["content"], list) for message in chat.messages])
        return stream(llm, chat, *arguments, **options)

    monkeypatch.setattr(LLM, "stream", watched)
    assert "error" not in command("chat", "--image", "0.png", stdin=b"hello\nworld\n/clear\nis\n")
    assert seen == [[True], [True, False, False], [True]]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("absent.png", "--image absent.png cannot be read: No such file"),
        ("cut.png", "--image cut.png is a damaged or truncated PNG"),
        ("http://127.0.0.1/a.png", "download the image first"),
    ],
)
def test_a_bad_file_is_named(command, tmp_path, name, reason):
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    assert reason in command("generate", "hello", "--image", name)
