"""How a GGUF file's tokenizer splits and joins text, which the file gives only as a name.

These are the rules of each release's tokenizer.json. llama.cpp's own come near them: it has no
normalizer, and its patterns cannot tell letters' cases beyond ASCII.
"""

from typing import Any, NamedTuple

from multigraft.errors import ModelError
from multigraft.text.tokenizer_files import qwen1, tekken
from multigraft.text.tokenizer_files.gguf.tokens import SPACE, Metadata, Tokens

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = qwen1.WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = (
    rf"{_ENDING}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+|\p{{N}}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{tekken.UPPER}*{tekken.LOWER}+{_ENDING}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{tekken.UPPER}+{tekken.LOWER}*{_ENDING}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Words(NamedTuple):
    pattern: str | None = None  # None for GPT-2's
    splits_digits: bool = False
    is_nfc: bool = False
    ignore_merges: bool = False
    adds_bos: bool = False  # unless the file says


_PRE_TOKENIZERS = {
    name: words
    for names, words in {
        "gpt-2 granite-docling": _Words(),
        "mpt olmo": _Words(is_nfc=True),
        "refact smollm starcoder": _Words(splits_digits=True),
        "dbrx": _Words(_LLAMA3),
        "smaug-bpe": _Words(_LLAMA3, ignore_merges=True),
        "lfm2 llama-bpe llama-v3 llama3": _Words(_LLAMA3, ignore_merges=True, adds_bos=True),
        "deepseek-r1-qwen qwen2": _Words(qwen1.WORDS, is_nfc=True),
        "qwen35": _Words(_QWEN35, is_nfc=True),
        "pixtral tekken": _Words(tekken.WORDS, ignore_merges=True, adds_bos=True),
        "gpt-4o": _Words(_GPT4O, ignore_merges=True),
    }.items()
    for name in names.split()
}
# Older files name no pre-tokenizer, and each of these architectures had only one.
_OF_ARCHITECTURE = {"gpt2": "gpt-2", "mpt": "mpt", "qwen": "qwen2", "qwen2": "qwen2"}
_PHI3_TOKEN, _GRANITE33_TOKEN = "<|placeholder1|>", "<|start_of_cite|>"
_PHI_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"


class Rules(NamedTuple):
    normalizer: Any
    pre_tokenizer: Any
    decoder: Any
    options: dict[str, Any]  # of the BPE model
    adds_bos: bool  # unless the file says


def byte_level_rules(metadata: Metadata, tokens: Tokens) -> Rules:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    if (name := metadata.get("ggml.pre", str, "default")) == "default":
        name = _OF_ARCHITECTURE.get(_architecture(metadata), name)
    if name == "default":
        raise ModelError("it does not say how text is split (tokenizer.ggml.pre)")
    if (words := _PRE_TOKENIZERS.get(name)) is None:
        raise ModelError(f"its pre-tokenizer {name!r:.40} (tokenizer.ggml.pre) is not supported")
    steps: list[Any] = [pre_tokenizers.ByteLevel(False, use_regex=not words.pattern)]
    if words.pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(words.pattern), "isolated"))
    # Granite 3.3 has no such step, and the converter takes it for Refact all the same.
    if words.splits_digits and _GRANITE33_TOKEN not in tokens.added:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    return Rules(
        normalizers.NFC() if words.is_nfc else None,
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
        {"ignore_merges": words.ignore_merges},
        words.adds_bos,
    )


def sentencepiece_rules(metadata: Metadata, tokens: Tokens, model: str) -> Rules:
    from tokenizers import decoders, normalizers, pre_tokenizers

    normalizer: Any = normalizers.Replace(" ", SPACE)
    pre_tokenizer, steps = None, [decoders.Replace(SPACE, " "), decoders.ByteFallback()]
    steps.append(decoders.Fuse())
    if metadata.get("ggml.add_space_prefix", bool, model == "llama"):
        steps.append(decoders.Strip(" ", left=1))
        if _PHI3_TOKEN in tokens.added:  # It also puts a space after each added token.
            normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizer])
        else:
            normalizer, pre_tokenizer = None, pre_tokenizers.Metaspace(SPACE, "first", split=False)
    options: dict[str, Any] = {"byte_fallback": True, "fuse_unk": True}
    if "unk" in tokens.roles:
        options["unk_token"] = tokens.roles["unk"]
    return Rules(normalizer, pre_tokenizer, decoders.Sequence(steps), options, adds_bos=True)


def stripped_sides(metadata: Metadata, tokens: Tokens, name: str) -> dict[str, bool]:
    """Phi's added tokens take in the white space beside them, which the file does not record."""
    is_phi = _architecture(metadata) == "phi3"
    if is_phi and "<|im_sep|>" in tokens.added:  # Phi-4
        return {"lstrip": True, "rstrip": True}
    is_phi = _PHI3_TOKEN in tokens.added or (is_phi and "<|endofprompt|>" in tokens.added)
    return {"rstrip": is_phi and name not in _PHI_UNSTRIPPED}


def _architecture(metadata: Metadata) -> str:
    return str(metadata.values.get("general.architecture"))
