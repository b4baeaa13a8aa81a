"""Calls to an object store, through fsspec. Each blocks, has a time limit, and expands no glob."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.events import log_event
from multigraft.lora.remote.url import split_bucket

CALL_SECONDS = 10.0
_MIN_BYTES_PER_SECOND = 2**18  # A slower transfer counts as stalled.
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "az": ("adlfs", "azure")}
# With other values of these, one URL means other objects.
_ENDPOINT_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "FSSPEC_S3_ENDPOINT_URL"),
    *("STORAGE_EMULATOR_HOST", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"),
)


class StoreError(OverloadedError):
    """The store failed, which says nothing about whether an object exists."""


class Stamp(NamedTuple):
    size: int
    etag: str
    modified: float  # by the store's clock, in seconds


Objects = Mapping[str, Stamp]  # by their paths below a URL


def list_objects(url: str, seconds: float | None = None) -> dict[str, Stamp]:
    """Every object below `url`, at any depth. An object at `url` itself has the empty path."""
    system, path = _open(url)
    with _errors(url):
        found = system.find(path, detail=True, timeout=seconds or CALL_SECONDS)
        if found == [path]:  # adlfs gives no details of a single object.
            found = {path: system.info(path)}
    return {
        name[len(path) + 1 :]: _stamp(info)
        for name, info in found.items()
        if info["type"] == "file" and f"{name}/".startswith(f"{path}/") and name[-1] != "/"
    }


def read(url: str) -> bytes | None:
    """A small object's bytes, or None if there is no such object."""
    system, path = _open(url)
    with _errors(url), suppress(FileNotFoundError):
        return bytes(system.cat_file(path, timeout=CALL_SECONDS))
    return None


def download(url: str, file: Path, size: int) -> bool:
    """Whether the object was there."""
    system, path = _open(url, is_transfer=True)
    with _errors(url), suppress(FileNotFoundError):
        system.get_file(path, str(file), timeout=_transfer_seconds(size))
        return True
    return False


def write(url: str, data: bytes, replaces: bool = True) -> bool:
    """Whether it was written. Without `replaces`, the store refuses if the object exists."""
    system, path = _open(url)
    with _errors(url), suppress(FileExistsError):
        mode = "overwrite" if replaces else "create"
        system.pipe_file(path, data, mode=mode, timeout=CALL_SECONDS)
        return True
    return False


def upload(file: Path, url: str) -> None:
    system, path = _open(url, is_transfer=True)
    with _errors(url):
        system.put_file(str(file), path, timeout=_transfer_seconds(file.stat().st_size))


def copy(source: str, url: str) -> None:
    """Copy an object within its store."""
    system, path = _open(url, is_transfer=True)
    with _errors(url):
        system.cp_file(_open(source)[1], path)


def delete(url: str) -> None:
    """Delete one object, if it exists."""
    system, path = _open(url)
    with _errors(url), suppress(FileNotFoundError):
        system.rm_file(path, timeout=CALL_SECONDS)


def endpoint() -> str:
    """What tells this process's stores from others with the same buckets. It may be secret."""
    return repr([os.environ.get(name) for name in _ENDPOINT_VARIABLES])


def require_library(url: str) -> None:
    library, extra = _LIBRARIES[scheme := url.partition(":")[0]]
    if not find_spec(library):
        raise AdapterError(f"{scheme} URLs need {library}; run pip install 'multigraft[{extra}]'")


def _open(url: str, is_transfer: bool = False) -> tuple[Any, str]:
    require_library(url)
    bucket, key = split_bucket(url)
    with _errors(url):
        system, root = _file_system(bucket, is_transfer, os.getpid(), endpoint())
    return system, f"{root.rstrip('/')}/{key}".rstrip("/")


@cache
def _file_system(bucket: str, *_: object) -> tuple[Any, str]:
    """A forked child cannot use its parent's client, and transfers must not take every socket."""
    from fsspec.core import url_to_fs

    system, root = url_to_fs(bucket, use_listings_cache=False, skip_instance_cache=True)
    return system, root


def _stamp(info: Mapping[str, Any]) -> Stamp:
    """s3fs, gcsfs and adlfs each have their own names for these."""
    time = info.get("LastModified") or info.get("mtime") or info.get("last_modified")
    modified = time.timestamp() if isinstance(time, datetime) else 0.0
    return Stamp(int(info["size"]), str(info.get("ETag") or info.get("etag") or modified), modified)


def _transfer_seconds(size: int) -> float:
    return 2 * CALL_SECONDS + size / _MIN_BYTES_PER_SECOND


@contextmanager
def _errors(url: str) -> Iterator[None]:
    """A library's own message may name the endpoint, the account or a key, so it is only logged."""
    try:
        yield
    except Exception as error:
        log_event("store_failure", url, reason=f"{type(error).__name__}: {error}")
        raise StoreError(f"{url} {_describe(error)}") from error


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "did not answer in time; try again"
    if isinstance(error, FileNotFoundError):
        return "cannot be read, because its bucket was not found; check the URL and the endpoint"
    if isinstance(error, PermissionError):
        return "refused access; check the credentials, and that they may list the bucket"
    return (
        f"cannot be reached ({type(error).__name__}); "
        "check the endpoint and the credentials, or try again"
    )
