"""A GGUF file's tokenizer gives the ids and the text of the one that it was made from."""

import gc
import shutil
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from multigraft.api.engine_config import EngineConfig
from multigraft.compat.small_parts import get_tokenizer
from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.container import open_gguf
from multigraft.text.tokenizer import Tokenizer, open_tokenizer
from multigraft.text.tokenizer_files.gguf.load import gguf_tokenizer_digest
from tests.fuzzing import fuzz
from tests.model.gguf.convert_tokenizer import convert_tokenizer
from tests.model.gguf.writing import write
from tests.model.mock_hub import mock_hub
from tests.text.chat.test_renderer import CHAT
from tests.text.test_vocabulary import children
from tests.text.tokenizer_files.gguf.originals import KINDS, TEMPLATE, texts, trained_pieces

KEY = "tokenizer.ggml."


def assert_alike(tokenizer, original):
    added = original.get_added_tokens_decoder()
    assert tokenizer.backend.get_vocab() == original.get_vocab()
    assert tokenizer.token_bytes.special_ids == {i for i, t in added.items() if t.special}
    for text in texts(1, 200, [token.content for token in added.values()][:8]):
        ids = original.encode(text).ids
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.backend.decode(ids, False) == original.decode(ids, False)


def edited(source, path, changes, architecture=None):
    """None removes a key."""
    metadata = open_gguf(source).metadata | {
        key if "." in key else KEY + key: value for key, value in changes.items()
    }
    own = metadata.pop("general.architecture")
    kept = {key: value for key, value in metadata.items() if value is not None}
    return write(path, metadata=kept, architecture=architecture or own)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_originals_ids_and_text(pair, kind):
    original, path = pair(kind)
    tokenizer, of_folder = Tokenizer(path), Tokenizer(path.parent)
    assert_alike(tokenizer, original.backend_tokenizer)
    assert tokenizer.token_bytes.texts(1024) == of_folder.token_bytes.texts(1024)
    assert tokenizer.special_tokens == of_folder.special_tokens
    assert tokenizer.chat_template == TEMPLATE


def test_real_tokenizers(smollm, smollm_gguf, gpt2, tmp_path):
    gpt2_gguf = convert_tokenizer(gpt2.path, tmp_path / "gpt2.gguf", "gpt2", vocab_size=50304)
    for original, path in ((smollm, smollm_gguf), (gpt2, gpt2_gguf)):
        tokenizer = Tokenizer(path)
        released = tokenizers.Tokenizer.from_file(str(original.path / "tokenizer.json"))
        assert_alike(tokenizer, released)
        assert tokenizer.chat_template == original.chat_template
        assert tokenizer.eos_token_id == original.eos_token_id


@pytest.mark.parametrize("kind", ["llama", "unscored", "gemma"])
def test_merges_from_scores_are_sentencepieces_own(pair, kind):
    model = trained_pieces(kind == "gemma").SerializeToString()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokenizer = Tokenizer(pair(kind)[1])
    for text in texts(2, 300):
        assert tokenizer.encode(f"a{text}", False) == pieces.encode(f"a{text}"), text


def test_granite_33_does_not_split_digits(pair, tmp_path):
    original, path = pair("gpt-2")
    names = open_gguf(path).metadata[KEY + "tokens"]
    names[names.index("<|im_sep|>")] = "<|start_of_cite|>"
    granite = Tokenizer(edited(path, tmp_path / "a.gguf", {"pre": "refact", "tokens": names}))
    refact = Tokenizer(edited(path, tmp_path / "b.gguf", {"pre": "refact"}))
    assert granite.encode("2024") == original.encode("2024") != refact.encode("2024")


@pytest.mark.parametrize(
    ("kind", "changes", "architecture"),
    [
        ("qwen2", {"pre": None}, "qwen2"),
        ("gpt-2", {"pre": "default"}, "gpt2"),
        ("llama-bpe", {"add_bos_token": None, "add_eos_token": True}, None),
        ("dbrx", {"add_bos_token": None, "padding_token_id": 64}, None),  # which is "a"
        ("dbrx", {"padding_token_id": 1023, "unknown_token_id": -1}, None),
        ("llama", dict.fromkeys(["bos_token_id", "eos_token_id", "add_bos_token"]), None),
        ("unscored", {"scores": None, "unknown_token_id": None}, None),
        ("phi3", {}, "llama"),
    ],
)
def test_keys_that_other_converters_omit_or_add(pair, tmp_path, kind, changes, architecture):
    original, path = pair(kind)
    tokenizer = Tokenizer(edited(path, tmp_path / "a.gguf", changes, architecture))
    assert_alike(tokenizer, original.backend_tokenizer)


def test_add_eos_token_closes_only_a_pooled_text(pair, tmp_path):
    tokenizer = Tokenizer(edited(pair("qwen2")[1], tmp_path / "a.gguf", {"add_eos_token": True}))
    assert tokenizer.frames[0].after == [tokenizer.eos_token_id]
    assert tokenizer.eos_token_id not in tokenizer.encode("a")


@pytest.mark.parametrize("kind", [2, 3, 4])
def test_padding_of_any_type_is_no_token(pair, tmp_path, kind):
    original, path = pair("qwen2")
    types = [kind if each == 5 else each for each in open_gguf(path).metadata[KEY + "token_type"]]
    tokenizer = Tokenizer(edited(path, tmp_path / "a.gguf", {"token_type": types}))
    assert_alike(tokenizer, original.backend_tokenizer)
    assert tokenizer.token_text(1023) == ""


def test_a_token_after_padding_keeps_its_id(pair, tmp_path):
    metadata = open_gguf(path := pair("qwen2")[1]).metadata
    changes = {
        "tokens": [*metadata[KEY + "tokens"], "", "<|late|>"],
        "token_type": [*metadata[KEY + "token_type"], 1, 3],
        "bos_token_id": metadata[KEY + "tokens"].index("<|begin text:|>"),
        "add_bos_token": True,
    }
    tokenizer = Tokenizer(edited(path, tmp_path / "a.gguf", changes))
    assert tokenizer.encode("<|late|>") == [changes["bos_token_id"], 1025]
    tokenizer.hf.add_tokens(["<new>"])
    assert tokenizer.hf.encode("<new><|late|>", add_special_tokens=False) == [1026, 1025]


def test_templates_by_name_run_in_this_process(pair, tmp_path):
    changes = {
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}{{ messages[0].content }}",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template": TEMPLATE,
    }
    before = children()
    tokenizer = Tokenizer(edited(pair("llama")[1], tmp_path / "a.gguf", changes))
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert tokenizer.render_chat(CHAT) == "<s>Hi</s>"
    assert tokenizer.render_chat(CHAT, tools=tools) == "lookHi"
    quoted = tokenizer.render_chat([{"role": "user", "content": "a</s>"}])
    assert tokenizer.encode(quoted, False).count(tokenizer.eos_token_id) == 1
    assert not children() - before


@pytest.mark.parametrize("kind", ["llama-bpe", "llama", "gemma4"])
def test_the_users_copy_can_be_saved_and_loaded(pair, tmp_path, kind):
    original, path = pair(kind)
    get_tokenizer(path).save_pretrained(tmp_path)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in texts(3, 30, original.all_special_tokens):
        assert again.encode(text) == original.encode(text)
    assert again.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


def test_which_tokenizer_is_read(pair, tmp_path):
    def found(model, tokenizer=None):
        config = EngineConfig(model=str(model), tokenizer=tokenizer and str(tokenizer))
        return open_tokenizer(config, Hub()).path

    path, other = pair("qwen2")[1], pair("llama")[1]
    blob, tagged = (shutil.copy(other, tmp_path / name) for name in ("sha256-0", "a-Q8_0.gguf"))
    assert found(path) == found(path.parent) == path
    assert found(path, path.parent) == path.parent
    assert found(path, other) == other
    assert found(path, blob) == blob
    assert found(path, tmp_path) == found(path, f"{tmp_path}:Q8_0") == tagged
    with pytest.raises(ModelError, match=r"absent\.gguf is missing"):
        found(path, tmp_path / "absent.gguf")


def test_a_tokenizer_on_the_hub(pair, tmp_path):
    original, path = pair("qwen2")
    (tmp_path / "release").mkdir()
    shutil.copy(pair("llama")[1], tmp_path / "release" / "a-Q8_0.gguf")
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("owner/both", path.parent)
        hub.push("owner/a-GGUF", tmp_path / "release")
        assert len(get_tokenizer("owner/both")) == len(original)
        assert not [*tmp_path.glob("cache/**/*.gguf")]
        for name in ("owner/a-GGUF", "owner/a-GGUF:Q8_0", "owner/a-GGUF/a-Q8_0.gguf"):
            assert get_tokenizer(name).name_or_path.endswith("a-Q8_0.gguf")


def test_a_last_token_that_is_both_added_and_merged(pair, tmp_path):
    metadata = open_gguf(path := pair("gpt-2")[1]).metadata
    names, types, merges = (metadata[KEY + key] for key in ("tokens", "token_type", "merges"))
    changes = {"tokens": [*names, "zq"], "token_type": [*types, 4], "merges": [*merges, "z q"]}
    assert Tokenizer(edited(path, tmp_path / "a.gguf", changes)).encode("zq") == [1024]


def test_the_digest_is_of_the_tokenizer_alone(pair, tmp_path):
    def digest(**changes):
        return gguf_tokenizer_digest(edited(path, tmp_path / "a.gguf", changes))

    path = pair("qwen2")[1]
    assert digest(**{"general.name": "other"}) == gguf_tokenizer_digest(path)
    others = digest(pre="qwen35"), digest(**{"tokenizer.chat_template": "a"})
    assert len({digest(), *others}) == 3


def test_the_metadata_does_not_stay_in_memory(smollm_gguf):
    Tokenizer(smollm_gguf)
    gc.collect()
    before = sys.getallocatedblocks()
    tokenizer = Tokenizer(smollm_gguf)
    assert sys.getallocatedblocks() - before < tokenizer.size / 10


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen2", {"pre": "falcon3"}, "pre-tokenizer 'falcon3'"),
        ("llama-bpe", {"pre": None}, "does not say how text is split"),
        ("qwen2", {"model": "t5"}, "kind 't5'"),
        ("qwen2", {"model": "no_vocab"}, "holds no vocabulary"),
        ("qwen2", {"model": None}, "holds no vocabulary"),
        ("gemma4", {"merges": None}, "merges is missing"),
        ("qwen2", {"merges": ["a nothing"]}, "merge 'a nothing'"),
        ("qwen2", {"eos_token_id": 1024}, "eos_token_id is 1,024"),
        ("qwen2", {"token_type": [1]}, "1 values for 1,024 tokens"),
        ("qwen2", {"tokens": ["a"] * 1024}, "'a' 1,024 times"),
        ("llama", {"scores": [float("nan")] * 1024}, "not a number"),
        ("llama", {"add_space_prefix": "no"}, "add_space_prefix is 'no'"),
        ("llama", {"tokens": [f"{i:600}" for i in range(1024)]}, "up to 600 characters"),
    ],
)
def test_what_is_not_read_is_named(pair, tmp_path, kind, changes, message):
    with pytest.raises(ModelError, match=rf"a\.gguf has no usable .*{message}.* Pass `tokenizer`"):
        Tokenizer(edited(pair(kind)[1], tmp_path / "a.gguf", changes))


NAMES = st.sampled_from(
    ["", " ", "  ", "▁▁", "a", "a a", "<s>", "[PAD3]", "<0x41>", "Ā", "$A", "\0"]
)
STRINGS = (
    NAMES | st.sampled_from(["gpt2", "llama", "gemma4", b"\xff", b"a\xc3"]) | st.text(max_size=3)
)
NUMBERS = st.integers(-2, 7) | st.integers(1020, 1026) | st.integers(-(2**31), 2**31 - 1)
SCALARS = [STRINGS, NUMBERS, st.floats(width=32), st.booleans()]


@pytest.mark.parametrize("kind", ["llama-bpe", "llama", "gemma4"])
@fuzz(30)
@given(st.data())
def test_any_metadata_gives_a_tokenizer_or_an_error(pair, tmp_path_factory, kind, data):
    metadata, changes = open_gguf(path := pair(kind)[1]).metadata, {}
    keys = sorted({*metadata, "tokenizer.chat_template.a"} - {"general.architecture"})
    for key in data.draw(st.lists(st.sampled_from(keys), min_size=1, max_size=2)):
        if isinstance(values := metadata.get(key), list) and data.draw(st.integers(0, 3)):
            index = data.draw(st.integers(-3, 3) | st.integers(0, len(values) - 1))
            values[index] = data.draw(SCALARS[[str, int, float].index(type(metadata[key][5]))])
            changes[key] = values
        else:
            lists = [st.lists(each, min_size=1, max_size=3) for each in SCALARS]
            changes[key] = data.draw(st.one_of(st.none(), *SCALARS, *lists))
    damaged = edited(path, tmp_path_factory.getbasetemp() / "fuzzed.gguf", changes)
    try:
        tokenizer = Tokenizer(damaged)
    except ModelError as error:
        assert str(damaged) in str(error)
        return
    ids = tokenizer.encode("".join(texts(4, 10, tokenizer.token_bytes.added)))
    assert max(ids) < tokenizer.size
    assert len(tokenizer.token_bytes.texts(tokenizer.size)) == tokenizer.size
    assert tokenizer.hf.get_vocab() == tokenizer.backend.get_vocab()
