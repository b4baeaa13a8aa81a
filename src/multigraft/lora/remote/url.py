"""The URLs that may stand for an adapter's folder, or for `--adapter-dir`."""

import re
from urllib.parse import unquote

from multigraft.errors import AdapterError

ALIASES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
ALIASES |= dict.fromkeys(("az", "abfs", "abfss"), "az")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"\w[\w.-]*", re.ASCII)
_CONTAINER = re.compile(r"[\w$-]+(@\w+\.(dfs|blob)\.core\.windows\.net)?", re.ASCII)
_MAX_BYTES = 900  # A key has at most 1024, with the file's name.


def is_url(source: object) -> bool:
    return isinstance(source, str) and "://" in source and bool(_URL.fullmatch(source))


def path_or_url(source: str) -> str:
    """A store's URL in its one spelling, the path of a file:// URL, or any other text as it is.

    No error quotes the URL, which may hold a secret.
    """
    if not (match := _URL.fullmatch(source)):
        return source
    scheme, (bucket, _, key) = match[1].lower(), match[2].partition("/")
    if scheme == "file":
        if bucket not in ("", "localhost"):
            raise AdapterError("a file:// URL takes an absolute path, as in file:///srv/adapters")
        return unquote(f"/{key}", errors="surrogateescape")
    if scheme not in ALIASES or "::" in source:
        raise AdapterError(
            "an adapter's URL begins with s3://, gs://, az:// or file://, and has no '::'; "
            "for the hub, give owner/name"
        )
    scheme, key = ALIASES[scheme], key.rstrip("/")
    if not (_CONTAINER if scheme == "az" else _BUCKET).fullmatch(bucket) or not is_key(key):
        raise AdapterError(
            f"expected a URL such as {scheme}://bucket/folder, with no '?', '#', '//' or '..'; "
            "credentials and the endpoint go in the environment"
        )
    return f"{scheme}://{bucket}/{key}".rstrip("/")


def is_key(key: str) -> bool:
    """Whether every store's library takes the text for the key that it spells."""
    if not key.isprintable() or "?" in key or "#" in key or len(key.encode()) > _MAX_BYTES:
        return False
    return not key or not {"", ".", ".."} & set(key.split("/"))


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key."""
    scheme, _, bucket, *key = url.split("/", 3)
    return f"{scheme}//{bucket}", "".join(key)
