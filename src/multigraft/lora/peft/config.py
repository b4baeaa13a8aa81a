"""Read PEFT's config. Each option is used, changes no answer, or is refused by name."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from multigraft.errors import AdapterError
from multigraft.lora.trainers.config import Origin, is_note, origin_of

FLOAT32_MAX = 3.4e38
ALL_LINEAR = "all-linear"
CLASSIFYING_TASKS = "SEQ_CLS", "TOKEN_CLS"

# These options affect only training, or their effect shows in the tensors or `init_lora_weights`.
HARMLESS = frozenset(
    {
        "astra_config",
        "auto_mapping",
        "bias",
        "corda_config",
        "eva_config",
        "fan_in_fan_out",  # A and B are stored the same way for a transposed layer
        "inference_mode",
        "init_ia3_weights",
        "loftq_config",
        "lora_B_layout",  # Unsloth's key, which is read into `Origin`
        "lora_dropout",
        "lora_ga_config",
        "megatron_core",
        "merge_weights",  # PEFT 0.2's
        "model_key_mapping",  # ms-swift's
        "peft_version",
        "qalora_group_size",
        "runtime_config",
    }
)
UNSUPPORTED: Mapping[str, str] = {
    "arrow_config": "Arrow routing",
    "enable_lora": "LoRA on parts of a fused layer",
    "kasa_config": "KaSA",
    "layer_replication": "repeating layers",
    "megatron_config": "a Megatron layer",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qa_lora": "QA-LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
# A config written for several loaders may repeat an option under another name.
_OTHER_NAMES = {"alpha": "lora_alpha", "lora_r": "r", "lora_rank": "r", "rank": "r"}
_TASKS_BY_CLASS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
# Other initializations, such as PiSSA, OLoRA, CorDA and LoftQ, rewrite the base's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

Names = str | tuple[str, ...] | None  # a regular expression, or the ends of modules' names


@dataclass(frozen=True)
class PeftConfig:
    """The options in use, under PEFT's names. Mappings are held as pairs, to be hashable."""

    peft_type: str
    task_type: str | None
    base_model_name_or_path: str | None
    revision: str | None  # of the base
    init_lora_weights: bool | str
    r: int
    lora_alpha: float
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    rank_pattern: tuple[tuple[str, int], ...]
    alpha_pattern: tuple[tuple[str, float], ...]
    target_modules: Names
    exclude_modules: Names
    feedforward_modules: Names
    target_parameters: tuple[str, ...]
    modules_to_save: tuple[str, ...]
    trainable_token_indices: tuple[tuple[str, tuple[int, ...]], ...]  # "" is the embedding
    layers_to_transform: int | tuple[int, ...] | None
    layers_pattern: Names
    alora_invocation_tokens: tuple[int, ...]
    origin: Origin


USED = frozenset(field.name for field in fields(PeftConfig)) - {"origin"}
_MERGE = "merge the adapter into its base with PEFT and serve that as the model"


def parse_peft_config(settings: Mapping[str, Any], folder: Path | None = None) -> PeftConfig:
    def take(key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = default if settings.get(key) is None else settings[key]
        if value is not None and not is_valid(value):
            raise AdapterError(f"{key} is {reprlib.repr(value)}; expected {expected}")
        return _frozen(value)

    def flag(key: str) -> Any:
        return take(key, False, lambda value: type(value) is bool, "true or false")

    def names(key: str, allows_pattern: bool = True) -> Any:
        if allows_pattern:
            found = take(key, None, _one_or_many(_is_text), "a string or a list of strings")
        else:
            found = take(key, [], _many(_is_text), "a list of strings")
        if not isinstance(found, tuple):
            return found
        # verl saves a string as the list of its characters.
        is_spelled_out = len(found) > 1 and all(len(name) == 1 for name in found)
        if allows_pattern and (is_spelled_out or found == (ALL_LINEAR,)):
            return "".join(found)
        return tuple(sorted(found))  # PEFT writes them in no fixed order.

    peft_type, origin = _peft_type(settings.get("peft_type")), origin_of(settings, folder)
    _refuse_others(settings, origin)
    tokens = take("trainable_token_indices", [], _is_tokens, "token ids, or lists of them by name")
    return PeftConfig(
        peft_type=peft_type,
        task_type=_task_type(settings),
        base_model_name_or_path=take("base_model_name_or_path", None, _is_text, "a string"),
        revision=settings["revision"] if _is_text(settings.get("revision")) else None,
        init_lora_weights=take(
            "init_lora_weights",
            True,
            lambda start: (start.lower() if _is_text(start) else start) in _PLAIN_INITS,
            f"a start that leaves the base as it is, one of {_PLAIN_INITS}; save_pretrained's "
            "path_initial_model_for_weight_conversion turns PiSSA or OLoRA into plain LoRA",
        ),
        r=take("r", 8, _is_rank, "a positive integer"),
        lora_alpha=take("lora_alpha", 8, _is_alpha, "a finite number"),
        use_rslora=flag("use_rslora"),
        use_dora=flag("use_dora"),
        lora_bias=flag("lora_bias"),
        ensure_weight_tying=flag("ensure_weight_tying"),
        rank_pattern=take("rank_pattern", {}, _by_name(_is_rank), "positive integers by name"),
        alpha_pattern=take("alpha_pattern", {}, _by_name(_is_alpha), "finite numbers by name"),
        target_modules=names("target_modules"),
        exclude_modules=names("exclude_modules"),
        feedforward_modules=names("feedforward_modules"),
        target_parameters=names("target_parameters", allows_pattern=False),
        modules_to_save=names("modules_to_save", allows_pattern=False),
        trainable_token_indices=(("", tokens),) if tokens and type(tokens[0]) is int else tokens,
        layers_to_transform=take(
            "layers_to_transform", None, _one_or_many(lambda n: type(n) is int), "layer numbers"
        ),
        layers_pattern=take("layers_pattern", None, _one_or_many(_is_text), "one or more strings"),
        alora_invocation_tokens=take("alora_invocation_tokens", [], _many(_is_id), "token ids"),
        origin=origin,
    )


def _peft_type(value: object) -> str:
    if not value:
        raise AdapterError("peft_type is missing; expected 'LORA' or 'IA3'")
    if (kind := str(value).strip().upper()) not in ("LORA", "IA3"):
        raise AdapterError(
            f"peft_type is {reprlib.repr(value)}; expected 'LORA' or 'IA3'. For any other method, "
            f"{_MERGE}"
        )
    return kind


def _task_type(settings: Mapping[str, Any]) -> str | None:
    """Without a task, PEFT records the class of the model."""
    if task := settings.get("task_type"):
        return str(task).strip().upper().removeprefix("TASKTYPE.")
    mapping = settings.get("auto_mapping")
    name = str(mapping.get("base_model_class")) if isinstance(mapping, Mapping) else ""
    return next((task for end, task in _TASKS_BY_CLASS.items() if name.endswith(end)), None)


def _refuse_others(settings: Mapping[str, Any], origin: Origin) -> None:
    if settings.get("invocation_string") and not settings.get("alora_invocation_tokens"):
        raise AdapterError(
            "invocation_string marks an activated LoRA of IBM's alora package, which PEFT would "
            "apply to every token; use a release of the adapter that has alora_invocation_tokens, "
            "or add that option with the string's token ids"
        )
    for key, value in settings.items():
        if key in USED or key in HARMLESS or _is_off(value):
            continue
        if key in UNSUPPORTED:
            problem = f"{UNSUPPORTED[key]} is not supported; train without it"
        elif is_note(key, origin) or value == settings.get(_OTHER_NAMES.get(key, "")):
            continue
        else:
            problem = "no such option is known; remove it if it changes no answer"
        raise AdapterError(f"{key} is {reprlib.repr(value)}, and {problem}, or {_MERGE}")
    if settings.get("use_dora") and settings.get("lora_bias"):
        raise AdapterError("use_dora and lora_bias are both set, which PEFT refuses; keep one")


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, _frozen(each)) for key, each in value.items())
    return tuple(value) if isinstance(value, list) else value


def _is_off(value: object) -> bool:
    return value is False or value in (None, "", "none", [], {})


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < FLOAT32_MAX


def _is_id(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_tokens(value: object) -> bool:
    is_ids = _many(_is_id)
    return is_ids(value) or _by_name(is_ids)(value)


def _many(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


def _one_or_many(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(is_valid, value if isinstance(value, list) else [value]))


def _by_name(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))
