import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.text.detokenizer import Detokenizer, TextRules
from tests.fuzzing import fuzz

quick = fuzz(150)


def start(tokenizer, prompt=(), *, skip=True, stop=(), include=False):
    rules = TextRules(tokenizer, skip_special_tokens=skip, stop=stop, include_stop=include)
    return Detokenizer(rules, prompt)


def pieces(detokenizer, token_ids):
    """What each token shows, and then what the flush shows."""
    shown = []
    for token_id in token_ids:
        shown.append(detokenizer.push(token_id))
        if detokenizer.stopped is not None:
            break
    return [*shown, detokenizer.flush()]


def byte_ids(fallback, data):
    return fallback.hf.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])


def decode_after(tokenizer, prompt, output, skip):
    """The one-shot decode, from the first character that the prompt alone does not give."""
    whole = tokenizer.hf.decode(prompt + output, skip_special_tokens=skip)
    before = tokenizer.hf.decode(prompt, skip_special_tokens=skip)
    return whole[len(before) - (not whole.startswith(before)) :]


@quick
@given(
    words=st.lists(st.sampled_from(["Hello", " world", " ", "\n", "</s>", " \ufffd"]) | st.text()),
    skip=st.booleans(),
    data=st.data(),
)
def test_text_equals_the_one_shot_decode(tokenizer, words, skip, data):
    prompt = tokenizer.encode("".join(words[: data.draw(st.integers(0, len(words)))]))
    output = tokenizer.encode("".join(words), add_special_tokens=False)
    shown = pieces(start(tokenizer, prompt, skip=skip), output)
    assert "".join(shown) == decode_after(tokenizer, prompt, output, skip)


@pytest.mark.parametrize("name", ["smollm", "gpt2", "metaspace"])
def test_any_tokens_equal_the_one_shot_decode(request, name):
    tokenizer = request.getfixturevalue(name)
    size = len(tokenizer.hf)
    # Single bytes have low ids. The highest ids here are beyond the vocabulary.
    ids = st.lists(st.integers(0, min(size, 280)) | st.integers(0, size + 2), max_size=12)

    @quick
    @given(prompt=ids, output=ids, skip=st.booleans())
    def check(prompt, output, skip):
        shown = pieces(start(tokenizer, prompt, skip=skip), output)
        assert "".join(shown) == decode_after(tokenizer, prompt, output, skip)

    check()


@quick
@given(data=st.binary())
def test_bad_fallback_bytes_spare_their_neighbours(fallback, data):
    shown = pieces(start(fallback, fallback.encode("a")), byte_ids(fallback, data))
    assert "".join(shown) == data.decode(errors="replace")


def test_emoji_across_tokens_appears_whole(gpt2, fallback):
    assert pieces(start(gpt2), gpt2.encode("😀")) == ["", "😀", ""]
    assert pieces(start(fallback), byte_ids(fallback, "😀".encode())) == ["", "", "", "😀", ""]


def test_leading_space_depends_on_the_prompt(fallback):
    [bos, hello, world] = fallback.encode("Hello world")
    assert start(fallback, [bos]).push(world) == "world"
    assert start(fallback, [bos], skip=False).push(world) == " world"
    assert start(fallback, [hello, *[bos] * 50]).push(world) == " world"


@pytest.mark.parametrize(
    ("output", "text"),
    [(b"\x98\x80!", "😀!"), (b"!", "!"), (b"\x98!", "!"), (b"\xff", "\ufffd"), (b"", "")],
)
def test_prompt_that_ends_inside_a_character(fallback, output, text):
    detokenizer = start(fallback, byte_ids(fallback, b"secret\xf0\x9f"))
    assert "".join(pieces(detokenizer, byte_ids(fallback, output))) == text


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("cut", range(12))
def test_stop_string_split_at_every_point(gpt2, cut, include):
    stop = "\nUser 😀 end"
    detokenizer = start(gpt2, stop=[stop], include=include)
    output = gpt2.encode("Fine" + stop[:cut]) + gpt2.encode(stop[cut:] + "ing here")
    assert "".join(pieces(detokenizer, output)) == "Fine" + stop * include
    assert detokenizer.stopped == stop


def test_near_miss_and_unfinished_character_come_with_the_flush(fallback):
    detokenizer = start(fallback, stop=["END"])
    shown = pieces(detokenizer, byte_ids(fallback, b"ExEN\xf0"))
    assert shown == ["", "Ex", "", "", "", "EN\ufffd"]
    assert detokenizer.stopped is None


def test_earliest_stop_string_wins(gpt2):
    detokenizer = start(gpt2, stop=["", "lo", "ell", "el"])
    assert pieces(detokenizer, gpt2.encode("hello")) == ["h", ""]
    assert detokenizer.stopped == "el"


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("stop", ["<|im_start|>", "\n<|im_start|>user"])
def test_stop_string_matches_a_special_token_even_if_that_is_skipped(smollm, skip, stop):
    detokenizer = start(smollm, skip=skip, stop=[stop])
    text = "".join(pieces(detokenizer, smollm.encode("Done.\n<|im_start|>user\nMore")))
    assert (text, detokenizer.stopped) == ("Done." if stop[0] == "\n" else "Done.\n", stop)


def test_special_tokens_are_skipped_by_id_and_not_by_spelling(smollm):
    spelled = [*smollm.encode("<|im_"), *smollm.encode("start|>"), smollm.eos_token_id]
    assert "".join(pieces(start(smollm), spelled)) == "<|im_start|>"


def test_stop_string_does_not_reach_into_the_prompt(gpt2):
    detokenizer = start(gpt2, gpt2.encode("one"), stop=["one two"])
    assert "".join(pieces(detokenizer, gpt2.encode(" two"))) == " two"
    assert detokenizer.stopped is None


@quick
@given(
    text=st.text("ab", max_size=20),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    num_unchecked=st.integers(0, 8),
    include=st.booleans(),
)
def test_stops_match_a_plain_search(fallback, text, stops, num_unchecked, include):
    detokenizer = start(fallback, stop=stops, include=include)
    shown = ""
    for end, token_id in enumerate(byte_ids(fallback, text.encode()), 1):
        shown += detokenizer.push(token_id, check_stop=end > num_unchecked)
        seen = text[:end]
        if end > num_unchecked and (matches := [stop for stop in stops if seen.endswith(stop)]):
            stop = max(matches, key=len)
            assert detokenizer.stopped == stop
            assert shown + detokenizer.flush() == (seen if include else seen.removesuffix(stop))
            return
        open_ends = [s[:n] for s in stops for n in range(len(s)) if seen.endswith(s[:n])]
        assert shown + max(open_ends, key=len) == seen
    assert shown + detokenizer.flush() == text


def test_long_run_of_invalid_bytes_takes_linear_time(fallback):
    output = byte_ids(fallback, b"\xff\xf0") * 25_000
    gc.disable()  # A full collection can take a second.
    began = time.thread_time()
    shown = pieces(start(fallback, output, stop=["\ufffd\ufffd!"]), output)
    assert time.thread_time() - began < 3
    assert "".join(shown) == "\ufffd" * len(output)


def test_threads_share_a_tokenizer(gpt2):
    texts = [f"{index} 😀 {chr(0x4E00 + index)} done. " * 50 for index in range(32)]
    with ThreadPoolExecutor(8) as pool:
        shown = pool.map(lambda text: "".join(pieces(start(gpt2), gpt2.encode(text))), texts)
        assert list(shown) == texts
