"""From a prompt with images to a request with spans, beside transformers' processors."""

import base64
import io
import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from multigraft import LLM, PoolingParams, SamplingParams
from multigraft.core.request import Tenant
from multigraft.engine.inputs import Chat, RawRequest, TokenizeOptions
from multigraft.errors import InvalidRequestError
from multigraft.media import pictures, reader
from multigraft.media.families import Layout
from multigraft.media.placeholders import expanded_tokens
from multigraft.text.tokenizer_files.folder import read_chat_template
from multigraft.utils.deferred import run
from tests.images.making import FAMILIES, KINDS, picture, prompt

PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
SETTINGS = [
    *((family, {}) for family in (*FAMILIES, "smolvlm2")),
    ("smolvlm", {"do_image_splitting": False}),
    ("smolvlm", {"size": {"longest_edge": 100}}),
    ("gemma3", PAN),
    ("gemma4", {"max_soft_tokens": 140}),
    ("qwen3_5", {"size": {"shortest_edge": 1024, "longest_edge": 4096}}),
]
SIZES = (56, 40), (31, 97), (1, 1), (3, 3), (40, 1), (49, 25)


@pytest.fixture(scope="module")
def engines(image_model):
    with ExitStack() as stack:
        yield cache(lambda family: stack.enter_context(LLM(image_model(family), dtype="float32")))


def processed(llm, *prompts, params=None, adapter=None, **fields):
    requests = [RawRequest("", each, params, adapter, **fields) for each in prompts]
    handle, found = llm.engine.generate(requests, streaming=False), []
    handle.on_processed = found.append
    run(handle.process())
    return found if len(found) > 1 else found[0]


def with_images(text, images, **options):
    key = "prompt" if isinstance(text, str) else "prompt_token_ids"
    return {key: text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def url_part(image):
    url = "data:image/png;base64," + base64.b64encode(png(image)).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def said(*content, role="user"):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": role, "content": parts}


def digests(each):
    return [span.image.digest for span in each.request.images if not span.crop]


@pytest.fixture
def decodings(monkeypatch):
    calls, real = [], pictures._rgb
    monkeypatch.setattr(pictures, "_rgb", lambda *given: calls.append(1) or real(*given))
    return calls


@pytest.mark.parametrize("family, options", SETTINGS)
def test_tokens_and_patches_are_the_processors(engines, image_oracle, family, options):
    llm, images = engines(family), [picture(seed, size) for seed, size in enumerate(SIZES)]
    place = KINDS[family].placeholder
    text = f"{place}{place}\n{place}\n\nhello\n{place} world{place}?{place}"
    wanted = image_oracle(family).inputs(text, images, **options)
    tokens = wanted["input_ids"][0].tolist()
    request = processed(llm, with_images(text, images, **options)).request
    assert [*request.prompt] == tokens
    filled = [i for i, token in enumerate(tokens) if token == llm.engine.model.vision.image_token]
    assert [i for span in request.images for i in range(span.start, span.stop)] == filled
    crops = [span.image.read()[span.crop].values.ravel() for span in request.images]
    values = wanted["pixel_values"].numpy()
    if family == "gemma4":
        values = values[wanted["image_position_ids"][..., 0].numpy() >= 0]
    elif family == "smolvlm2":
        values = values[..., :24, :24]
    # The tests of logprobs cover the order within a crop.
    for mine, theirs in zip(
        crops, np.split(values.ravel(), np.cumsum([*map(len, crops)])), strict=False
    ):
        np.testing.assert_array_equal(np.sort(mine), np.sort(theirs))
    assert sum(map(len, crops)) == values.size
    again = processed(llm, with_images(tokens, images, **options)).request
    assert (again.prompt, again.images) == (request.prompt, request.images)


@pytest.mark.parametrize("family", FAMILIES)
def test_token_ids_with_one_placeholder_an_image(engines, image_oracle, family):
    llm, images, place = engines(family), [picture(), picture(1)], KINDS[family].placeholder
    text = f"hello\n{place}{place}\nworld"
    each = processed(llm, with_images(llm.get_tokenizer().encode(text), images))
    assert [*each.request.prompt] == image_oracle(family).tokens(text, images)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_keeps_each_image_in_its_place(engines, image_oracle, family):
    llm, images = engines(family), [picture(seed, SIZES[seed % 2]) for seed in range(4)]
    messages = [
        {"role": "system", "content": "hello"},
        said("what", url_part(images[0]), "is", "that", {"image_pil": images[1], "uuid": "a"}),
        {"role": "assistant", "content": "world"},
        said({"type": "image", "image": png(images[2]), "uuid": "a"}, role="tool"),
        said({"type": "input_image", "image_url": url_part(images[3])["image_url"]["url"]}, "and"),
    ]
    image = {"type": "image"}
    plain = [messages[0], said("what", image, "is", "that", image), messages[2]]
    plain += [said(image, role="tool"), said(image, "and")]
    oracle = image_oracle(family)
    text = oracle.processor.apply_chat_template(plain, add_generation_prompt=True)
    each = processed(llm, Chat(messages))
    assert (each.text, [*each.request.prompt]) == (text, oracle.tokens(text, images))
    assert [one.pixels().tobytes() for one in each.pictures] == [one.tobytes() for one in images]
    assert len({*digests(each)}) == 4
    assert run(llm.engine.tokenize(Chat(messages), None, None))[0] == [*each.request.prompt]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_placeholder_typed_in_a_chat_stays_text(engines, family):
    llm, typed = engines(family), KINDS[family].placeholder + KINDS[family].tokens["image_token"]
    plain, quoting = (
        processed(llm, Chat([said(text, url_part(picture()))])).request for text in ("a", typed)
    )
    token = llm.engine.model.vision.image_token
    assert quoting.prompt.count(token) == plain.prompt.count(token)
    assert quoting.images[0].start > plain.images[0].start + 2


def test_templates_that_take_strings_drop_images_or_move_them(engines):
    llm, part = engines("smolvlm"), url_part(picture())

    def text(template, *messages):
        return processed(llm, Chat(messages, {"chat_template": template})).text

    loop = "{% for m in messages %}BODY{% endfor %}"
    assert text(loop.replace("BODY", "{{ m.content }}"), said("a", part, "b")) == "a\n<image>\nb"
    parts = "{% for p in m.content %}{{ p.text or ('<image>' if m.role == 'user') }}{% endfor %}"
    with pytest.raises(InvalidRequestError, match=r"leaves out the image messages\[1\].content\[1"):
        text(loop.replace("BODY", parts), said(part), said("<image>", part, role="system"))
    with pytest.raises(InvalidRequestError, match="change places"):
        text(loop.replace("BODY", parts).replace("messages", "messages|reverse"), *[said(part)] * 2)
    with pytest.raises(InvalidRequestError, match="writes 2 of the placeholder"):
        text(loop.replace("BODY", parts * 2), said(part))


ONE, IMAGE = prompt("smolvlm"), picture()
REFUSED = {
    "2 of the placeholder <image> and 1": with_images(prompt("smolvlm", 2), IMAGE),
    "0 of the placeholder <image> and 1": with_images([5, 6], IMAGE),
    "has no image": with_images(ONE, []),
    "101 images, and the limit is 100": with_images(ONE * 101, [IMAGE] * 101),
    "mm_processor_kwargs is 'do_rescale'": with_images(ONE, IMAGE, do_rescale=False),
    "longest_edge is 5000": with_images(ONE, IMAGE, size={"longest_edge": 5000}),
    r"\['image'\]\[1\] is a damaged": with_images(ONE * 2, [IMAGE, png(IMAGE)[:-99]]),
    "multi_modal_data is 'video'": {"prompt": ONE, "multi_modal_data": {"video": IMAGE}},
    r"Embeddings \(image_embeds": with_images(ONE, {"image_embeds": 1}),
    "uuids do not stand": with_images("a", None) | {"multi_modal_uuids": {"image": ["a"]}},
    "a uuid does not": Chat([said({"type": "image_url", "image_url": None, "uuid": "a"})]),
    r"content\[1\] is audio": Chat([said("a", {"type": "input_audio", "input_audio": {}})]),
    "is video": Chat([said({"video_url": {"url": "data:,"}})]),
    r"embeddings \(image_embeds": Chat([said({"type": "image_embeds", "image_embeds": "a"})]),
    "max_pixels is not": Chat([said({"type": "image", "image": IMAGE, "max_pixels": 9})]),
    "allowed_local_media_path": Chat([said({"type": "image", "path": "cat.png"})]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(engines, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        processed(engines("smolvlm"), REFUSED[cause])


def test_ids_that_were_expanded_for_another_shape_are_refused(engines, image_oracle):
    tokens = image_oracle("smolvlm").tokens(ONE, [picture(0, (90, 20))])
    with pytest.raises(InvalidRequestError, match="do not match the layout"):
        processed(engines("smolvlm"), with_images(tokens, picture(0, (20, 90))))


def test_a_shape_or_a_token_that_the_model_cannot_take(engines):
    with pytest.raises(InvalidRequestError, match=r"300 by 1 pixels.*aspect ratio"):
        processed(engines("qwen3_5"), with_images(prompt("qwen3_5"), picture(0, (300, 1))))
    with pytest.raises(InvalidRequestError, match="outside its images"):
        processed(engines("gemma3"), with_images(prompt("gemma3") + "<image_soft_token>", IMAGE))


def test_a_bidirectional_crop_must_fit_a_step(image_model):
    given = with_images(prompt("gemma4"), IMAGE, max_soft_tokens=140)
    with LLM(image_model("gemma4"), max_num_batched_tokens=96, max_num_seqs=4) as llm:
        assert processed(llm, with_images(prompt("gemma4"), IMAGE)).request.images
        with pytest.raises(InvalidRequestError, match="max_num_batched_tokens"):
            processed(llm, given)


def test_gemmas_line_breaks_join_those_beside_a_placeholder():
    names = ["a", "<start>", "<soft>", *("\n" * count for count in range(1, 7))]

    def encode(text):
        return [names.index(each) for each in re.findall(r"a|<\w+>|\n+", text)]

    layout, text = Layout((), "\n\n<start><soft>\n\n"), "a\n<start><start>\n\n<start>\na"
    found = expanded_tokens(encode(text), 1, [layout] * 3, encode, names.__getitem__)
    assert found == encode(text.replace("<start>", layout.text))


def test_smolvlms_template_is_its_processors(tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": "with images"}')
    settings = {"chat_template": "Llama's"}
    assert read_chat_template(tmp_path, settings) == "Llama's"
    settings["processor_class"] = "Idefics3Processor"
    assert read_chat_template(tmp_path, settings) == "with images"


def test_a_rotated_photo_has_the_upright_layout(engines):
    exif = (wide := picture(0, (90, 20))).getexif()
    exif[0x0112] = 6
    sources = png(wide, exif=exif), picture(0, (20, 90))
    first, second = processed(engines("smolvlm"), *(with_images(ONE, each) for each in sources))
    assert first.request.prompt == second.request.prompt
    assert len(first.request.images[0].image.read()) == len(first.request.images)


@pytest.mark.parametrize("params", [None, PoolingParams(task="embed")])
def test_truncation_cuts_text_and_never_an_image(engines, params):
    llm, given = engines("smolvlm"), with_images("hello world hello<image>what is that", IMAGE)
    whole = processed(llm, given, params=params).request
    before = whole.images[0].start - 2  # The tags of its first crop

    def cut(count):
        options = TokenizeOptions(truncate_to=len(whole.prompt) - count, keeps_start=False)
        return processed(llm, given, params=params, tokenize=options).request

    assert cut(before).images == tuple(s._replace(start=s.start - before) for s in whole.images)
    for count in (before + 1, before + 5, len(whole.prompt) - 2):
        with pytest.raises(InvalidRequestError, match="would cut an image"):
            cut(count)


def test_pooling_takes_a_chat_with_images(engines):
    chat = Chat([said(url_part(IMAGE), "hello")], {"add_generation_prompt": False})
    pooled = processed(engines("smolvlm"), chat, params=PoolingParams(task="embed")).request
    generating = processed(engines("smolvlm"), chat, params=SamplingParams()).request
    assert pooled.images and (pooled.prompt, pooled.images) == (
        generating.prompt,
        generating.images,
    )


def test_a_pooler_that_puts_texts_in_its_template_puts_their_images_there(engines, monkeypatch):
    llm, params = engines("qwen3_5"), PoolingParams(task="embed")
    wanted = processed(llm, Chat([said("a", {"image_pil": IMAGE}, "b")]), params=params).request
    model = llm.engine.model
    model = replace(model, pooler=replace(model.pooler, chat_template_kwargs="{}"))
    monkeypatch.setattr(llm.engine._input_processor, "_model", model)
    given = with_images(f"a{KINDS['qwen3_5'].placeholder}b", IMAGE)
    found = processed(llm, given, params=params).request
    assert (found.prompt, found.images) == (wanted.prompt, wanted.images)


def test_resizing_takes_its_turn_with_decoding(engines, monkeypatch):
    sizes, real = [], reader.ImageReader.run
    llm, image = engines("smolvlm"), picture(22, (57, 41))
    processed(llm, with_images(ONE, IMAGE))  # loads the processor
    monkeypatch.setattr(reader.ImageReader, "run", lambda *a: sizes.append(a[2]) or real(*a))
    processed(llm, with_images(ONE, image)).request.images[0].image.read()
    assert sizes == [image.size] * 2


def test_what_is_over_a_limit_is_not_decoded(engines, decodings, monkeypatch):
    llm, files = engines("smolvlm"), [png(picture(seed)) for seed in (20, 21)]
    for given in (
        with_images(ONE, files[0], size={"longest_edge": 4096}),
        with_images(ONE + " hello" * 2020, files[0]),
    ):
        with pytest.raises(InvalidRequestError, match=r"maximum context length.*with its images"):
            processed(llm, given)
    for limit, unit in (("MAX_TOTAL_PIXELS", "pixels"), ("MAX_TOTAL_BYTES", "bytes")):
        monkeypatch.setattr(reader, limit, len(files[0]) if unit == "bytes" else 56 * 40)
        with pytest.raises(InvalidRequestError, match=rf"\[1\] takes .* {unit} in all"):
            processed(llm, with_images(ONE * 2, files))
    assert not decodings


def test_a_picture_is_decoded_once_for_a_call_and_a_file_once_for_a_tenant(engines, decodings):
    llm, image = engines("smolvlm"), picture(30)
    twenty = processed(llm, *(with_images(ONE + "?" * n, image) for n in range(20)))
    assert len(decodings) == len({id(each.request.images[0].image) for each in twenty}) == 1
    for name, total in (("a", 2), ("a", 2), ("b", 3)):
        each = processed(llm, Chat([said(url_part(image))]), tenant=Tenant(name))
        assert len(decodings) == total
    assert each.request.images[0].image.num_bytes == len(png(image))


def test_settings_are_in_the_digest(engines):
    prompts = [with_images(ONE, IMAGE, size={"longest_edge": edge}) for edge in (47, 48)]
    first, second = processed(engines("smolvlm"), *prompts)
    assert first.request.prompt == second.request.prompt and digests(first) != digests(second)


def test_a_request_whose_adapter_was_saved_again_does_not_read_again(
    image_model, image_adapter, tmp_path
):
    (path := tmp_path / "a.png").write_bytes(png(IMAGE))
    adapter = shutil.copytree(image_adapter("smolvlm"), tmp_path / "adapter")
    with LLM(image_model("smolvlm"), allowed_local_media_path=str(tmp_path)) as llm:
        raw = RawRequest("", with_images(ONE, path), SamplingParams(max_tokens=1), str(adapter))
        handle, found = llm.engine.generate([raw], streaming=False), []
        handle.on_processed = found.append
        run(handle.process())
        path.unlink()
        shutil.rmtree(adapter)
        shutil.copytree(image_adapter("smolvlm", seed=1), adapter, copy_function=shutil.copy)
        assert [output.error for _, output in handle.outputs()] == [None]
    assert len(found) == 2 and digests(found[0]) == digests(found[1])


def test_an_adapter_brings_its_template_and_image_settings(engines, image_adapter, tmp_path):
    llm, folder = engines("smolvlm"), shutil.copytree(image_adapter("smolvlm"), tmp_path / "a")
    parts = "{% for p in messages[0].content %}{{ p.text or '<image>' }}!{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": parts}))
    settings = KINDS["smolvlm"].image_options | {"do_image_splitting": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    chat = Chat([said("a", {"type": "image", "image": IMAGE})])
    each = processed(llm, chat, adapter=str(folder))
    assert (each.text, len(each.request.images)) == ("a!<image>!", 1)
    other = shutil.copytree(folder, tmp_path / "b")
    (other / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0, 0, 0]}))
    with pytest.raises(InvalidRequestError, match="image_mean"):
        processed(llm, chat, adapter=str(other))


def test_options_and_models_that_rule_out_images(image_model, tiny_model):
    for model, options, cause in (
        (tiny_model, {}, "no vision tower"),
        (image_model("smolvlm"), {"language_model_only": True}, "language_model_only"),
    ):
        with LLM(model, **options) as llm, pytest.raises(InvalidRequestError, match=cause):
            processed(llm, Chat([said(url_part(IMAGE))]))


def test_the_processors_files_are_read_at_the_first_image(engines, image_model, tmp_path):
    folder = shutil.copytree(image_model("smolvlm"), tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "chat_template.jinja").rename(tmp_path / "template")
    whole = {"chat_template": (tmp_path / "template").read_text()}
    (folder / "processor_config.json").write_text(json.dumps(whole))
    chat = Chat([said(url_part(IMAGE))])
    with LLM(folder) as llm:
        with pytest.raises(InvalidRequestError, match="preprocessor_config") as error:
            processed(llm, chat)
        assert str(tmp_path) not in str(error.value)
        whole = json.dumps({"image_processor": settings}, indent=1)
        (folder / "processor_config.json").write_text(whole, "utf-8-sig", newline="\r\n")
        assert (
            processed(llm, chat).request.prompt
            == processed(engines("smolvlm"), chat).request.prompt
        )
