"""`BadWords` against a plain search of the text."""

import random
import re
import unicodedata

import numpy as np
import pytest

from multigraft.text.bad_words import BadWords
from multigraft.text.tokenizer import Tokenizer


def rule(tokenizer, *words):
    return BadWords(words, tokenizer, np.ones(tokenizer.size, bool), ())


def allowed_after(words, tokens):
    state = ()
    for token in tokens:
        state = words.advance(state, token)
    return np.unpackbits(np.frombuffer(words.token_filter(state)[1], np.uint8), bitorder="little")


def comes_out(words, tokens):
    return all(allowed_after(words, tokens[:index])[token] for index, token in enumerate(tokens))


def splits(text, tokens):
    """Every list of tokens that spells the bytes."""
    if not text:
        yield []
    for end in range(1, len(text) + 1):
        if text[:end] in tokens:
            yield from ([tokens[text[:end]], *rest] for rest in splits(text[end:], tokens))


@pytest.mark.parametrize(
    ("name", "word"),
    [
        *(("smollm", word) for word in ("kitchen", "café", "a b", "猫", "6,", "кот")),
        *(("fallback", word) for word in ("Hello", "é")),
    ],
)
def test_no_split_of_a_word_comes_out(request, name, word):
    tokenizer = request.getfixturevalue(name)
    words = rule(tokenizer, word)
    tokens = {text: token for token, text in enumerate(tokenizer.token_bytes.texts(tokenizer.size))}
    for text in (word, f" {word}.", f'("{word}")', unicodedata.normalize("NFD", word)):
        found = [*splits(text.encode(), tokens)]
        assert found
        assert not any(comes_out(words, each) for each in found)
    assert all(comes_out(words, each) for each in splits(word[:-1].encode(), tokens))


def test_exactly_the_tokens_that_complete_a_word_are_banned(smollm):
    rng, texts = random.Random(0), smollm.token_bytes.texts(smollm.size)
    few = [token for token, text in enumerate(texts) if re.fullmatch(rb"[ate .']+", text)]

    def holds(words, tokens):
        text = b"".join(texts[token] for token in tokens).decode()
        edges = {0, *np.cumsum([len(texts[token]) for token in tokens])}
        edges |= {at for at in range(1, len(text)) if not text[at - 1 : at + 1].isalpha()}
        last = len(text) - len(texts[tokens[-1]])
        return any(
            text.startswith(word, at) and at + len(word) in edges and at + len(word) > last
            for word in words
            for at in edges
        )

    for _ in range(40):
        words = [rng.choice("ate.") + "".join(rng.choices("ate .", k=k)) for k in (0, 1, 2, 2, 4)]
        output = rng.choices([token for token in few if len(texts[token]) < 3], k=3)
        allowed = allowed_after(rule(smollm, *words), output)
        assert [not allowed[token] for token in few] == [
            holds(words, [*output, token]) for token in few
        ], (words, output)


def test_a_longer_word_of_one_token_is_another_word(smollm):
    words = rule(smollm, "cat", "ass")
    assert comes_out(words, smollm.encode("The category of the class is education"))


def test_control_tokens_are_whole(smollm):
    [end] = smollm.encode("<|im_end|>")
    assert comes_out(rule(smollm, "end", "im", "|"), [end])
    assert not comes_out(rule(smollm, "<|im_end|>"), [end])
    # The output's text leaves it out.
    assert not comes_out(rule(smollm, "cat"), smollm.encode("c<|im_end|>at"))


def test_added_tokens(smollm, tmp_path):
    hf = Tokenizer(smollm.path).hf
    hf.add_tokens(["</think>", "think tank"])
    hf.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    words = rule(tokenizer, "think")
    assert comes_out(words, tokenizer.encode("</think>"))
    assert not comes_out(words, tokenizer.encode("think tank"))


def test_a_long_list_gives_the_sampler_no_more_to_do(smollm):
    words = re.findall(r" ([a-z]{3,7})\n", "\n".join(map(smollm.token_text, range(smollm.size))))
    assert len(words) > 9000
    [the] = smollm.encode(" the")
    short, long = (rule(smollm, *words[:count]) for count in (1, 9000))
    limits = [each.token_filter(each.advance((), the)) for each in (short, long)]
    assert [(banned, len(mask)) for banned, mask in limits] == [((), smollm.size // 8)] * 2
