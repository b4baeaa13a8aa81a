"""A model's sampling defaults, from its generation_config.json."""

import difflib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from multigraft.api.sampling_params import SMALLEST_TOP_P, SamplingParams
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.utils import checks

# Keys that are applied, and their names in SamplingParams.
_APPLIED = {
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "suppress_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# The other keys by which transformers chooses tokens, and the values at which they do nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "general.sampling.mirostat": (0,),  # This key and the next three are from a GGUF file.
    "general.sampling.penalty_last_n": (-1,),
    "general.sampling.sequence": (),
    "general.sampling.xtc_probability": (0,),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # min_length counts the prompt, which has a token at least.
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
_REFUSED_IF_SAMPLING = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (), "typical_p": (1,)}
_REFUSED_IF_GREEDY = {"penalty_alpha": (0,)}
_OTHER_KEYS = "bos_token_id", "do_sample", "eos_token_id", "pad_token_id"


def generation_defaults(generation: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Keyword arguments of SamplingParams. Reading them raises if the file cannot be applied."""
    return _Defaults(generation, path)


def with_overrides(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `generation_defaults` gave, with other values for some of the file's keys."""
    known = {*_APPLIED, *_REFUSED, *_REFUSED_IF_SAMPLING, *_REFUSED_IF_GREEDY, *_OTHER_KEYS}
    try:
        for key in sorted(overrides.keys() - known):
            [nearest] = difflib.get_close_matches(key, [*_APPLIED, *_OTHER_KEYS], n=1, cutoff=0)
            raise checks.refuse("a key", key, f"one of generation_config.json, such as {nearest!r}")
        _read(overrides)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"override_generation_config: {error}") from None
    file = cast(_Defaults, defaults)
    samples = {"do_sample": True} if overrides.get("temperature") else {}
    return _Defaults({**file.generation, **samples, **overrides}, file.path)


class _Defaults(Mapping[str, Any]):
    """The keys are checked on first use, so a bad one stops only a caller that needs them."""

    def __init__(self, generation: Mapping[str, Any], path: Path) -> None:
        self.generation, self.path = generation, path

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def _values(self) -> dict[str, Any]:
        try:
            return _read(self.generation)
        except InvalidRequestError as error:
            raise ModelError(
                f"{self.path}: {error}. Edit a copy of the model, or set "
                "generation_config to vllm to leave the file's sampling defaults unused"
            ) from None


def _read(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in generation.items() if value is not None}
    samples = checks.flag("do_sample", given.get("do_sample", True))
    refused = _REFUSED | (_REFUSED_IF_SAMPLING if samples else {})
    if not given.get("do_sample"):  # transformers is greedy unless told otherwise.
        refused |= _REFUSED_IF_GREEDY
    for key, neutral in refused.items():
        if key in given and given[key] not in neutral:
            raise checks.refuse(key, given[key], "null, as it is not supported")
    values = {
        name: _checked(key, name, given[key]) for key, name in _APPLIED.items() if key in given
    }
    if not samples:
        values["temperature"] = 0.0
    if least := values.get("min_tokens"):
        most = values.setdefault("max_tokens", None)  # SamplingParams' 16 may be too few.
        values["min_tokens"] = min(least, most or least)
    return values


def _checked(key: str, name: str, value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and name.endswith(("_k", "_tokens")):
        value = int(value)
    if name == "top_p" and value == 0:  # transformers then keeps the likeliest token.
        value = SMALLEST_TOP_P
    try:
        return getattr(SamplingParams.from_optional(**{"max_tokens": None, name: value}), name)
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error).replace(name, key, 1)) from None
