"""Mistral's Tekken tokenizer. transformers needs mistral_common to read its own file."""

import base64
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.files.json_file import read_json
from multigraft.model.library import import_transformers
from multigraft.text.tokenizer_files.saved_settings import with_saved_settings

VOCABULARY = "tekken.json"

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Files up to version 7 do not list their special tokens.
_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_MAX_SPECIAL = 2**16
_DEFAULTS = {"bos_token": "<s>", "chat_template": None, "eos_token": "</s>", "pad_token": "<pad>"}


def load_tekken(folder: Path) -> Any:
    import_transformers()
    from tokenizers import processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    special, ranks, pattern = _read(folder / VOCABULARY)

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks

        def extract_vocab_merges_from_model(self, tiktoken_url: str) -> Any:
            words, merges = super().extract_vocab_merges_from_model(tiktoken_url)
            names = [*special, *sorted(words, key=words.get)]
            return {name: token for token, name in enumerate(names)}, merges

    converter: Any = Converter
    backend = converter(VOCABULARY, pattern, extra_special_tokens=special).converted()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return with_saved_settings(backend, folder, _DEFAULTS)


def mend_pattern(backend: Any) -> None:
    """Mistral Small 3.1's tokenizer.json splits words as Llama 3 does, which the model never saw.

    transformers' `fix_mistral_regex` goes by config.json, so it would also change other
    vocabularies, and miss a fine-tuned model's copy of this one.
    """
    from tokenizers import Regex, pre_tokenizers

    steps, is_tekken = backend.pre_tokenizer, backend.token_to_id("<SPECIAL_999>") == 999
    if is_tekken and isinstance(steps, pre_tokenizers.Sequence) and "(?i:'s|" in str(steps[0]):
        steps[0] = pre_tokenizers.Split(Regex(WORDS), "isolated")


def _read(path: Path) -> tuple[list[str], dict[bytes, int], str]:
    """The special tokens, which take the first ids, the ranks of the others, and the pattern."""
    data = read_json(path, ModelError, max_bytes=2**30)
    try:
        config = data["config"]
        count = config["default_num_special_tokens"]
        size = config["default_vocab_size"] - count
        special = [each["token_str"] for each in data.get("special_tokens") or ()] or [*_SPECIAL]
        special += (f"<SPECIAL_{i}>" for i in range(len(special), min(count, _MAX_SPECIAL)))
        words = data["vocab"][:size]
        ranks = {base64.b64decode(each["token_bytes"]): each["rank"] for each in words}
        if len(special) != count or len(ranks) != size or [*ranks.values()] != [*range(size)]:
            raise ValueError("its tokens are not those that its config counts")
        return special, ranks, config["pattern"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{VOCABULARY} is damaged ({error!r:.80}); download it again") from None
