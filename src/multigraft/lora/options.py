"""Read PEFT's LoraConfig. Each option is used, known to change no answer, or refused by name."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from multigraft.errors import AdapterError

FLOAT32_MAX = 3.4e38

# These shape only the training, or show in the tensors or in `init_lora_weights` when they matter.
HARMLESS = frozenset(
    {
        "astra_config",
        "auto_mapping",
        "corda_config",
        "ensure_weight_tying",
        "eva_config",
        "fan_in_fan_out",  # A and B are stored the same way for a transposed layer
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_core",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "task_type",
    }
)
UNSUPPORTED: Mapping[str, str] = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "bias": "training the base's biases",
    "kasa_config": "KaSA",
    "layer_replication": "repeating layers",
    "lora_bias": "a bias on B",
    "megatron_config": "a Megatron layer",
    "modules_to_save": "training whole modules",
    "monteclora_config": "MonteCLoRA",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "training single tokens",
    "use_bdlora": "block-diagonal LoRA",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
# The other starts, such as PiSSA, OLoRA, CorDA and LoftQ, rewrite the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Options:
    """The options in use, under PEFT's names."""

    peft_type: str
    base_model_name_or_path: str | None
    init_lora_weights: bool | str
    r: int
    lora_alpha: float
    use_rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    target_modules: str | list[str] | None
    exclude_modules: str | list[str] | None
    layers_to_transform: int | list[int] | None
    layers_pattern: str | list[str] | None


USED = frozenset(field.name for field in fields(Options))


def parse_options(config: Mapping[str, Any]) -> Options:
    def take(key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = default if config.get(key) is None else config[key]
        if value is not None and not is_valid(value):
            raise AdapterError(f"{key} is {reprlib.repr(value)}; expected {expected}")
        return value

    if (kind := config.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {reprlib.repr(kind)}; only 'LORA' is supported")
    for key, value in config.items():
        if key in USED or key in HARMLESS or _is_off(value):
            continue
        if key in UNSUPPORTED:
            problem = f"{UNSUPPORTED[key]} is not supported; train without it"
        else:
            problem = "no such option is known; remove it if it changes no answer"
        raise AdapterError(
            f"{key} is {reprlib.repr(value)}, and {problem}, "
            "or merge the adapter into its base with PEFT and serve that as the model"
        )
    is_names, names = _one_or_many(_is_text), "a string or a list of strings"
    return Options(
        peft_type="LORA",
        base_model_name_or_path=take("base_model_name_or_path", None, _is_text, "a string"),
        init_lora_weights=take(
            "init_lora_weights",
            True,
            lambda start: (start.lower() if _is_text(start) else start) in _PLAIN_STARTS,
            f"a start that leaves the base as it is, one of {_PLAIN_STARTS}; save_pretrained's "
            "path_initial_model_for_weight_conversion turns PiSSA or OLoRA into plain LoRA",
        ),
        r=take("r", 8, _is_rank, "a positive integer"),
        lora_alpha=take("lora_alpha", 8, _is_alpha, "a finite number"),
        use_rslora=take("use_rslora", False, lambda flag: type(flag) is bool, "true or false"),
        rank_pattern=take("rank_pattern", {}, _by_name(_is_rank), "positive integers by name"),
        alpha_pattern=take("alpha_pattern", {}, _by_name(_is_alpha), "finite numbers by name"),
        target_modules=take("target_modules", None, is_names, names),
        exclude_modules=take("exclude_modules", None, is_names, names),
        layers_to_transform=take(
            "layers_to_transform", None, _one_or_many(lambda n: type(n) is int), "layer numbers"
        ),
        layers_pattern=take("layers_pattern", None, is_names, names),
    )


def _is_off(value: object) -> bool:
    return value is False or value in (None, "", "none", [], {})


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < FLOAT32_MAX


def _one_or_many(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(is_valid, value if isinstance(value, list) else [value]))


def _by_name(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))
