"""Build a transformers tokenizer from the metadata of a GGUF file.

transformers' own reader drops normalizers, keeps the padding as tokens, and splits text as GPT-2
does wherever it does not know the pre-tokenizer.
"""

import hashlib
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from multigraft.errors import ModelError
from multigraft.model.gguf.container import open_gguf
from multigraft.model.library import import_transformers
from multigraft.text.tokenizer_files.gguf.merges import read_merges
from multigraft.text.tokenizer_files.gguf.rules import (
    Rules,
    byte_level_rules,
    sentencepiece_rules,
    stripped_sides,
)
from multigraft.text.tokenizer_files.gguf.tokens import Metadata, Tokens, read_tokens
from multigraft.text.truncation import Frame

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_TEMPLATE = "chat_template"


def load_gguf_tokenizer(path: Path) -> "TokenizersBackend":
    # What is imported among the file's strings would keep their memory from being given back.
    hf = _empty_tokenizer()
    metadata = Metadata(open_gguf(path).metadata)
    try:
        _fill(hf, metadata)
    except ModelError as error:
        raise ModelError(
            f"{path} has no usable tokenizer: {error}. Pass `tokenizer` to name the original "
            "model's folder or hub id."
        ) from None
    hf.name_or_path = str(path)
    return cast("TokenizersBackend", hf)


def gguf_tokenizer_digest(path: Path) -> str:
    """Equal for every quantization of a model, as the tokenizer is."""
    metadata, digest = open_gguf(path).metadata, hashlib.sha256()
    for key in sorted(metadata):
        if key.startswith("tokenizer.") or key == "general.architecture":
            digest.update(ascii((key, metadata[key])).encode())
    return digest.hexdigest()[:16]


def _empty_tokenizer() -> Any:
    """transformers copies the tokenizer that it is given, through JSON, so it is filled later."""
    transformers = import_transformers()
    from tokenizers import Tokenizer, models

    return transformers.TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()))


def _fill(hf: Any, metadata: Metadata) -> None:
    from tokenizers import AddedToken, processors

    if (model := metadata.get("ggml.model", str, "none")) in ("none", "no_vocab"):
        raise ModelError("it holds no vocabulary")
    if model not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"its kind {model!r:.40} (tokenizer.ggml.model) is not supported")
    tokens = read_tokens(metadata, model)
    if model == "gpt2":
        rules = byte_level_rules(metadata, tokens)
    else:
        rules = sentencepiece_rules(metadata, tokens, model)
    backend = hf.backend_tokenizer
    backend.model = _bpe(tokens, read_merges(metadata, tokens, model), rules)
    backend.normalizer, backend.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    backend.decoder = rules.decoder
    backend.add_tokens(
        [
            AddedToken(
                name, special=is_special, normalized=False, **stripped_sides(metadata, tokens, name)
            )
            for name, is_special in tokens.added.items()
        ]
    )
    for role, name in tokens.roles.items():
        setattr(hf, f"{role}_token", name)
    before, after = [], []
    # add_eos_token is only for pooling: a prompt that ended so would get no answer.
    if metadata.get("ggml.add_eos_token", bool, False) and "eos" in tokens.roles:
        after = [tokens.ids[tokens.roles["eos"]]]
    if metadata.get("ggml.add_bos_token", bool, rules.adds_bos) and "bos" in tokens.roles:
        bos = tokens.roles["bos"]
        before = [tokens.ids[bos]]
        # A template cannot spell a name with a space or a colon, so the token has an alias there.
        alias = {"id": "bos", "ids": before, "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing(
            "bos $A", "bos $A bos:1 $B:1", [alias]
        )
    hf.saved_frames = Frame(before, after), Frame(before, after, after + before)
    hf.chat_template = _chat_template(metadata)


def _bpe(tokens: Tokens, merges: list[tuple[str, str]], rules: Rules) -> Any:
    """Added tokens at the end stay out of the model, where they would be read as spelled bytes."""
    from tokenizers import models

    ids, trailing = tokens.ids, set()
    for name in reversed(ids):
        if name not in tokens.added or name == rules.options.get("unk_token"):
            break
        trailing.add(name)
    if trailing.isdisjoint(chain(chain.from_iterable(merges), map("".join, merges))):
        ids = dict(islice(ids.items(), len(ids) - len(trailing)))
    return models.BPE(ids, merges, **rules.options)


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    prefix = f"tokenizer.{_TEMPLATE}."
    names = [key.removeprefix(prefix) for key in metadata.values if key.startswith(prefix)]
    named = {name: metadata.get(f"{_TEMPLATE}.{name}", str, "") for name in names}
    default = metadata.get(_TEMPLATE, str, "") or None
    return {"default": default, **named} if default and named else named or default
