"""Over a GGUF base, an adapter's copy of the original tokenizer is the base's vocabulary."""

import json
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import normalizers

from multigraft.errors import AdapterError
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.vocabulary import Vocabularies, blended_vocabulary
from tests.text.test_vocabulary import ref_with
from tests.text.tokenizer_files.gguf.originals import KINDS, WORDS, texts
from tests.text.tokenizer_files.gguf.test_load import edited

MODEL = SimpleNamespace(spec=SimpleNamespace(vocab_size=1024), eos_token_ids=())


@pytest.fixture
def over(pair, tmp_path):
    """With no template in the base or the adapters, none has to be compiled."""

    def make(kind):
        original, path = pair(kind)
        base = edited(path, tmp_path / "base.gguf", {"tokenizer.chat_template": None})
        return original, Vocabularies(MODEL, Tokenizer(base)), files_of(path.parent)

    return make


def files_of(folder):
    paths = (path for path in folder.iterdir() if path.suffix in (".json", ".model", ".txt"))
    return {path.name: path.read_bytes() for path in paths}


def saved(hf, folder):
    hf.save_pretrained(folder)
    return files_of(folder)


def assert_same_ids(vocabulary, hf):
    for text in texts(5, 60, [*hf.get_added_vocab()][-8:]):
        assert vocabulary.tokenizer.encode(text) == hf.encode(text), text


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_the_bases_vocabulary(over, kind):
    original, vocabularies, files = over(kind)
    own = vocabularies.of(ref_with(files))
    assert own.meaning == vocabularies.base.meaning
    # Merges that come from scores are not the original's to the letter.
    assert own.tokenizer.is_base_vocabulary or kind in ("llama", "unscored", "phi3", "gemma")
    assert_same_ids(own, original)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_copy_keeps_the_rules_that_it_was_trained_with(smollm, smollm_gguf, tmp_path, is_gguf):
    """transformers 5 drops SmolLM2's split before digits, which transformers 4 kept."""
    vocabularies = Vocabularies(MODEL, Tokenizer(smollm_gguf) if is_gguf else smollm)
    base, text = vocabularies.base, "Steps:\n\n1. Go"
    hf = transformers.AutoTokenizer.from_pretrained(smollm.path)
    copies = files_of(smollm.path), saved(hf, tmp_path)
    old, new = (vocabularies.of(ref_with(files)) for files in copies)
    for own in (old, new):
        assert own.meaning == base.meaning
        assert own.tokenizer.is_base_vocabulary
    assert old.tokenizer.encode(text) == base.tokenizer.encode(text) != hf.encode(text)
    assert new.tokenizer.encode(text) == hf.encode(text)
    for parts, wanted in (((new, new), new), ((base, new), new), ((old, base), old)):
        blend = blended_vocabulary(dict(zip("ab", parts, strict=True)), base)
        assert blend.tokenizer.encode(text) == wanted.tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["qwen2", "llama", "gemma"])
def test_added_tokens_take_the_ids_of_the_padding(over, pair, tmp_path, kind):
    original, vocabularies, files = over(kind)
    hf = transformers.AutoTokenizer.from_pretrained(pair(kind)[1].parent)
    hf.add_tokens(["<new>"], special_tokens=True)
    whole = saved(hf, tmp_path / "saved")
    added = {i: token.__getstate__() for i, token in hf.added_tokens_decoder.items()}
    settings = json.loads(whole["tokenizer_config.json"]) | {"added_tokens_decoder": added}
    for brought in (
        whole,
        {"tokenizer_config.json": json.dumps(settings).encode()},
        {"added_tokens.json": json.dumps({"<new>": len(original)}).encode()},
    ):
        own = vocabularies.of(ref_with(brought))
        assert own.tokenizer.encode("<new>", False) == [len(original)]
        assert_same_ids(own, hf)
        both = {"new": own, "copy": vocabularies.of(ref_with(files))}
        assert blended_vocabulary(both, vocabularies.base).tokenizer is own.tokenizer


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("qwen2", ["tokenizer.json"]),
        ("llama-bpe", ["tokenizer_config.json"]),
        ("llama", ["tokenizer_config.json"]),
        ("qwen2", ["vocab.json", "merges.txt", "added_tokens.json"]),
        ("llama", ["tokenizer.model", "added_tokens.json"]),
    ],
)
def test_what_a_copy_lacks_comes_from_the_base(over, tmp_path, kind, names):
    original, vocabularies, files = over(kind)
    original.backend_tokenizer.model.save(str(tmp_path))
    files |= files_of(tmp_path)
    files["added_tokens.json"] = json.dumps(original.get_added_vocab()).encode()
    own = vocabularies.of(ref_with({name: files[name] for name in names}))
    assert own.meaning == vocabularies.base.meaning
    assert own.tokenizer.special_tokens == vocabularies.base.tokenizer.special_tokens
    # transformers merges a tokenizer.model's runs of spaces by their ids, and not by their scores.
    for text in texts(6, 60, words=[word for word in WORDS if word.strip(" ")]):
        assert own.tokenizer.encode(text) == original.encode(text)


def test_the_same_tokens_under_other_rules_are_another_vocabulary(over, pair, tmp_path):
    _, vocabularies, _ = over("dbrx")
    hf = transformers.AutoTokenizer.from_pretrained(pair("dbrx")[1].parent)
    hf.backend_tokenizer.normalizer = normalizers.Lowercase()
    lowering = vocabularies.of(ref_with(saved(hf, tmp_path / "saved")))
    assert_same_ids(lowering, hf)
    other = vocabularies.of(ref_with(files_of(pair("llama")[1].parent)))
    with pytest.raises(AdapterError, match="cannot be blended"):
        blended_vocabulary({"a": lowering, "b": other}, vocabularies.base)
