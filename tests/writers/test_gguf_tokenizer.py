"""llama.cpp gives the same ids for the same file, where its rules are the original's."""

import unicodedata

import llama_cpp
import pytest

from multigraft.text.tokenizer import Tokenizer
from tests.model.gguf.convert_tokenizer import convert_tokenizer
from tests.text.conftest import download
from tests.text.tokenizer_files.gguf.originals import ASCII, WORDS, texts, write_pair

# llama.cpp's patterns for these know neither marks nor the cases of letters beyond ASCII.
BY_CASE = "tekken", "gpt-4o"
# For these it does not take a word of the vocabulary whole, as tiktoken does.
MERGED = "smaug-bpe", "gpt-4o"
KINDS = "gpt-2", "olmo", "smollm", "dbrx", "llama-bpe", "lfm2", "qwen2", "qwen35", "tekken", *MERGED


def assert_same_ids(path, samples):
    ours = Tokenizer(path)
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in samples:
        text = unicodedata.normalize("NFC", text)  # It has no normalizer.
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True), text


@pytest.mark.parametrize("kind", [*KINDS, "gemma", "gemma4"])
def test_trained_tokenizers(kind, tmp_path):
    original, path = write_pair(kind, tmp_path)
    added = [name for name in original.get_added_vocab() if name[0] == "<" and name != "<|think|>"]
    words = ASCII if kind in BY_CASE else WORDS
    words = [word for word in words if kind not in MERGED or word != " unmerged"]
    assert_same_ids(path, texts(7, 500, added, words))


def test_sentencepiece_with_a_space_prefix(tmp_path):
    """llama.cpp adds a space also before a space and after a special token."""
    assert_same_ids(write_pair("llama", tmp_path)[1], [f"a{text}" for text in texts(7, 500)])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers(name, tmp_path):
    path = convert_tokenizer(download(name), tmp_path / "vocabulary.gguf")
    assert_same_ids(path, texts(7, 500, ["<|endoftext|>"]))
