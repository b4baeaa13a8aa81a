"""The values of the options `quantization` and `quantization_config`."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

from multigraft.utils import checks

INTEGER_FORMATS = "int8", "int4"  # which a back end makes from floats
_METHOD = "bitsandbytes"
_AWQ, _GPTQ = ("awq", "auto-round"), ("gptq", "auto-round")
# vLLM makes these from a 16-bit model as it loads. Here such a model stays as it is.
ONLINE_METHODS = (
    *("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "mxfp8", "experts_int8"),
    "int8_per_channel_weight_only",
)
# vLLM's names, each with the `quant_method`s of the checkpoints that it takes.
METHODS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq", "cpu_awq"), _AWQ),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq", "cpu_gptq", "gptq_bitblas"), _GPTQ),
    **dict.fromkeys(("marlin", "moe_wna16", "ipex"), ("awq", *_GPTQ)),
    **dict.fromkeys(("auto-round", "inc"), ("auto-round",)),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), ("compressed-tensors",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4"), ("modelopt",)),
    **dict.fromkeys(ONLINE_METHODS, ("fp8",)),
    **{name: (name,) for name in ("bitsandbytes", "fbgemm_fp8", "gguf")},
}
# BitsAndBytesConfig also has these, which do not change a weight's values.
_IGNORED_KEYS = (
    *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_enable_fp32_cpu_offload"),
    *("llm_int8_threshold", "llm_int8_has_fp16_weight", "_load_in_4bit", "_load_in_8bit"),
)


@dataclass(frozen=True)
class Recipe:
    """The fields of transformers' `BitsAndBytesConfig` that decide values, with its defaults."""

    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    llm_int8_skip_modules: tuple[str, ...] | None = None  # None skips the head

    @classmethod
    def parse(cls, name: str, value: object) -> Self:
        """From a `BitsAndBytesConfig`, a dict of its fields, or that dict as JSON."""
        given = {key: each for key, each in _as_mapping(name, value).items() if each is not None}
        checks.choice(f"{name}'s quant_method", given.pop("quant_method", _METHOD), [_METHOD])
        known = [each.name for each in fields(cls)]
        for key in given.keys() - {*known, *_IGNORED_KEYS, "load_in_4bit"}:
            raise checks.refuse(f"a key of {name}", key, f"one of {', '.join(known)}")
        is_8bit = checks.flag("load_in_8bit", given.get("load_in_8bit", False))
        if checks.flag("load_in_4bit", given.get("load_in_4bit", not is_8bit)) == is_8bit:
            raise checks.refuse(name, value, "exactly one of load_in_4bit and load_in_8bit")
        quant_type = given.get("bnb_4bit_quant_type", "fp4")
        return cls(
            is_8bit,
            checks.choice("bnb_4bit_quant_type", quant_type, ("nf4", "fp4")),
            checks.flag("bnb_4bit_use_double_quant", given.get("bnb_4bit_use_double_quant", False)),
            _patterns("llm_int8_skip_modules", given.get("llm_int8_skip_modules")),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))


QLORA = Recipe(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def _as_mapping(name: str, value: object) -> Mapping[str, object]:
    try:
        if hasattr(value, "to_json_string"):
            value = value.to_json_string(use_diff=False)
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise checks.refuse(name, value, "a BitsAndBytesConfig, or its fields as a dict or JSON")
    return parsed


def _patterns(name: str, values: object) -> tuple[str, ...] | None:
    if values is None:
        return None
    for pattern in (patterns := checks.texts(name, values)):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise checks.refuse(name, pattern, "a module's name or a regular expression") from error
    return tuple(sorted({*patterns}))
