"""Qwen 1's tokenizer, built from its vocabulary. transformers needs remote code for it."""

import base64
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.library import import_transformers
from multigraft.text.tokenizer_files.saved_settings import with_saved_settings

VOCABULARY = "qwen.tiktoken"

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205)))
_DEFAULTS = {
    "bos_token": None,
    "chat_template": (
        "{% if messages[0].role != 'system' %}"
        "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
        "{% endif %}"
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    # <|im_end|> ends a turn, and the releases' own files name only <|endoftext|>.
    "eos_token": "<|im_end|>",
    "pad_token": "<|endoftext|>",
}


def load_qwen1(folder: Path) -> Any:
    import_transformers()
    from tokenizers import normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        # tiktoken's reader caches by path, and would miss a change to the file.
        load_tiktoken_bpe = staticmethod(_read_ranks)

    converter: Any = Converter
    backend = converter(folder / VOCABULARY, WORDS, extra_special_tokens=_SPECIAL).converted()
    backend.normalizer = normalizers.NFC()

    return with_saved_settings(backend, folder, _DEFAULTS)


def _read_ranks(tiktoken_url: Any) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(tiktoken_url.read_text("utf-8").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ModelError(
                f"line {number} of {VOCABULARY} is {line[:40]!r}; expected base64 and a rank"
            ) from None
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise ModelError(f"{VOCABULARY} lacks some of its ranks; download it again")
    return ranks
