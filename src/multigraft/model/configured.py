"""Open the model that an engine's options describe."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.quantization import METHODS, ONLINE_METHODS, QLORA, Recipe
from multigraft.errors import ModelError
from multigraft.model.files.choose import CONFIG, GENERATION
from multigraft.model.files.hub import Hub, expand_home
from multigraft.model.files.json_file import read_json
from multigraft.model.generation import generation_defaults, with_overrides
from multigraft.model.load import open_model, outline_model, token_ids
from multigraft.model.model import Model
from multigraft.model.pooling.options import with_pooling_options
from multigraft.model.quantized.bitsandbytes_at_load import quantized_at_load

logger = logging.getLogger("multigraft")


def open_configured(config: EngineConfig, hub: Hub) -> Model:
    model = _opened(partial(open_model, pools=config.pools), config, hub)
    model = with_pooling_options(_with_generation(model, config, hub), config)
    _check_scheme(config, model)
    # A merged model often keeps the quantization_config of its base, over weights that are floats.
    if not model.quantized and (recipe := _recipe(config)):
        return quantized_at_load(model, recipe, config.dtype)
    if config.quantization_config:
        logger.warning("quantization_config is not used: %s is already quantized.", config.model)
    return model


def outline_configured(config: EngineConfig, hub: Hub) -> Model:
    return _opened(outline_model, config, hub)


def config_file(config: EngineConfig, hub: Hub) -> Path | None:
    """The file that `hf_config_path` stands for."""
    if not (source := config.hf_config_path):
        return None
    if source.lower().endswith(".json"):
        return Path(expand_home(source))
    return (
        hub.folder(source, config.revision if source == config.model else None, [CONFIG]) / CONFIG
    )


def generation_file(config: EngineConfig, hub: Hub) -> Path | None:
    """The file that a folder or a hub id in `generation_config` stands for."""
    if not (source := config.generation_folder):
        return None
    if source.lower().endswith(".json"):
        return Path(expand_home(source))
    try:
        return hub.folder(source, None, [GENERATION]) / GENERATION
    except ModelError as error:
        raise ModelError(f"generation_config is neither auto nor vllm, and {error}") from error


def _opened(open_with: Callable[..., Model], config: EngineConfig, hub: Hub) -> Model:
    length, overrides = config.max_model_len, config.config_overrides
    arguments = config.model, hub, config.revision, length, config_file(config, hub)
    model = open_with(*arguments, overrides)
    may_exceed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if may_exceed and length and length > model.spec.max_positions:
        logger.warning("The model was trained on only %d positions.", model.spec.max_positions)
        model = open_with(*arguments, overrides | {"max_position_embeddings": length})
    return model.without_vision(config.no_images) if model.vision and config.no_images else model


def _with_generation(model: Model, config: EngineConfig, hub: Hub) -> Model:
    defaults, ends = model.generation_defaults, model.eos_token_ids
    if file := generation_file(config, hub):
        generation = read_json(file, ModelError)
        defaults = generation_defaults(generation, file)
        ends |= token_ids(generation.get("eos_token_id"), file)
    elif config.generation_config == "vllm":
        defaults = generation_defaults({}, Path())
    if overrides := config.generation_overrides:
        defaults = with_overrides(defaults, overrides)
        ends |= token_ids(overrides.get("eos_token_id"), Path("override_generation_config"))
    ends = frozenset(token for token in ends if 0 <= token < model.spec.vocab_size)
    return replace(model, generation_defaults=defaults, eos_token_ids=ends)


def _recipe(config: EngineConfig) -> Recipe | None:
    if config.quantization_config:
        return Recipe.parse("quantization_config", config.quantization_config)
    return QLORA if "bitsandbytes" in (config.quantization, config.load_format) else None


def _check_scheme(config: EngineConfig, model: Model) -> None:
    asked = {"quantization": config.quantization, "load_format": config.load_format}
    if config.quantization_config:
        asked["quantization_config"] = "bitsandbytes"
    for option, name in asked.items():
        methods = METHODS.get(name or "")
        if not methods or (model.scheme or "bitsandbytes") in methods:
            continue
        if name in ONLINE_METHODS and not model.scheme:
            logger.warning(
                "quantization %s is not used: the weights stay as they are, which is more precise "
                "and takes more memory. int8 halves them.",
                name,
            )
            continue
        if model.scheme:
            raise ModelError(
                f"{option} asks for {name}, and {config.model} is quantized with {model.scheme}; "
                f"leave {option} out, since the model's files decide"
            )
        raise ModelError(
            f"{option} asks for {name}, and {config.model} is not quantized; pass a model in that "
            "format, or quantize this one as it loads, with quantization int8, int4 or bitsandbytes"
        )
