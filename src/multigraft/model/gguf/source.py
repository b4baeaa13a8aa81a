"""Find the GGUF file that a model's name stands for."""

from pathlib import Path

from multigraft.model.hub import Hub, expand_home


def find_gguf(source: str, hub: Hub, revision: str | None) -> Path | None:
    """The file, or None if `source` is a model in another format."""
    path = Path(expand_home(source))
    return path.absolute() if path.suffix.lower() == ".gguf" and not path.is_dir() else None
