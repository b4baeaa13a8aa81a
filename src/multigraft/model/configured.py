"""Open the model that an engine's options describe."""

import logging
from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.api.quantization import METHODS, QLORA, Recipe
from multigraft.errors import ModelError
from multigraft.model.files import CONFIG
from multigraft.model.hub import Hub, expand_home
from multigraft.model.load import Model, open_model, outline_model
from multigraft.model.quantized.bitsandbytes_at_load import quantized_at_load

logger = logging.getLogger("multigraft")


def open_configured(config: EngineConfig, hub: Hub) -> Model:
    file = config_file(config, hub)
    model = open_model(config.model, hub, config.revision, config.max_model_len, file)
    _check_scheme(config, model)
    # A merged model often keeps the quantization_config of its base, over weights that are floats.
    if not model.quantized and (recipe := _recipe(config)):
        return quantized_at_load(model, recipe, config.dtype)
    if config.quantization_config:
        logger.warning("quantization_config is not used: %s is already quantized.", config.model)
    return model


def outline_configured(config: EngineConfig, hub: Hub) -> Model:
    file = config_file(config, hub)
    return outline_model(config.model, hub, config.revision, config.max_model_len, file)


def config_file(config: EngineConfig, hub: Hub) -> Path | None:
    """The file that `hf_config_path` stands for."""
    if not (source := config.hf_config_path):
        return None
    if source.lower().endswith(".json"):
        return Path(expand_home(source))
    return (
        hub.folder(source, config.revision if source == config.model else None, [CONFIG]) / CONFIG
    )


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
        if model.scheme:
            raise ModelError(
                f"{option} asks for {name}, and {config.model} is quantized with {model.scheme}; "
                f"leave {option} out, since the model's files decide"
            )
        raise ModelError(
            f"{option} asks for {name}, and {config.model} is not quantized; pass a model in that "
            "format, or quantize this one as it loads, with quantization int8, int4 or bitsandbytes"
        )
