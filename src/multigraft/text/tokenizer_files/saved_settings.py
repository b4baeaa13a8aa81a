"""Make a transformers tokenizer of a vocabulary that transformers does not read itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.files.json_file import read_json
from multigraft.model.library import import_transformers


def with_saved_settings(backend: Any, folder: Path, defaults: Mapping[str, Any]) -> Any:
    """What a fine-tune has saved overrules the defaults."""
    saved: dict[str, Any] = {}
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if path.exists() and "added_tokens_decoder" not in saved:  # as transformers does
            saved |= read_json(path, ModelError)
    options = {key: saved.get(key) or value for key, value in defaults.items()}
    # transformers 4 saves some tokens as objects.
    options |= {
        k: v["content"] for k, v in options.items() if isinstance(v, dict) and "content" in v
    }
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if texts := {name: path.read_text("utf-8") for name, path in paths.items()}:
        templates = {"default": options["chat_template"], **texts}
        options["chat_template"] = templates if len(templates) > 1 else templates["default"]
    return import_transformers().TokenizersBackend(tokenizer_object=backend, **options)
