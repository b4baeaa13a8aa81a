"""The object that stands for a symbolic link, in a store that has none."""

import json
import posixpath

from multigraft.errors import AdapterError
from multigraft.lora.remote.url import is_key, split_bucket

POINTER_FILE = "multigraft_version.json"


def pointer_to(target: str) -> bytes:
    return (json.dumps({"format": 1, "target": target}) + "\n").encode()


def target_of(url: str, data: bytes) -> str:
    """The URL that the pointer in the folder `url` leads to, as the link `url` would."""
    try:
        fields = json.loads(data)
    except ValueError:
        fields = None
    bucket, key = split_bucket(url)
    match fields:
        case {"format": 1, "target": str(target)}:
            if is_key(key := posixpath.normpath(posixpath.join(posixpath.dirname(key), target))):
                return f"{bucket}/{key}"
    raise AdapterError(
        f"{url}/{POINTER_FILE} is damaged, or a newer multigraft wrote it; delete it"
    )
