"""An adapter's own tokenizer, chat template and end tokens, beside requests that have none."""

import codecs
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

from multigraft import LLM, SamplingParams
from multigraft.errors import AdapterError, GenerationError, InvalidRequestError
from multigraft.text import vocabulary
from multigraft.utils.deferred import run
from tests.lora.fake_clock import wait_for_whole_saves
from tests.lora.speaker import ASK, CHAT, END, RENDERED, SAY, TEMPLATE, make_speaker
from tests.oracle import all_tokens, largest_error

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=5, prompt_logprobs=5)


@pytest.fixture(scope="module")
def speaker(tiny_model, tmp_path_factory):
    return make_speaker(tiny_model, tmp_path_factory.mktemp("speaker"))


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, dtype="float32", num_threads=1, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture
def loads(monkeypatch):
    """The files from which adapters' tokenizers are loaded."""
    files, real = [], vocabulary.load_adapter_tokenizer
    monkeypatch.setattr(
        vocabulary, "load_adapter_tokenizer", lambda *a: (files.append(a[0]), real(*a))[1]
    )
    return files


def ask(llm, adapter, prompt="Hello", **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 3} | params)
    return llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)[0]


def vocabulary_of(llm, adapter):
    return run(llm.engine.resolve_adapters(adapter)).vocabulary


def chat(llm, adapter):
    return llm.chat(CHAT, SCORED, lora_request=adapter, use_tqdm=False)[0]


def test_a_batch_with_the_base_equals_peft_and_each_alone(tiny, speaker):
    base, own = tiny.chat([CHAT] * 2, SCORED, lora_request=[None, speaker.path], use_tqdm=False)
    assert own.prompt == RENDERED
    assert own.prompt_token_ids == speaker.tokenizer.encode(RENDERED)
    assert own.prompt_logprobs[-1][speaker.token(SAY)].decoded_token == SAY
    assert base.prompt == tiny.get_tokenizer().apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    with torch.no_grad():
        logits = speaker.live(torch.tensor([all_tokens(own)[:-1]])).logits[0]
    assert largest_error(own, logits.double().log_softmax(-1).numpy()) < 1e-3
    for output in (base, own):
        alone = chat(tiny, output.lora_request)
        assert (alone.outputs, alone.prompt_logprobs) == (output.outputs, output.prompt_logprobs)


def test_added_tokens_are_text_and_the_end_token_ends(tiny, speaker):
    says = ask(tiny, speaker.path, logit_bias={speaker.token(SAY): 100}).outputs[0]
    assert (says.text, says.finish_reason) == (SAY * 3, "length")
    bias = {speaker.token(END): 100}
    ends = ask(tiny, speaker.path, logit_bias=bias).outputs[0]
    assert (ends.token_ids, ends.text, ends.finish_reason) == ([*bias], "", "stop")
    assert len(ask(tiny, speaker.path, logit_bias=bias, min_tokens=2).outputs[0].token_ids) == 3
    assert tiny.get_tokenizer(speaker.path).eos_token == END != tiny.get_tokenizer().eos_token


def test_other_requests_neither_emit_nor_send_them(tiny, speaker, tiny_model, make_adapter):
    size, plain = len(tiny.get_tokenizer()), make_adapter(tiny_model)
    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1, detokenize=False)
    adapters = [None, speaker.path, plain]
    outputs = tiny.generate([[5, 6]] * 3, params, lora_request=adapters, use_tqdm=False)
    for output, wanted in zip(outputs, (size, size + 3, size), strict=True):
        for position in (output.prompt_logprobs[1], output.outputs[0].logprobs[0]):
            assert position.keys() == set(range(wanted))
    for adapter in (None, plain):
        assert max(ask(tiny, adapter, ASK).prompt_token_ids) < size
        for name, value in [
            ("prompt", {"prompt_token_ids": [size]}),
            ("logit_bias", {size: 1}),
            ("allowed_token_ids", [size]),
            ("stop_token_ids", [size]),
        ]:
            with pytest.raises(InvalidRequestError, match=name):
                ask(tiny, adapter, **{name: value})


def test_a_live_model_with_its_tokenizer_is_its_folder(tiny, speaker):
    tiny.load_adapter("live", speaker.live, tokenizer=speaker.tokenizer)
    live, saved = chat(tiny, "live"), chat(tiny, speaker.path)
    assert (live.outputs, live.adapter_digest) == (saved.outputs, saved.adapter_digest)
    tiny.load_adapter("live", speaker.live)
    with pytest.raises(AdapterError, match="pass tokenizer to load_adapter"):
        chat(tiny, "live")
    for source, tokenizer in ((speaker.path, speaker.tokenizer), (speaker.live, "name")):
        with pytest.raises(InvalidRequestError, match="tokenizer"):
            tiny.load_adapter("live", source, tokenizer=tokenizer)
    tiny.unload_adapter("live")


def test_a_template_or_end_token_alone_is_part_of_the_version(tiny, tiny_model, make_adapter):
    path = make_adapter(tiny_model)
    plain = chat(tiny, path)
    (path / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + TEMPLATE.encode())
    templated = chat(tiny, path)
    assert templated.prompt == RENDERED != plain.prompt
    first = templated.outputs[0].token_ids[0]
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    ended = chat(tiny, path)
    assert (ended.outputs[0].token_ids, ended.outputs[0].finish_reason) == ([first], "stop")
    assert len({output.adapter_digest for output in (plain, templated, ended)}) == 3


def test_new_weights_wait_for_the_files_that_a_trainer_saves_last(
    tiny, tiny_model, make_adapter, tmp_path, monkeypatch
):
    wait_for_whole_saves(monkeypatch)
    path = make_adapter(tiny_model)
    ends = path / "generation_config.json"
    ends.write_text('{"eos_token_id": 5}')
    assert 5 in vocabulary_of(tiny, path).end_tokens
    make_adapter(tiny_model, seed=1, path=path)
    (new := tmp_path / "new").write_text('{"eos_token_id": 6}')
    (trainer := threading.Timer(0.2, new.replace, [ends])).start()
    assert 6 in vocabulary_of(tiny, path).end_tokens
    trainer.join()


def test_a_thousand_adapters_share_one_tokenizer(tiny, tiny_model, make_adapter, tmp_path, loads):
    first = make_adapter(tiny_model, targets=["q_proj"])
    (first / "chat_template.jinja").write_text(f"shared by a thousand{TEMPLATE}")
    paths = [shutil.copytree(first, tmp_path / str(number)) for number in range(1000)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(partial(vocabulary_of, tiny), paths)]
    assert len({id(each.tokenizer) for each in found}) == 1
    assert not loads
    assert chat(tiny, paths[-1]).prompt == f"shared by a thousand{RENDERED}"


def test_blends(tiny, speaker, tiny_model, make_adapter):
    plain, usual, one, other = (make_adapter(tiny_model, seed=seed) for seed in range(4))
    # As a Trainer does, which changes the files and not their meaning.
    transformers.AutoTokenizer.from_pretrained(tiny_model, padding_side="left").save_pretrained(
        usual
    )
    (one / "chat_template.jinja").write_text(TEMPLATE)
    (other / "chat_template.jinja").write_text("other")
    assert chat(tiny, {usual: 1, one: 0.5, plain: 0.5}).prompt == RENDERED
    with pytest.raises(AdapterError, match=f"{one} and {other} cannot be blended.*template"):
        chat(tiny, {one: 1, other: 1})
    for blend in ({speaker.path: 0.5}, {speaker.path: 1, plain: 1}):
        with pytest.raises(AdapterError, match=f"{speaker.path} uses added_tokens.*strength 1"):
            chat(tiny, blend)
    assert chat(tiny, {speaker.path: 1}).outputs == chat(tiny, speaker.path).outputs


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", "{", "no usable tokenizer"),
        ("generation_config.json", '{"eos_token_id": "x"}', ": generation_config.json: eos_token"),
    ],
)
def test_bad_files_are_refused(tiny, tiny_model, make_adapter, name, text, message):
    path = make_adapter(tiny_model)
    (path / name).write_text(text)
    with pytest.raises(AdapterError, match=f"^{path}.*{message}"):
        tiny.load_adapter("bad", path)
    assert "bad" not in tiny.list_adapters()


def test_a_folder_rewritten_after_its_tokenizer_was_dropped(tiny, tiny_model, make_adapter):
    path = make_adapter(tiny_model)
    (path / "chat_template.jinja").write_text(f"old{TEMPLATE}")
    assert chat(tiny, path).prompt == f"old{RENDERED}"
    tiny.engine._vocabularies.close()
    (path / "chat_template.jinja").write_text(f"new{TEMPLATE}")
    assert chat(tiny, path).prompt == f"new{RENDERED}"


def test_a_tokenizer_that_panics_fails_only_its_request(tiny, speaker, tmp_path):
    folder = shutil.copytree(speaker.path, tmp_path / "panics")
    path = folder / "tokenizer.json"
    strip = {"type": "Strip", "content": "a", "start": 0, "stop": 3}  # reads before a short token
    path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder": strip}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    expected = ask(tiny, None).outputs
    with pytest.raises(GenerationError, match="tokenizer failed"):
        ask(tiny, folder, "a")
    assert ask(tiny, None).outputs == expected
