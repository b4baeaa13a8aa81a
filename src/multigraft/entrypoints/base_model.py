"""The choice of the base model, where a caller names only adapters."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.base_model.check import BaseModelId, common_base
from multigraft.lora.source.finder import Finder
from multigraft.model.files.hub import Hub


@contextmanager
def chosen_model(
    options: dict[str, Any], adapters: Iterable[str], by_majority: bool = False
) -> Iterator[dict[str, Any]]:
    """Without `--model`, take the base that the adapters record, else the default.

    Adapters that disagree are refused, unless `by_majority` and over half record the same base.
    """
    config = EngineConfig.from_options(options)
    base = None if "model" in options else _recorded_base(config, adapters, by_majority)
    if base is None:
        yield {"model": config.model} | options
        return
    try:
        yield (
            {"model": base.name} | ({"revision": base.revision} if base.revision else {}) | options
        )
    except ModelError as error:
        raise ModelError(
            f"{error} (the adapter records this base; --model sets another)"
        ) from error


def _recorded_base(
    config: EngineConfig, adapters: Iterable[str], by_majority: bool
) -> BaseModelId | None:
    hub = Hub(config.download_dir, config.hf_token)
    finder = Finder(config, hub)
    recorded = [
        (BaseModelId(base.name, config.revision or base.revision), adapter)
        for adapter in adapters
        if (base := finder.base(adapter))
    ]
    try:
        return common_base(dict(recorded), hub) if recorded else None
    except AdapterError:
        [(usual, count)] = Counter(base for base, _ in recorded).most_common(1)
        if not by_majority or 2 * count <= len(recorded):
            raise
        return common_base({usual: dict(recorded)[usual]}, hub)
