"""The options of an engine. Each is an argument of `LLM` and a flag of the command line."""

import difflib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from multigraft.api.options import images
from multigraft.api.options.flag_values import NOTHING, json_object, parse_size
from multigraft.api.options.pooler_config import PoolerConfig
from multigraft.api.options.quantization import INTEGER_FORMATS, METHODS, Recipe
from multigraft.api.options.speculation import SHORTHANDS, SpeculativeConfig, to_json
from multigraft.api.options.vllm_options import FLAGS, check_options
from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_LOAD_FORMATS = ("auto", "safetensors", "hf", "bitsandbytes", "gguf")
# vLLM's other ways to read the weights that a model also has in transformers' format.
_OTHER_LOADERS = ("fastsafetensors", "instanttensor", "mistral", "npcache", "pt", "runai_streamer")
_LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
# Each value of vLLM's older `task` that pools, and what `convert` now calls it.
_TASKS = {"embedding": "embed", "score": "classify"} | {
    name: name for name in ("embed", "classify", "reward")
}

Check = Callable[[str, Any], Any]
_text = checks.text


def _option(default: Any, check: Check, help: str) -> Any:
    return field(default=default, metadata={"check": check, "help": help})


def _size_option(default: int | None, check: Check, help: str) -> Any:
    """An option that also takes text such as 4k."""

    def checked(name: str, value: object) -> Any:
        return check(name, parse_size(value) if isinstance(value, str) else value)

    return field(default=default, metadata={"check": checked, "help": help, "parse": parse_size})


def _text_or_none(name: str, value: object) -> str | None:
    return None if value in NOTHING else _text(name, value)


def _token(name: str, value: object) -> str | bool:
    return value if isinstance(value, bool) else _text(name, value)


def _dtype(name: str, value: object) -> str:
    choices = ("auto", "bfloat16", "float16", "float32", *_DTYPE_ALIASES)
    dtype = checks.choice(name, str(value).removeprefix("torch."), choices)
    return _DTYPE_ALIASES.get(dtype, dtype)


def _recipe(name: str, value: object) -> str:
    return Recipe.parse(name, value).to_json()


def _load_format(name: str, value: object) -> str:
    choice = checks.choice(name, value, (*_LOAD_FORMATS, *_OTHER_LOADERS))
    return "auto" if choice in _OTHER_LOADERS else choice


def _json(name: str, value: object) -> str | None:
    """One spelling for equal values, since a batch job compares them."""
    return json.dumps(given, sort_keys=True) if (given := json_object(name, value)) else None


def _pooler(name: str, value: object) -> str | None:
    return PoolerConfig.parse(name, value).to_json()


def _generation_source(name: str, value: object) -> str:
    return source.lower() if (source := _text(name, value)).lower() in ("auto", "vllm") else source


def _length(name: str, value: object) -> int | None:
    return None if value in (-1, "auto") else checks.integer(name, value, 2)


def _count(low: int = 1, high: int = 2**63 - 1) -> Check:
    return partial(checks.integer, low=low, high=high)


def _one_of(*choices: str) -> Check:
    return partial(checks.choice, choices=choices)


@dataclass(frozen=True)
class EngineConfig:
    """None, for any option, means its default."""

    model: str = _option(DEFAULT_MODEL, _text, "A hub id, a folder or a GGUF file.")
    tokenizer: str | None = _option(None, _text, "Where the tokenizer is, if not with the model.")
    revision: str | None = _option(None, _text, "The model's branch, tag or commit on the hub.")
    tokenizer_revision: str | None = _option(None, _text, "The same for the tokenizer.")
    download_dir: str | None = _option(None, _text, "Where downloads are kept.")
    hf_token: str | bool | None = field(
        default=None, repr=False, metadata={"check": _token, "help": "A token for the hub."}
    )
    dtype: str = _option("auto", _dtype, "auto, bfloat16, float16 or float32.")
    device: str = _option("auto", _one_of("auto", "cpu", "cuda"), "auto, cpu or cuda.")
    quantization: str | None = _option(
        None,
        _one_of(*INTEGER_FORMATS, *METHODS),
        "int8, int4 or bitsandbytes quantizes the weights as they load. A quantized model needs "
        "none, and takes vLLM's name for its scheme.",
    )
    quantization_config: str | None = _option(
        None, _recipe, "BitsAndBytesConfig's fields as JSON, in place of QLoRA's recipe."
    )
    load_format: str = _option(
        "auto", _load_format, "bitsandbytes and gguf mean the same as in quantization."
    )
    hf_config_path: str | None = _option(
        None, _text, "A hub id, folder or file whose config.json replaces the model's."
    )
    hf_overrides: str | None = _option(None, _json, "Keys that replace config.json's, as JSON.")
    rope_scaling: str | None = _option(None, _json, "An older way to give that one key.")
    rope_theta: float | None = _option(None, checks.positive, "An older way to give that one key.")
    runner: str = _option(
        "auto", _one_of("auto", "generate", "pooling"), "With pooling, the model writes no text."
    )
    convert: str = _option(
        "auto",
        _one_of("auto", "none", "embed", "classify", "reward"),
        "embed, classify or reward serves the model as that kind.",
    )
    task: str = _option(
        "auto", _one_of("auto", "generate", *_TASKS), "An older way to give those two."
    )
    pooler_config: str | None = _option(
        None, _pooler, "How the model pools, as JSON: pooling_type, use_activation and so on."
    )
    override_pooler_config: str | None = _option(None, _pooler, "An older name for that.")
    seed: int | None = _option(
        None, _count(-(2**63), 2**64 - 1), "Seeds the requests that have no seed."
    )
    generation_config: str = _option(
        "auto",
        _generation_source,
        "auto takes the model's sampling defaults, vllm none, and a folder or hub id its own.",
    )
    override_generation_config: str | None = _option(
        None, _json, "Sampling defaults that replace those, as JSON. max_new_tokens is a limit."
    )
    reasoning_config: str | None = _option(
        None, _json, "As JSON, the reasoning_end_str that a spent thinking_token_budget forces."
    )
    max_model_len: int | None = _size_option(
        None, _length, "The most tokens in a prompt and its output."
    )
    max_num_seqs: int = _option(256, _count(), "The most sequences in one step.")
    max_num_batched_tokens: int | None = _size_option(
        None, _count(1, 2**20), "The most tokens in one step."
    )
    long_prefill_token_threshold: int = _size_option(
        0, _count(0), "The most tokens of one prompt in one step; 0 for no limit."
    )
    scheduling_policy: str = _option(
        "fcfs", _one_of("fcfs", "priority"), "With priority, a request's priority counts."
    )
    block_size: int = _option(16, _count(1, 2**16), "Tokens in a block of the cache.")
    kv_cache_memory_bytes: int | None = _size_option(None, _count(), "The size of the cache.")
    adapter_memory_bytes: int | None = _size_option(None, _count(), "Memory for loaded adapters.")
    adapter_cache_dir: str | None = _option(
        None, _text, "Where adapters from object stores are kept."
    )
    adapter_cache_bytes: int = _size_option(
        10 * 2**30, _count(), "The most bytes that are kept there."
    )
    request_memory_bytes: int | None = _size_option(
        None, _count(), "The memory for a server's requests: bodies, prompts and outputs."
    )
    num_threads: int | None = _option(None, _count(1, 1024), "Threads that compute on the CPU.")
    enable_prefix_caching: bool = _option(True, checks.flag, "Reuse the cache of a common prefix.")
    logprobs_mode: str = _option(
        "raw_logprobs", _one_of(*_LOGPROBS_MODES), f"{', '.join(_LOGPROBS_MODES)}."
    )
    max_logprobs: int = _option(-1, _count(-1), "The most logprobs a position; -1 for no limit.")
    gpu_memory_utilization: float = _option(
        0.9, partial(checks.positive, high=1), "The share of a GPU's memory to use."
    )
    tensor_parallel_size: int = _option(1, _count(0, 64), "GPUs that share the model.")
    enforce_eager: bool = _option(False, checks.flag, "Use no CUDA graphs.")
    max_loras: int | None = _option(None, _count(), "The most distinct adapters in one step.")
    max_cpu_loras: int | None = _option(None, _count(), "The most adapters in memory.")
    max_lora_rank: int | None = _option(None, _count(), "Refuse adapters of a higher rank.")
    allow_base_mismatch: bool = _option(
        False, checks.flag, "Serve adapters that were made for another base model."
    )
    language_model_only: bool = _option(False, checks.flag, "Refuse images.")
    limit_mm_per_prompt: str | None = _option(
        None, images.limits, 'The most images in a prompt, as JSON: {"image": 2}.'
    )
    mm_processor_kwargs: str | None = _option(
        None, _json, "Settings of the model's image processor, as JSON."
    )
    media_io_kwargs: str | None = _option(
        None,
        images.io_options,
        'What shows through a transparent image: {"image": {"rgba_background_color": [R, G, B]}}.',
    )
    mm_processor_cache_gb: float = _option(
        0.5, partial(checks.number, low=0, high=2**20), "The most GiB of cached image embeddings."
    )
    allowed_media_domains: tuple[str, ...] | None = _option(
        None, images.domains, "Hosts from which a request's images are fetched; * for any."
    )
    allowed_local_media_path: str | None = _option(
        None, _text_or_none, "A folder whose images a request may name with file://."
    )
    speculative_config: str | None = _option(
        None, to_json, "How tokens are drafted, as JSON: method, model, quantization and so on."
    )
    spec_method: str | None = _option(
        None, _text_or_none, "ngram (the default), draft_model or none."
    )
    spec_model: str | None = _option(
        None, _text_or_none, "A draft model, with the base's tokenizer."
    )
    spec_tokens: int | None = _option(None, _count(0), "The most tokens in a draft.")
    speculative_model: str | None = _option(None, _text_or_none, "An older name for spec_model.")
    num_speculative_tokens: int | None = _option(None, _count(0), "An older name for spec_tokens.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            value = (
                option.default if value is None else option.metadata["check"](option.name, value)
            )
            object.__setattr__(self, option.name, value)
        _ = self.speculation  # which checks that these options agree
        if self.pools and "generate" in (self.runner, self.task):
            raise InvalidRequestError(
                "of runner, convert and task, one asks to generate and another to pool; leave "
                "them out, and a model does both"
            )
        if self.pooler_config and self.override_pooler_config not in (None, self.pooler_config):
            raise InvalidRequestError("pooler_config and override_pooler_config differ; give one")
        if self.integer_format and self.dtype == "float32":
            raise checks.refuse(
                "dtype",
                self.dtype,
                f"auto or bfloat16, because quantization is {self.quantization}",
            )

    @property
    def integer_format(self) -> str | None:
        """What the back end makes of the matrices that the model gives it as floats."""
        return self.quantization if self.quantization in INTEGER_FORMATS else None

    @property
    def conversion(self) -> str | None:
        return _TASKS.get(self.convert) or _TASKS.get(self.task)

    @property
    def pools(self) -> bool:
        """Whether the base is to write no text."""
        return self.runner == "pooling" or self.conversion is not None

    @property
    def pooler(self) -> PoolerConfig:
        given = self.pooler_config or self.override_pooler_config
        return PoolerConfig.parse("pooler_config", given or {})

    @property
    def speculation(self) -> SpeculativeConfig:
        shorthands = {name: getattr(self, name) for name in SHORTHANDS}
        return SpeculativeConfig.parse(self.speculative_config, shorthands)

    @property
    def config_overrides(self) -> dict[str, Any]:
        scaling = self.rope_scaling and json.loads(self.rope_scaling)
        older = {"rope_scaling": scaling, "rope_theta": self.rope_theta}
        given = {key: value for key, value in older.items() if value}
        return given | json_object("hf_overrides", self.hf_overrides or {})

    @property
    def max_images(self) -> int:
        limits = json.loads(self.limit_mm_per_prompt or "{}")
        return int(limits.get("image", images.DEFAULT_MAX_IMAGES))

    @property
    def no_images(self) -> str:
        """Why these options rule out every image, if they do. Text is served all the same."""
        if self.language_model_only:
            return "language_model_only is set"
        if not self.max_images:
            return "limit_mm_per_prompt allows none"
        for key in sorted(self._image_io.keys() - {images.BACKGROUND}):
            return f"media_io_kwargs has {key!r} for images, which is not supported"
        return ""

    @property
    def processor_options(self) -> dict[str, Any]:
        return json_object("mm_processor_kwargs", self.mm_processor_kwargs or {})

    @property
    def image_background(self) -> tuple[int, ...] | None:
        return tuple(self._image_io.get(images.BACKGROUND, ())) or None

    @property
    def image_cache_bytes(self) -> int:
        return int(self.mm_processor_cache_gb * 2**30)

    @property
    def _image_io(self) -> dict[str, Any]:
        return dict(json.loads(self.media_io_kwargs or "{}").get("image", {}))

    @property
    def generation_folder(self) -> str | None:
        return None if self.generation_config in ("auto", "vllm") else self.generation_config

    @property
    def generation_overrides(self) -> dict[str, Any]:
        given = json_object("override_generation_config", self.override_generation_config or {})
        return {"max_new_tokens" if key == "max_tokens" else key: given[key] for key in given}

    def with_speculation(self, **keys: object) -> Self:
        """These options, with other values for some keys of `speculative_config`."""
        given = json.loads(self.speculative_config or "{}") | keys
        replaced: dict[str, Any] = {name: None for name, key in SHORTHANDS.items() if key in keys}
        return replace(self, speculative_config=json.dumps(given), **replaced)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        known = {option.name for option in fields(cls)}
        for name in sorted(options.keys() - known - FLAGS.keys()):
            names = known | {name for name, flag in FLAGS.items() if flag.is_of_engine}
            [nearest] = difflib.get_close_matches(name, names, n=1, cutoff=0)
            raise InvalidRequestError(f"{name!r} is not an option; the nearest is {nearest!r}")
        check_options({name: value for name, value in options.items() if name not in known})
        return cls(**{name: value for name, value in options.items() if name in known})
