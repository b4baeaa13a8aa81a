"""Read a settings file that holds one JSON object."""

import json
from io import BytesIO
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError, MultigraftError
from multigraft.model.files.damage import describe_absence, describe_content, describe_damage


def read_json(path: Path, error: type[MultigraftError], max_bytes: int = 2**26) -> dict[str, Any]:
    """The object in `path`. Whatever is wrong with the file is raised as `error`."""
    try:
        if not path.is_file():
            if damage := describe_damage(path):
                raise error(f"{path} {damage}")
            advice = describe_absence(path.parent, path.name) or "pass a folder that holds one"
            raise error(f"{path.parent} has no {path.name}; {advice}")
        if (size := path.stat().st_size) > max_bytes:
            raise error(f"{path} has {size} bytes; such a file has at most {max_bytes}")
        data = path.read_bytes()
    except MultigraftError:
        raise
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}") from cause
    return parse_object(str(path), data, error)


def parse_object(
    name: str, data: bytes | None, error: type[MultigraftError] = ModelError
) -> dict[str, Any]:
    """The object in a file that has been read. One that is absent is empty."""
    if not isinstance(value := {} if data is None else parse_json(name, data, error), dict):
        raise error(f"{name} holds a JSON {type(value).__name__}; expected an object")
    return value


def parse_json(name: str, data: bytes, error: type[MultigraftError] = ModelError) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as cause:
        damage = describe_content(BytesIO(data), ".json")
        detail = f"it {damage}" if damage else f"{cause}; save it again"
        raise error(f"{name} is not valid JSON: {detail}") from cause
