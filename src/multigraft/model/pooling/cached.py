"""Without the hub, a file that was never fetched must not pass for one that a model lacks."""

from collections.abc import Callable, Sequence
from pathlib import Path

from multigraft.errors import ModelError
from multigraft.model.files.choose import Fetch
from multigraft.model.pooling.checkpoints import Settings, is_trunk
from multigraft.model.pooling.sentence_files import MODULES

_REMEDY = "start it once with the hub in reach, or pass a folder that has all its files"


def fetch_sentence_files(
    source: str,
    settings: Settings,
    fetch: Fetch,
    has: Callable[[str], bool | None],
    names: Sequence[str],
) -> Path:
    folder = fetch(names)
    missing = {name: has(name) for name in names if not (folder / name).exists()}
    if uncached := [name for name, exists in missing.items() if exists]:
        raise ModelError(f"its cached copy lacks {uncached[0]}, which says how it pools; {_REMEDY}")
    # transformers caches no listing, so only a model that looks like an embedder is doubted.
    if missing.get(MODULES, False) is None and (is_trunk(settings) or "embed" in source.lower()):
        raise ModelError(f"its cached copy has no {MODULES}, which may say how it pools; {_REMEDY}")
    return folder
