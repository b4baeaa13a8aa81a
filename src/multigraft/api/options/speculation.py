"""The value of the option `speculative_config`."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from multigraft.api.options.flag_values import json_object, parse_size
from multigraft.api.options.quantization import INTEGER_FORMATS, METHODS
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

NAME = "speculative_config"
# Options that each stand for one key.
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
}
_LOOKUPS = ("lookup", "ngram", "[ngram]", "ngram_gpu", "suffix")
_OTHER_METHODS = re.compile(
    r"(\w+_)?mtp|p?eagle3?|medusa|mlp_speculator|dflash2?|dspark|dspine|dfly|lilicorr"
    r"|extract_hidden_states|custom_class"
)
_NAMED_METHODS = re.compile(r"eagle3|eagle(?=-)|dflash|dspark")  # as vLLM finds them in a name
_TELLING_KEYS = {"draft_vocab_size": "eagle3", "medusa_num_heads": "medusa"}  # of a config.json
_CORPUS_KEYS = ("suffix_decoding_corpus_tokens", "suffix_decoding_max_cached_requests")
# The engine chooses draft lengths by itself, and has one way to verify a draft.
_IGNORED_KEYS = (
    *("acceptance_method", "attention_backend", "code_revision", "custom_method"),
    *("disable_by_batch_size", "disable_eagle_block_drop", "disable_log_stats"),
    *("disable_logprobs", "disable_mqa_scorer", "disable_padded_drafter_batch"),
    *("draft_decode_context_parallel_size", "draft_lm_head_quantization", "draft_load_config"),
    *("draft_sample_method", "draft_tensor_parallel_size", "dspark_draft_topk"),
    *("enable_adaptive_verification", "enforce_eager", "fly_entropy_threshold"),
    *("fly_entropy_top_k", "fly_window_size", "index_share_for_mtp_iteration", "kv_cache_dtype"),
    *("moe_backend", "num_speculative_tokens_per_batch_size", "parallel_drafting"),
    *("posterior_alpha", "posterior_threshold"),
    *("rejection_sample_method", "speculative_token_tree", "speculator_options"),
    *("suffix_decoding_max_spec_factor", "suffix_decoding_max_tree_depth"),
    *("suffix_decoding_min_token_prob", "synthetic_acceptance_length"),
    *("synthetic_acceptance_rates", "use_local_argmax_reduction"),
)
_OTHER_TOKENIZER = "use_heterogeneous_vocab"
_TEXT_KEYS = ("method", "model", "quantization", "revision")
_MATCH_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_LEAST = {  # of each integer
    **dict.fromkeys(("num_speculative_tokens", *_CORPUS_KEYS), 0),
    **dict.fromkeys(_MATCH_KEYS, 1),
    "max_model_len": 2,
}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: Literal["none", "lookup", "draft_model"] = "lookup"
    num_speculative_tokens: int | None = None  # the longest draft; None leaves it to the engine
    keeps_answers: bool = True  # whether a lookup also searches earlier answers
    replaced_method: str | None = None  # the method that was asked for, if lookup stands in
    # Limits on how many of a sequence's last tokens a lookup matches.
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    # Of a draft model.
    model: str | None = None  # None for the base
    quantization: str | None = None
    revision: str | None = None
    max_model_len: int | None = None
    is_default: bool = False  # whether no option asked for this

    @classmethod
    def parse(cls, text: str | None, shorthands: Mapping[str, object]) -> Self:
        """From what `to_json` gave, and the values of the options in `SHORTHANDS`."""
        given = json.loads(text or "{}")
        for option, value in shorthands.items():
            key = SHORTHANDS[option]
            if value is not None and given.setdefault(key, value) != value:
                raise checks.refuse(option, value, f"None, since {key} is already {given[key]!r}")
        if not given:
            return cls(is_default=True)
        length, model = given.get("num_speculative_tokens"), given.get("model")
        method = _method(given.get("method"), model, given.get("quantization"))
        if method == "none" or length == 0:
            return cls("none")
        keeps_answers = all(given.get(key) != 0 for key in _CORPUS_KEYS)
        least, most = map(given.get, _MATCH_KEYS)
        if least and most:
            checks.integer(f"{NAME}'s prompt_lookup_min", least, 1, most)
        if method in _LOOKUPS:
            return cls("lookup", length, keeps_answers, None, least, most)
        if method != "draft_model":  # The length was chosen for that method.
            return cls("lookup", None, keeps_answers, method)
        if given.get(_OTHER_TOKENIZER):
            return cls("lookup", None, keeps_answers, _OTHER_TOKENIZER)
        if quantization := given.get("quantization"):
            choices = (*INTEGER_FORMATS, *METHODS) if model else INTEGER_FORMATS
            quantization = checks.choice(f"{NAME}'s quantization", quantization, choices)
        elif not model:
            raise InvalidRequestError(
                "the method draft_model needs a model, or the quantization int4 for the base to "
                "be its own draft"
            )
        draft = model, quantization, given.get("revision"), given.get("max_model_len")
        return cls("draft_model", length, keeps_answers, None, least, most, *draft)


def to_json(name: str, value: object) -> str:
    """Check a dict, or that dict as JSON, and leave out the keys that mean nothing here."""
    kept: dict[str, object] = {}
    given = value if isinstance(value, Mapping) else json_object(name, value)  # It may hold a Path.
    for written, each in given.items():
        key = str(written).replace("-", "_")
        if key not in (known := (*_TEXT_KEYS, *_LEAST, _OTHER_TOKENIZER, *_IGNORED_KEYS)):
            [nearest] = difflib.get_close_matches(key, known, n=1, cutoff=0)
            raise checks.refuse(f"a key of {name}", written, f"a known one, such as {nearest!r}")
        if each is not None and key in _LEAST:
            number = parse_size(each) if isinstance(each, str) else each  # vLLM takes "3" for 3.
            kept[key] = checks.integer(f"{name}'s {key}", number, _LEAST[key])
        elif each is not None and key in _TEXT_KEYS:
            kept[key] = checks.text(f"{name}'s {key}", each)
        elif each is not None and key == _OTHER_TOKENIZER:
            kept[key] = checks.flag(f"{name}'s {key}", each)
    return json.dumps(kept)


def lacked_method(settings: Mapping[str, Any]) -> str | None:
    """The method that a drafter's config.json is for, unless it is a model that runs by itself."""
    kind = str(settings.get("speculators_model_type") or settings.get("model_type"))
    if _OTHER_METHODS.fullmatch(kind) or "speculators_model_type" in settings:
        return kind
    names = f"{kind} {settings.get('architectures')}".lower().replace("assistant", "mtp")
    if found := re.search(r"eagle3?|medusa|dflash|dspark|mtp", names):
        return found[0]
    return next((method for key, method in _TELLING_KEYS.items() if key in settings), None)


def _method(method: str | None, model: str | None, quantization: str | None) -> str:
    method = method and method.lower()
    if method in (None, "draft_model"):
        if model in _LOOKUPS or not (method or model or quantization):
            return "lookup"
        # A folder's config.json is read later, and the names of its parents say nothing.
        name = os.path.basename((model or "").rstrip("/"))  # noqa: PTH119
        found = _NAMED_METHODS.search(name.lower())
        return found[0] if found else "draft_model"
    if method in ("none", *_LOOKUPS) or _OTHER_METHODS.fullmatch(method):
        return method
    raise checks.refuse(
        f"{NAME}'s method", method, "none, ngram, suffix, draft_model or another of vLLM's methods"
    )
