"""An engine's limits, from its options and from what its back end can hold."""

import logging

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.interface import Backend
from multigraft.core.config import SchedulerConfig
from multigraft.core.images.config import image_config
from multigraft.core.speculation.speculator import DraftLimits
from multigraft.errors import InvalidRequestError
from multigraft.model.cache import cache_layout
from multigraft.model.model import Model
from multigraft.model.program import break_even_context

logger = logging.getLogger("multigraft")


def scheduler_config(config: EngineConfig, model: Model, backend: Backend) -> SchedulerConfig:
    return SchedulerConfig(
        block_size=backend.block_size,
        cache_size=backend.cache_size,
        windows=cache_layout(model.program).windows,
        max_rows=backend.max_rows,
        max_num_seqs=config.max_num_seqs,
        break_even_context=break_even_context(model.program),
        max_loras=config.max_loras,
        max_chunk=config.long_prefill_token_threshold,
        shares_cache=config.enable_prefix_caching,
        runs_ahead=backend.runs_ahead,
        images=image_config(model, config.image_cache_bytes),
    )


def draft_limits(config: EngineConfig) -> DraftLimits | None:
    """On a GPU a row's last bits depend on the size of its step, so drafts must be asked for."""
    asked = config.speculation
    if asked.method == "none" or (asked.is_default and config.device == "cuda"):
        return None
    matches = asked.prompt_lookup_min, asked.prompt_lookup_max
    return DraftLimits(asked.num_speculative_tokens, *matches, asked.keeps_answers)


def fit_to_cache(length: int, config: EngineConfig, model: Model, backend: Backend) -> int:
    """The longest sequence, up to `length`, that the cache holds."""
    size, layout = backend.cache_size, cache_layout(model.program)
    sizer = CacheSizer(layout, backend.bytes_per_value, backend.block_size, backend.max_rows)
    if (num_seqs := size.max_running(config.max_num_seqs)) < config.max_num_seqs:
        logger.log(
            logging.INFO if config.max_num_seqs == EngineConfig.max_num_seqs else logging.WARNING,
            "max_num_seqs is cut from %d to %d, for the cache's %d state slots; "
            "raise kv_cache_memory_bytes for more.",
            config.max_num_seqs,
            num_seqs,
            size.num_slots,
        )
    capacity = sizer.longest(size, length)
    if length <= capacity:
        return length
    if config.max_model_len is None:
        logger.warning("max_model_len is cut from %d to the cache's %d tokens.", length, capacity)
        return capacity
    raise InvalidRequestError(
        f"max_model_len is {length:,}, and the cache holds {capacity:,} tokens; "
        "lower it, or raise kv_cache_memory_bytes"
    )
