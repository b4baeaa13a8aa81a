"""Models that reason, read images or have no chat template."""

import base64
import shutil
from itertools import pairwise

import pytest
import transformers
from playwright.sync_api import expect

from tests.images.making import make_model, picture
from tests.server.page.using import (
    ENDED,
    MARKUP,
    answers,
    ask,
    chat,
    completion,
    follow_up,
    give_key,
    picks,
)
from tests.server.running import serving

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"
PASTE = """(field, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


@pytest.fixture(scope="module")
def reasoner(tiny_model, make_adapter, tmp_path_factory):
    """Each token gives the next of one answer. The adapter's template opens the reasoning."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("reasoner") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE + ":"
    tokens = [*tokenizer.encode("|:<think>Let me see</think>Yes"), tokenizer.eos_token_id]
    config = transformers.AutoConfig.from_pretrained(folder, vocab_size=len(tokenizer))
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for at, (token, following) in enumerate(pairwise(tokens)):
        model.model.embed_tokens.weight[token, at] = model.lm_head.weight[following, at] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    adapter = make_adapter(folder, targets=["q_proj"])
    (adapter / "chat_template.jinja").write_text(TEMPLATE + "<think>")
    return folder, "--served-model-name", "base", "--lora-modules", f"opened={adapter}"


@pytest.mark.parametrize("flags", [(), ("--reasoning-parser", "qwen3")])
def test_reasoning_is_folded_and_left_out_of_the_next_turn(reasoner, visit, flags):
    with serving(*reasoner, *flags) as server:
        page = visit(server)
        ask(page, "Well?", 20)
        assert answers(page, 2) == [["Yes"], ["Yes"]]
        reasoning = page.locator(".reasoning")
        expect(reasoning).to_have_text(["Let me see"] * 2)
        expect(reasoning.first).to_be_hidden()
        page.get_by_text("Reasoning").first.press("Enter")
        expect(reasoning.first).to_be_visible()

        with page.expect_request("**/chat/completions") as sent:
            follow_up(page, "Sure?")
        said = [message["content"] for message in sent.value.post_data_json["messages"]]
        assert said == ["Well?", "Yes", "Sure?"]
        answers(page, 2)

        ask(page, "Well?", 3)
        assert answers(page, 2)[0] == [""]
        expect(reasoning.first).to_have_text("Let me")
        expect(page.locator(".state").first).to_have_text("Cut off")


def test_a_cut_by_the_server_does_not_point_to_max_tokens(tiny_model, visit):
    with serving(tiny_model, "--override-generation-config", '{"max_new_tokens": 2}') as server:
        page = visit(server)
        ask(page, "Once upon", 8)
        expect(page.locator(".state")).to_have_text("Cut off at the server's limit")
        expect(page.get_by_role("button", name="at Max tokens")).to_be_hidden()


def test_an_image_goes_with_its_turn_and_a_bad_one_is_named(tiny, visit, tmp_path):
    page = visit(tiny)
    expect(page.get_by_role("article")).to_have_count(4)
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()

    def attach(data):
        (tmp_path / "image.png").write_bytes(data)
        with page.expect_file_chooser() as chooser:
            page.locator("#ask").get_by_role("button", name="Add image").press("Enter")
        chooser.value.set_files(tmp_path / "image.png")

    files, questions = [], []
    for seed, text in enumerate(["what is that", "hello"]):
        picture(seed).save(tmp_path / "picture.png")
        files.append((tmp_path / "picture.png").read_bytes())
        url = f"data:image/png;base64,{base64.b64encode(files[-1]).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        questions.append([image, {"type": "text", "text": text}])

    with serving(make_model("smolvlm", tmp_path / "model")) as server:
        page = visit(server)
        attach(files[0])
        expect(page.locator("#ask img")).to_have_js_property("naturalWidth", 56)
        ask(page, "what is that", 8)
        answers(page, 1)
        page.get_by_label("Follow-up").evaluate(PASTE, [*files[1]])
        follow_up(page, "hello")
        expected = chat(server, None, questions, 8)
        assert answers(page, 1) == [expected]
        expect(page.locator(".question img").last).to_be_visible()

        page.get_by_role("button", name="Remove image").click()
        ask(page, "what is that", 8)
        assert answers(page, 1) == [chat(server, None, ["what is that"], 8)] != [expected[:1]]

        attach(bytes(33 << 20))
        expect(page.get_by_role("alert")).to_contain_text("32 MiB")
        attach(b"%PDF-1.7")
        ask(page, "what is that", 8)
        expect(page.get_by_role("alert")).to_contain_text("is a PDF")


def test_only_a_model_with_no_template_gets_plain_text(crowded, visit):
    page = visit(crowded, picks("Tenant-0", "Tenant-998"))
    give_key(page)
    ask(page, "Once upon", 6)
    answers(page, 2)
    follow_up(page, "And then")
    first = completion(crowded, "Once upon", 6, "Tenant-0")
    second = completion(crowded, f"Once upon{first}\nAnd then", 6, "Tenant-0")
    chatted = chat(crowded, "Tenant-998", ["Once upon", "And then"], 6)
    assert answers(page, 2) == [[first, second], chatted]
    plain, chatting = page.get_by_role("article").all()
    expect(plain.get_by_text("no chat template").first).to_be_visible()
    expect(chatting.get_by_text("no chat template").first).to_be_hidden()


def test_a_broken_adapter_named_in_markup_fails_alone(crowded, visit):
    page = visit(crowded, picks("Tenant-0", f"Z{MARKUP}"))
    give_key(page)
    ask(page, "Once upon", 6)
    expect(page.locator(".state")).to_have_text([ENDED, "Failed"])
    broken = page.get_by_role("article").last
    expect(broken.get_by_role("heading")).to_contain_text(MARKUP)
    expect(broken.get_by_role("alert")).to_contain_text(MARKUP)
    page.get_by_label("Search models").fill("img")
    expect(page.locator("#models label")).to_contain_text(MARKUP)
    expect(page.locator("main img[src]")).to_have_count(0)
