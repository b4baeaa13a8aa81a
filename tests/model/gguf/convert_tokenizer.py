"""Write a folder's tokenizer into a GGUF file, with the losses of llama.cpp's converter."""

import json
import re

import gguf
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from multigraft.text.tokenizer_files.load import load_tokenizer

_LOOKS_SPECIAL = re.compile(r"<(pad|mask|2mass|unused.*|\|.*\||\uff5c.*\uff5c)>|\[@BOS@\]")
_GEMMA4_SHOWN = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')


def add_tokenizer(writer, folder, vocab_size=0, pre=None):
    """`vocab_size` is the model's. A byte-level `pre` is found for the simplest rules only."""
    hf = load_tokenizer(folder, "")
    state = json.loads(hf.backend_tokenizer.to_str())
    is_gemma4, is_byte_level = writer.arch == "gemma4", not state["model"]["byte_fallback"]
    if is_byte_level:
        model, pre, entries = "gpt2", pre or _find_pre(folder, state), _byte_level(hf)
    elif (folder / "tokenizer.model").exists() and not is_gemma4:
        model, pre, entries = "llama", "default", _sentencepiece(folder, hf)
    else:
        model, pre = ("gemma4", None) if is_gemma4 else ("llama", "default")
        entries = [
            (name.decode(), score, _gemma4_type(name.decode(), kind) if is_gemma4 else kind)
            for name, score, kind in gguf.LlamaHfVocab(folder).all_tokens()
        ]
    entries += [(f"[PAD{i}]", -10000.0, TokenType.UNUSED) for i in range(len(entries), vocab_size)]
    names, scores, types = zip(*entries, strict=True)
    writer.add_tokenizer_model(model)
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(names)
    writer.add_token_types([*map(int, types)])
    special = gguf.SpecialVocab(folder, load_merges=model != "llama")
    if (folder / "qwen.tiktoken").exists():
        special.merges = [" ".join(pair) for pair in state["model"]["merges"]]
        special.special_token_ids = dict.fromkeys(["bos", "eos"], names.index("<|endoftext|>"))
    if model == "gemma4":
        special.add_special_token["bos"] = True
    special.add_to_gguf(writer, quiet=True)
    if not is_byte_level:
        writer.add_token_scores(scores)
        if writer.arch.startswith("gemma"):
            writer.add_add_space_prefix(False)


def convert_tokenizer(folder, path, architecture="llama", **options):
    """A file with no tensors, as `--vocab-only` writes."""
    writer = gguf.GGUFWriter(path, architecture)
    add_tokenizer(writer, folder, **options)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return writer.path


def _find_pre(folder, state):
    saved = folder / "tokenizer.json"
    if saved.exists() and "Digits" in str(json.loads(saved.read_text())["pre_tokenizer"]):
        return "smollm"
    if "Split" in str(state["pre_tokenizer"]):
        return "qwen2" if state["normalizer"] else "dbrx"
    return "mpt" if state["normalizer"] else "gpt-2"


def _byte_level(hf):
    entries = [(name, 0.0, TokenType.NORMAL) for name in hf.convert_ids_to_tokens(range(len(hf)))]
    return _with_added(entries, hf)


def _sentencepiece(folder, hf):
    pieces = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    tests = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.BYTE: pieces.is_byte,
        TokenType.NORMAL: lambda _: True,
    }
    entries = [
        (pieces.id_to_piece(i), pieces.get_score(i), next(k for k in tests if tests[k](i)))
        for i in range(len(pieces))
    ]
    return _with_added(entries + [None] * (len(hf) - len(entries)), hf)


def _with_added(entries, hf):
    for index, token in hf.added_tokens_decoder.items():
        if token.special or _LOOKS_SPECIAL.fullmatch(token.content):
            entries[index] = token.content, -1000.0, TokenType.CONTROL
        else:
            entries[index] = token.content.replace("▁", " "), -1000.0, TokenType.USER_DEFINED
    return entries


def _gemma4_type(name, kind):
    return TokenType.USER_DEFINED if _GEMMA4_SHOWN.fullmatch(name) else kind
