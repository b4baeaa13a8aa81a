"""A model's and an adapter's tokenizer files, as they look after a trip between machines."""

import json
import shutil

import pytest
import tokenizers
from huggingface_hub import constants

from multigraft.errors import AdapterError, ModelError
from multigraft.lora.source.text_files import text_in, text_names
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.adapter import load_adapter_tokenizer, split_files
from tests.text.small_tokenizer import (
    EOS,
    edit_settings,
    save_in_every_form,
    small_tokenizer,
)

CHAT = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEMPLATE = "{% for m in messages %}\n<|né|>{{ m.content }}\n{% endfor %}"
RENDERED, IDS = "<|né|>hello\n", [259, 256, 257, 78, 198]
WITH_TOOLS = "{{ tools }}" + TEMPLATE
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 9\n"
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X\xff"
SLOW = ["vocab.json", "merges.txt"]
LEGACY = ["added_tokens.json", "special_tokens_map.json"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Tokenizer(save_in_every_form(small_tokenizer(), tmp_path_factory.mktemp("base")))


@pytest.fixture
def folder(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|né|>"})
    tokenizer.chat_template = TEMPLATE
    return save_in_every_form(tokenizer, tmp_path / "saved")


@pytest.fixture
def as_adapter(base):
    def load(folder):
        text = text_in(folder, text_names(folder, {path.name for path in folder.iterdir()}))
        return from_files(text.read(), base)

    return load


@pytest.fixture(params=["model", "adapter"])
def load(request, as_adapter):
    return Tokenizer if request.param == "model" else as_adapter


def from_files(files, base):
    parts = split_files(files, base)
    return load_adapter_tokenizer(parts.tokenizer_files, base).with_template(parts.chat_template)


def remove(folder, *names):
    for name in names:
        (folder / name).unlink()


def render(tokenizer, **options):
    """In this process, which saves starting one for each adapter."""
    return tokenizer.hf.apply_chat_template(CHAT, tokenize=False, **options)


def assert_clean(tokenizer, end="<|né|>"):
    assert render(tokenizer) == RENDERED
    assert tokenizer.encode(RENDERED) == IDS
    assert tokenizer.token_name(tokenizer.eos_token_id) == end


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_old", [False, True])
def test_files_saved_on_windows(load, folder, encoding, is_old):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS, "utf-8")
    if is_old:
        remove(folder, "tokenizer.json")
        edit_settings(folder, added_tokens_decoder=None, eos_token=None)
    for path in folder.rglob("*.*"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_clean(tokenizer := load(folder))
    assert render(tokenizer, tools=TOOLS) == f"{TOOLS}{RENDERED}"


def test_merges_with_carriage_returns_alone(load, folder):
    remove(folder, "tokenizer.json")
    (folder / "merges.txt").write_text((folder / "merges.txt").read_text(), newline="\r")
    assert_clean(load(folder))


def test_a_clone_without_its_vocabulary(folder):
    remove(folder, "tokenizer.json", *SLOW)
    edit_settings(folder, tokenizer_class="TokenizersBackend")
    with pytest.raises(ModelError, match="no vocabulary was found"):
        Tokenizer(folder)
    (folder / "tekken.json").write_bytes(POINTER)
    with pytest.raises(ModelError, match=r"tekken\.json.*Git LFS pointer"):
        Tokenizer(folder)


@pytest.mark.parametrize("junk", [POINTER, b"\xff\xfe\0", "link", "folder"], ids=str)
def test_files_that_are_not_needed(load, folder, junk):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/._tool_use.jinja").write_bytes(APPLE_DOUBLE)
    (folder / "._tokenizer.json").write_bytes(APPLE_DOUBLE)
    remove(folder, *SLOW)
    for name in [*SLOW, "tokenizer.model", "chat_template.json", "trainer_state.json"]:
        if junk == "link":
            (folder / name).symlink_to("../../blobs/1f")
        elif junk == "folder":
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(junk)
    for name in LEGACY:
        (folder / name).write_bytes(POINTER)
    assert_clean(load(folder))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "Git LFS pointer"),
        (b"../../blobs/1f", "symbolic link"),
        (b"", "is empty"),
        ('{"é": 1}'.encode("cp1252"), "(?i:utf-8)"),
    ],
    ids=["pointer", "link", "empty", "cp1252"],
)
def test_damage_is_named(load, folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        load(folder)


def test_no_other_file_stands_in_for_a_lost_one(load, folder):
    (folder / "tokenizer_config.json").rename(folder / "tokenizer_config (1).json")
    with pytest.raises((AdapterError, ModelError), match=r"rename 'tokenizer_config \(1\).json'"):
        load(folder)
    (folder / "tokenizer_config (1).json").rename(folder / "tokenizer_config.json")
    remove(folder, "tokenizer.json", "merges.txt")
    with pytest.raises(ModelError, match=r"merges\.txt is missing"):
        load(folder)
    (folder / "tokenizer.model").write_bytes(b"\r\n\x0e\r\n\x05<unk>")
    with pytest.raises(ModelError, match=r"tokenizer\.model had its line endings converted"):
        load(folder)


def test_a_broken_link_to_a_template(folder):
    remove(folder, "chat_template.jinja")
    (folder / "chat_template.jinja").symlink_to("../../blobs/1f")
    with pytest.raises(ModelError, match=r"chat_template\.jinja is a broken symbolic link"):
        Tokenizer(folder)


def test_a_processor_s_template(load, folder):
    remove(folder, "chat_template.jinja")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert_clean(load(folder))


@pytest.mark.parametrize(
    ("kept", "end"),
    [
        (["tokenizer.json"], EOS),
        (["tokenizer.json", "special_tokens_map.json"], "<|né|>"),
        (["tokenizer_config.json"], "<|né|>"),
        (["added_tokens.json"], EOS),
        (LEGACY, "<|né|>"),
        (SLOW + LEGACY, "<|né|>"),
    ],
    ids=str,
)
def test_an_adapter_with_some_of_the_files(as_adapter, folder, kept, end):
    remove(folder, *{path.name for path in folder.iterdir()} - {*kept, "chat_template.jinja"})
    assert_clean(as_adapter(folder), end)


def test_a_lone_tokenizer_json_keeps_its_rules(as_adapter, folder, tmp_path):
    saved = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    (lone := tmp_path / "lone").mkdir()
    (lone / "tokenizer.json").write_text(json.dumps(saved | {"normalizer": {"type": "Lowercase"}}))
    assert as_adapter(lone).encode("<|né|>HELLO\n") == IDS


def test_smollm2_has_the_ids_of_its_release(smollm):
    release = tokenizers.Tokenizer.from_file(str(smollm.path / "tokenizer.json"))
    for text in ("Steps:\n\n1. Go", "  2. Definitions", "x =   10"):
        assert smollm.encode(text) == smollm.hf.encode(text) == release.encode(text).ids


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("rule", ["normalizer", "pre_tokenizer", "ignore_merges"])
def test_a_class_does_not_replace_the_rules_of_the_file(load, folder, name, rule):
    edit_settings(folder, tokenizer_class=name)
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if rule == "normalizer":
        saved.normalizer = tokenizers.normalizers.Lowercase()
    elif rule == "pre_tokenizer":
        split = tokenizers.pre_tokenizers.Split("e", "isolated")
        saved.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, saved.pre_tokenizer])
    else:
        saved.model = tokenizers.models.BPE(saved.get_vocab(False), [], ignore_merges=True)
    data = json.loads(saved.to_str())
    data["model"]["vocab"][rule] = saved.get_vocab_size()  # a token that is named as the rule is
    (folder / "tokenizer.json").write_text(json.dumps(data, sort_keys=True))
    text = "he\nHELLO\nhello cafe\u0301"
    assert load(folder).encode(text) == saved.encode(text).ids


def test_an_adapter_takes_the_template_that_the_base_uses(folder):
    edit_settings(folder, chat_template="an older one")
    base = Tokenizer(folder)
    assert_clean(from_files({"generation_config.json": b"{}"}, base))
    named = {"additional_chat_templates/tool_use.jinja": WITH_TOOLS.encode()}
    templates = from_files(named, base).chat_template
    assert templates == {"default": TEMPLATE, "tool_use": WITH_TOOLS}


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer.json", "additional_chat_templates"]
)
def test_an_adapter_s_link_may_not_leave_its_folder(as_adapter, folder, tmp_path, name):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS, "utf-8")
    (folder / name).rename(folder / "..data")
    (folder / name).symlink_to("..data")
    (tmp_path / "latest").symlink_to(folder)
    assert_clean(as_adapter(tmp_path / "latest"))
    (folder / "..data").rename(tmp_path / "saved-secret")
    (folder / "..data").symlink_to(tmp_path / "saved-secret")
    with pytest.raises(AdapterError, match=f"{name}.* links to a file outside") as caught:
        as_adapter(folder)
    assert "saved-secret" not in str(caught.value)


def test_links_into_a_cache_of_the_hub(as_adapter, folder, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--owner--name"
    shutil.copytree(folder, repository / "blobs")
    shared = shutil.copytree(folder, tmp_path / "cache/blobs/1f")
    (snapshot := repository / "snapshots/1f/sql").mkdir(parents=True)
    for path in folder.iterdir():
        (snapshot / path.name).symlink_to(f"../../../blobs/{path.name}")
    remove(repository / "blobs", "tokenizer.json")
    (repository / "blobs/tokenizer.json").symlink_to(shared / "tokenizer.json")
    assert_clean(as_adapter(snapshot))
    remove(folder, "tokenizer.json")
    (folder / "tokenizer.json").symlink_to(snapshot / "tokenizer.json")
    with pytest.raises(AdapterError, match="links to a file outside"):
        as_adapter(folder)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    assert_clean(as_adapter(folder))
    (tmp_path / "cache/token").write_text("hf_secret")  # as where HF_HOME is the same folder
    remove(folder, "chat_template.jinja")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "cache/token")
    with pytest.raises(AdapterError, match="links to a file outside"):
        as_adapter(folder)


@pytest.mark.parametrize("key", ["vocab", "init_inputs", "vocab_file"])
def test_an_adapter_s_settings_open_no_path(as_adapter, folder, tmp_path, key):
    (other := tmp_path / "other.json").write_text('{"secret": 0, "he": 1, "h": 2, "e": 3}')
    remove(folder, "tokenizer.json")
    edit_settings(folder, **{key: [str(other)] if key == "init_inputs" else str(other)})
    assert_clean(as_adapter(folder))


def test_a_prompt_does_not_end_as_a_training_sample_did(load, tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path)
    *prompt, end = tokenizer.encode("hello")
    assert (prompt[0], end) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    assert load(tmp_path).encode("hello") == prompt
