"""Find a tokenizer: a folder of its files, or a GGUF file."""

from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub, expand_home
from multigraft.model.gguf.source import find_gguf, is_gguf, split_tag
from multigraft.text.tokenizer_files.folder import other_vocabulary_files, vocabulary_files


def configured_tokenizer(config: EngineConfig, hub: Hub) -> Path:
    """A GGUF model has its tokenizer within it, whatever files lie beside it."""
    if config.tokenizer:
        return find_tokenizer(config.tokenizer, hub, config.tokenizer_revision)
    revision = config.tokenizer_revision or config.revision
    return find_gguf(config.model, hub, revision) or hub.tokenizer_folder(config.model, revision)


def find_tokenizer(source: str, hub: Hub, revision: str | None) -> Path:
    """Where a folder has both, a tokenizer's own files come before a GGUF file."""
    if split_tag(source)[1] or is_gguf(Path(expand_home(source))):
        return find_gguf(source, hub, revision) or hub.tokenizer_folder(source, revision)
    try:
        folder = hub.tokenizer_folder(source, revision)
    except ModelError:
        if path := find_gguf(source, hub, revision):
            return path
        raise
    if vocabulary_files(folder) or other_vocabulary_files(folder):
        return folder
    return find_gguf(source, hub, revision) or folder
