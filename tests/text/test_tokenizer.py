import copy
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.errors import InvalidRequestError, ModelError
from multigraft.text.tokenizer import Tokenizer

LONG_TEXT = "Hello world, é😀 abc\n" * 500
USER = {"role": "user", "content": "Hi"}


def run_python(script, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("text", ["", "Hello world</s><|im_end|>", LONG_TEXT], ids=len)
@pytest.mark.parametrize("special", [True, False])
def test_encode_equals_transformers(tokenizer, text, special):
    assert tokenizer.encode(text, special) == tokenizer.hf.encode(text, add_special_tokens=special)


def test_lone_surrogate_is_refused(gpt2):
    with pytest.raises(InvalidRequestError, match=r"surrogate.*character 2") as caught:
        gpt2.encode("ab\ud83d")
    str(caught.value).encode()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer.json": "{"},
        {"tokenizer_config.json": '{"tokenizer_class": "ByT5Tokenizer"}'},
        *(
            {"config.json": json.dumps({"model_type": family})}
            for family in ["llama", "gpt2", "qwen2", "gemma", "mpt", "t5"]
        ),
    ],
    ids=str,
)
def test_folder_without_a_tokenizer_is_named(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=re.escape(str(tmp_path))):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_json_file_saved_on_windows(smollm, smollm_folder, tmp_path, name):
    for path in smollm_folder.glob("*.json"):
        encoding = "utf-8-sig" if path.name == name else "utf-8"
        (tmp_path / path.name).write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(LONG_TEXT) == smollm.encode(LONG_TEXT)
    assert tokenizer.render_chat([USER]) == smollm.render_chat([USER])


def test_code_in_the_folder_is_not_run(tmp_path):
    config = {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}, "tokenizer_class": "Custom"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError):
        Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_threads_are_unaffected_by_what_users_do_with_hf(smollm_folder):
    tokenizer = Tokenizer(smollm_folder)
    texts = [LONG_TEXT[:length] for length in range(100, 10_000, 250)]
    expected = [tokenizer.encode(text) for text in texts]
    tokenizer.hf.add_tokens(["Hello world"])

    def encode(text):
        tokenizer.hf(text, truncation=True, max_length=4, split_special_tokens=True)
        return tokenizer.encode(text)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, texts)) == expected
    assert tokenizer.encode("<|im_end|>") == [tokenizer.eos_token_id]


def test_long_text_lets_other_threads_run(gpt2):
    def encode():
        for _ in range(8):  # enough to outlast a pause of the other thread
            if num_turns <= 10:
                gpt2.encode(LONG_TEXT * 100)

    worker, num_turns, interval = threading.Thread(target=encode), 0, sys.getswitchinterval()
    sys.setswitchinterval(100)  # The worker now keeps the GIL unless it lets go.
    try:
        worker.start()
        while worker.is_alive():
            time.sleep(0.001)
            num_turns += 1
    finally:
        sys.setswitchinterval(interval)
    assert num_turns > 10


def test_loads_quietly_without_torch_and_works_after_fork(smollm_folder):
    script = """
import logging, os, pathlib, sys
sys.modules["torch"] = None
from multigraft.text.tokenizer import Tokenizer
assert "transformers" not in sys.modules
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]))
assert not logging.getLogger("transformers").filters
expected = tokenizer.encode("word " * 5000)
if os.fork() == 0:
    os._exit(tokenizer.encode("word " * 5000) != expected)
assert os.wait()[1] == 0
"""
    run_python(script, str(smollm_folder))


def test_token_text(smollm, fallback):
    assert smollm.token_text(smollm.eos_token_id) == "<|im_end|>"
    assert smollm.token_text(len(smollm.hf)) == ""
    texts = [fallback.token_text(index) for index in fallback.encode("Hello\nñ")]
    assert texts == ["<s>", " Hello", "\n", "\ufffd", "\ufffd"]
    assert fallback.eos_token_id is None


def test_every_token_reads_as_in_transformers_and_within_the_bound(smollm):
    texts = [smollm.token_text(index) for index in range(len(smollm.hf))]
    assert texts == smollm.hf.batch_decode([[index] for index in range(len(texts))])
    assert max(map(len, texts)) <= smollm.max_token_chars < 200


def test_chat_uses_the_models_template(smollm):
    assert smollm.render_chat([USER]).endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    messages = [USER, {"role": "assistant", "content": "Well"}]
    prompt = smollm.render_chat(messages, add_generation_prompt=False, continue_final_message=True)
    assert prompt.endswith("assistant\nWell")


def test_chat_options_reach_the_template(gpt2):
    template = "{{ tools }} {{ mood }} {{ messages[0].content }}"
    options = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    assert gpt2.render_chat([USER], tools=[{"a": 1}], **options) == "[{'a': 1}] calm Hi"
    assert gpt2.render_chat([USER], tools=[], **options) == "None calm Hi"


def test_messages_take_the_shape_that_templates_expect(gpt2):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, "b"], "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "c"}], "tool_calls": []},
    ]
    original = copy.deepcopy(messages)
    parsed_call = {"id": "1", "function": {"name": "f", "arguments": {"x": 1}}}
    assert json.loads(gpt2.render_chat(messages, chat_template="{{ messages | tojson }}")) == [
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [parsed_call]},
        {"role": "assistant", "content": "c"},
    ]
    assert messages == original


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([], "messages must"),
        ("Hi", "messages must"),
        ([USER, "Hi"], "messages[1] must"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{**USER, "content": 0}], "messages[0].content"),
        ([{**USER, "content": [1]}], "content[0] must"),
        ([{**USER, "content": [{"type": "image_url"}]}], "image_url"),
        ([{**USER, "content": [{"type": "text"}]}], "content[0].text"),
        ([{**USER, "tool_calls": "f"}], "tool_calls must"),
        ([{**USER, "tool_calls": [{}]}], "tool_calls[0] must"),
        ([{**USER, "tool_calls": [{"function": {"arguments": "{"}}]}], "function.arguments"),
    ],
)
def test_bad_messages_are_refused_by_field(smollm, messages, named):
    with pytest.raises(InvalidRequestError, match=re.escape(named)):
        smollm.render_chat(messages)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "no chat template"),
        ({"chat_template": "{% if"}, "TemplateSyntaxError"),
        ({"chat_template": "{{ 1 / 0 }}"}, "ZeroDivisionError"),
        ({"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "must alternate"),
        ({"chat_template": "x", "chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ({"chat_template": "x", "continue_final_message": True}, "add_generation_prompt=False"),
    ],
)
def test_template_failures_are_the_requests(gpt2, options, said):
    with pytest.raises(InvalidRequestError, match=said):
        gpt2.render_chat([USER], **options)
