"""A GGUF file's end tokens and sampling defaults."""

import reprlib
from collections.abc import Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.gguf.keys import as_written

_ID_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_ID_LIST = "tokenizer.ggml.eos_token_ids"  # Only Ollama writes this.
# The converter keeps only one of a model's end tokens, so llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>", "<|file_sep|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>"),
}
# Some vocabularies have these as ordinary text, such as Qwen's and Gemma's HTML tag </s>.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]"}
_CONTROL = 3  # of token_type
_SAMPLING = {
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}


def end_tokens(metadata: Mapping[str, Any], vocab_size: int) -> frozenset[int]:
    ends = set()
    for key in (f"tokenizer.ggml.{name}_token_id" for name in _ID_KEYS):
        if type(token := metadata.get(key, -1)) is not int:
            raise ModelError(f"{key} is {reprlib.repr(token)}; expected an integer")
        ends.add(token)
    if {*map(type, listed := _list(metadata, _ID_LIST))} - {int}:
        raise ModelError(f"{_ID_LIST} is {reprlib.repr(listed)}; expected integers")
    ends.update(listed)
    texts, types = (_list(metadata, f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    found = {
        text: token
        for token, text in enumerate(texts)
        if text in _ENDS or (text in _ENDS_IF_CONTROL and types[token : token + 1] == [_CONTROL])
    }
    if "<|return|>" in found and "<|call|>" in found:
        found.pop("<|end|>", None)  # In gpt-oss, this ends one message of several in a turn.
    return frozenset(token for token in (*ends, *found.values()) if 0 <= token < vocab_size)


def _list(metadata: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(values := metadata.get(key, []), list):
        raise ModelError(f"{key} is {reprlib.repr(values)}; expected a list")
    return values


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As in generation_config.json. llama.cpp's own samplers keep their keys, to be refused."""
    config = {
        _SAMPLING.get(key, key): as_written(value)
        for key, value in metadata.items()
        if key in _SAMPLING or key.startswith("general.sampling.")
    }
    if config.get("repetition_penalty", 1) == 1:
        config.pop("general.sampling.penalty_last_n", None)
    return config
