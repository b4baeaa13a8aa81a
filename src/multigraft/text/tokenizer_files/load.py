"""Load a transformers tokenizer from the files in a folder."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from multigraft.errors import ModelError
from multigraft.model.families import READ_DIRECTLY
from multigraft.model.files.damage import describe_absence
from multigraft.model.files.json_file import read_json
from multigraft.model.library import import_transformers
from multigraft.text.tokenizer_files import qwen1, tekken
from multigraft.text.tokenizer_files.folder import (
    FAST,
    other_vocabulary_files,
    readable_folder,
    vocabulary_files,
)
from multigraft.text.truncation import Frame

if TYPE_CHECKING:
    from transformers import TokenizersBackend


def load_tokenizer(folder: Path, advice: str) -> "TokenizersBackend":
    try:
        with readable_folder(folder) as source:
            hf = _load(source)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file.
        cause = _find_cause(folder, error) or error
        raise ModelError(f"{folder} has no usable tokenizer: {cause}. {advice}") from error
    hf.name_or_path = str(folder)
    _leave_prompts_open(hf)
    tekken.mend_pattern(hf.backend_tokenizer)
    return hf


def _load(folder: Path) -> "TokenizersBackend":
    if vocabulary_files(folder) == (qwen1.VOCABULARY,):
        return cast("TokenizersBackend", qwen1.load_qwen1(folder))
    if tekken.VOCABULARY in other_vocabulary_files(folder):
        return cast("TokenizersBackend", tekken.load_tekken(folder))
    transformers = import_transformers()
    hf = transformers.AutoTokenizer.from_pretrained(
        folder,
        config=transformers.PreTrainedConfig() if _is_read_directly(folder) else None,
        local_files_only=True,
        trust_remote_code=False,
        mistral_format=False,
    )
    if not isinstance(hf, transformers.TokenizersBackend):
        raise ModelError(f"{type(hf).__name__} is not supported")
    # From a config alone, transformers makes up special tokens and at most one other.
    if hf.vocab_size <= 1 + sum(index < hf.vocab_size for index in hf.added_tokens_decoder):
        raise ModelError("no vocabulary was found")
    if type(hf) is not transformers.TokenizersBackend and vocabulary_files(folder) == (FAST,):
        _restore_rules(hf.backend_tokenizer, folder / FAST)
    return cast("TokenizersBackend", hf)


def _restore_rules(backend: Any, path: Path) -> None:
    """transformers 5 gives a vocabulary its class's rules, which the model may never have seen.

    SmolLM2 names GPT-2's class, and would lose its split before digits. SentencePiece's classes
    keep their rules, which correct older files on purpose.
    """
    from tokenizers import Tokenizer, decoders

    if not isinstance(backend.decoder, decoders.ByteLevel):
        return
    text = path.read_text("utf-8")
    saved = {key: _find_rule(text, key) for key in ("normalizer", "pre_tokenizer")}
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    rules = Tokenizer.from_str(json.dumps(saved | {"model": empty}))
    backend.normalizer, backend.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    backend.model.ignore_merges = bool(_find_rule(text, "ignore_merges"))


def _find_rule(text: str, key: str) -> object:
    """Parsing a large vocabulary again would slow the start. A token of this name has a number."""
    found = re.search(rf'"{key}"\s*:\s*(?=[{{a-z])', text)
    return found and json.JSONDecoder().raw_decode(text, found.end())[0]


def _is_read_directly(folder: Path) -> bool:
    """transformers would check such a model's config.json, and refuse options that are served."""
    path = folder / "config.json"
    return path.exists() and read_json(path, ModelError).get("model_type") in READ_DIRECTLY


def _find_cause(folder: Path, failure: Exception) -> object:
    """transformers names no file in its errors. The large ones are parsed only after a failure."""
    names = vocabulary_files(folder) or other_vocabulary_files(folder)
    if not names and (advice := describe_absence(folder, FAST)):
        return f"it has no {FAST}; {advice}"
    if not names and not isinstance(failure, ModelError):
        return "no vocabulary was found"  # transformers would advise installing sentencepiece.
    for name in (name for name in names if name.endswith(".json")):
        try:
            read_json(folder / name, ModelError, max_bytes=2**30)
        except ModelError as error:
            return error
    return None


def _leave_prompts_open(hf: Any) -> None:
    """Training with `add_eos_token` ends each sample. A prompt that ended so gets no answer.

    A classifier or an embedding model may read that very token, so `saved_frames` keep it.
    """
    backend = hf.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    hf.saved_frames = Frame.of(backend, "a"), Frame.of(backend, "a", "a")
    plain, framed = (backend.encode("a", add_special_tokens=adds).ids for adds in (False, True))
    if plain and framed[-len(plain) - 1 :] == [*plain, hf.eos_token_id]:
        hf.add_bos_token = len(framed) > len(plain) + 1
        hf.add_eos_token = False
