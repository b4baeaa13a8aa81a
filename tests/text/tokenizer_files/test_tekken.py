"""Mistral's Tekken, from its own file and from a tokenizer.json with the wrong pattern."""

import base64
import json

import pytest

from multigraft.errors import ModelError
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.tekken import WORDS

LLAMA = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+"
PIECES = [*(bytes([byte]) for byte in range(256)), b"eB", b"ay", b"12", b"unused"]
# Tekken splits before a capital and between digits, so of the merges only "ay" applies.
TEXT, IDS = "eBay12", [1000 + each for each in (ord("e"), ord("B"), 257, ord("1"), ord("2"))]


def save(folder, pattern=WORDS, size=1259, **more):
    config = {"pattern": pattern, "default_vocab_size": size, "default_num_special_tokens": 1000}
    words = [{"rank": i, "token_bytes": base64.b64encode(x).decode()} for i, x in enumerate(PIECES)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": words} | more))
    return folder


def test_special_tokens_come_first(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    tokenizer = Tokenizer(save(tmp_path))
    assert (tokenizer.encode(TEXT), tokenizer.eos_token_id, tokenizer.size) == ([1, *IDS], 2, 1259)
    prompt = tokenizer.render_chat([{"role": "user", "content": TEXT}])
    assert tokenizer.encode(prompt, add_special_tokens=False) == [1, 3, *IDS]
    assert tokenizer.decode(tokenizer.encode("é 日本</s>")) == "<s>é 日本</s>"


def test_newer_files_list_their_special_tokens(tmp_path):
    listed = [{"token_str": name} for name in ("<unk>", "<s>", "</s>", "<pad>", "[ARGS]")]
    tokenizer = Tokenizer(save(tmp_path, special_tokens=listed))
    assert tokenizer.encode("[ARGS]<SPECIAL_5>") == [1, 4, 5]


@pytest.mark.parametrize("changes", [{"size": 2000}, {"size": None}, {"vocab": [{}]}])
def test_a_damaged_file_is_named(tmp_path, changes):
    with pytest.raises(ModelError, match=r"tekken\.json is damaged"):
        Tokenizer(save(tmp_path, **changes))


@pytest.mark.parametrize(("last", "ids"), [("<SPECIAL_999>", IDS), ("<other>", [1256, 1257, 1258])])
def test_only_tekken_has_the_pattern_of_llama_replaced(tmp_path, last, ids):
    Tokenizer(save(tmp_path)).hf.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer.json"
    data = json.loads(path.read_text().replace("<SPECIAL_999>", last))
    data["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = LLAMA
    path.write_text(json.dumps(data))
    assert Tokenizer(tmp_path).encode(TEXT, add_special_tokens=False) == ids
