"""Make an engine's back end, and that of its draft model if it has one."""

import logging
from dataclasses import dataclass, replace

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.choose import make_backend
from multigraft.backends.interface import Backend
from multigraft.backends.pair import make_pair, weight_bytes
from multigraft.core.speculation.draft_model import (
    MAX_SEQUENCES,
    BackendDraftModel,
    DraftModelConfig,
)
from multigraft.errors import ModelError
from multigraft.model.cache import cache_layout
from multigraft.model.draft import NoDraftModelError, draft_options, is_base, open_draft
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.source import find_gguf
from multigraft.model.model import Model
from multigraft.model.program import break_even_context, weights
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.folder import other_vocabulary_files, vocabulary_files

logger = logging.getLogger("multigraft")

_MAX_ROWS = 256
_GPU_REQUEST_SHARE = 0.25  # of the host's memory
# A step's time follows the bytes of its weights. Whether a draft model that is nearly as large as
# the base pays at all is for the speculator's timings to show.
_FIXED_COST, _MAX_COST = 0.02, 0.35


@dataclass(frozen=True)
class Draft:
    backend: Backend
    config: DraftModelConfig
    weight_bytes: int

    @property
    def adapter_backend(self) -> Backend | None:
        return self.backend if self.config.carries_adapters else None

    def new_model(self) -> BackendDraftModel:
        """With an empty cache, for a new engine loop."""
        return BackendDraftModel(self.backend, self.config, _log_failure)


def make_backends(
    base: Model, tokenizer: Tokenizer, config: EngineConfig, length: int, hub: Hub
) -> tuple[Backend, Draft | None]:
    """`config.device` is not auto."""
    try:
        if opened := _open(base, tokenizer, config, length, hub):
            return _make_both(base, config, length, *opened)
    except NoDraftModelError as reason:
        logger.warning("Drafts come from lookup, because %s.", reason)
    return make_backend(base, config, length), None


def request_budget(base: Model, config: EngineConfig, length: int, draft: Draft | None) -> int:
    """The bytes of host memory for a server's requests. `config.device` is not auto."""
    from multigraft.backends.cpu import machine

    memory = machine.memory_bytes()
    if config.device == "cuda":
        return config.request_memory_bytes or int(_GPU_REQUEST_SHARE * memory)
    from multigraft.backends.cpu import budget  # which needs the native module

    given = memory, base.program, config, length, base.quantized
    return budget.divide(*given, draft.weight_bytes if draft else 0).request_bytes


def _make_both(
    base: Model, config: EngineConfig, length: int, model: Model, options: EngineConfig
) -> tuple[Backend, Draft]:
    backend, own = make_pair(base, config, length, model, options)
    layout = cache_layout(model.program)
    sizer = CacheSizer(layout, own.bytes_per_value, own.block_size, own.max_rows)
    max_length = sizer.longest(own.cache_size, wanted := options.max_model_len or length)
    if max_length < wanted:
        logger.warning("The draft model drafts only within its cache's %d tokens.", max_length)
    cost = weight_bytes(model, options) / weight_bytes(base, config) + _FIXED_COST
    return backend, Draft(
        own,
        DraftModelConfig(
            windows=layout.windows,
            max_length=max_length,
            vocab_size=model.spec.vocab_size,
            break_even_context=break_even_context(model.program),
            cost=min(cost, _MAX_COST),
            # This also holds for a quantized file of the base.
            carries_adapters=weights(model.program) == weights(base.program),
            shares_cache=config.enable_prefix_caching,
        ),
        weight_bytes(model, options),
    )


def _open(
    base: Model, tokenizer: Tokenizer, config: EngineConfig, length: int, hub: Hub
) -> tuple[Model, EngineConfig] | None:
    try:
        if not (options := draft_options(config, base, hub)):
            return None
        if not is_base(options, config):
            _check_tokenizer(options, tokenizer, hub)
        model = open_draft(options, config, base, hub)
    except ModelError as error:
        raise ModelError(f"the draft model: {error}") from error
    return model, replace(
        options,
        device=config.device,
        dtype=config.dtype if config.device == "cuda" else "auto",
        max_model_len=min(options.max_model_len or length, length, model.spec.max_positions),
        max_num_seqs=min(config.max_num_seqs, MAX_SEQUENCES),
        max_num_batched_tokens=_MAX_ROWS,
        block_size=config.block_size,
        num_threads=config.num_threads,
        enforce_eager=config.enforce_eager,
        logprobs_mode="processed_logprobs",
    )


def _check_tokenizer(options: EngineConfig, base: Tokenizer, hub: Hub) -> None:
    """Added tokens may differ, as they do between a family's base and chat models."""
    if not (path := find_gguf(options.model, hub, options.revision)):
        path = hub.tokenizer_folder(options.model, options.revision)
        if not (vocabulary_files(path) or other_vocabulary_files(path)):
            return  # It was made to be used with the base's.
    ours, theirs = base.backend, Tokenizer(path).backend
    added = {*ours.get_added_tokens_decoder(), *theirs.get_added_tokens_decoder()}
    for token in range(min(ours.get_vocab_size(), theirs.get_vocab_size())):
        expected, found = ours.id_to_token(token), theirs.id_to_token(token)
        if found != expected and token not in added:
            raise ModelError(
                f"{options.model} has another tokenizer than the base: token {token} is "
                f"{found!r}, not {expected!r}; use a smaller model of the base's family"
            )


def _log_failure(error: Exception) -> None:
    logger.warning("A draft step failed, so its requests go on without the draft model: %r", error)
