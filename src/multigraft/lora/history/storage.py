"""Where the versions of pushed adapters are kept. `docs/rollouts.md` gives the layout."""

import json
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from multigraft.errors import AdapterError
from multigraft.utils.deferred import Deferred

VERSIONS_FOLDER = ".versions"
UPLOADS_FOLDER = f"{VERSIONS_FOLDER}/.uploads"
UNKNOWN_DIGEST = "unknown"  # of a folder that could not be read when a push replaced it

ABANDONED_SECONDS = 24 * 3600  # after which an upload can only be that of a killed server

_FORMAT = 1
_FOLDER_NAME = re.compile(rf"([0-9]{{6,18}})-([0-9a-f]{{64}}|{UNKNOWN_DIGEST})")


class StoredVersion(NamedTuple):
    number: int
    digest: str  # when it was stored. The files are hashed again before they answer under it.

    @property
    def folder_name(self) -> str:
        return f"{self.number:06d}-{self.digest}"


class PushRecord(NamedTuple):
    """A version without one was not pushed, and so is never deleted."""

    pushed_at: str
    previous: int | None  # the number of the version that served before

    def to_json(self) -> bytes:
        return (json.dumps({"format": _FORMAT, **self._asdict()}) + "\n").encode()

    @staticmethod
    def from_json(data: bytes, file: object) -> "PushRecord":
        try:
            fields = json.loads(data)
        except ValueError:
            fields = None
        match fields:
            case {"format": 1, "pushed_at": str(time), "previous": int() | None as previous}:
                return PushRecord(time, previous)
        raise AdapterError(f"{file} is damaged, or a newer multigraft wrote it; delete that file")


class Upload(NamedTuple):
    id: str
    folder: Path  # on this machine


class VersionStorage(Protocol):
    """Every method but `look_up` may block. Those after `locked` are called inside it."""

    def upload(self) -> AbstractContextManager[Upload]:
        """An empty folder to receive files in. What no push has taken is deleted at the end."""

    def share(self, upload: Upload) -> None:
        """Make a complete upload lasting, and readable by every replica."""

    def upload_folder(self, upload_id: str) -> Path: ...

    def versions(self, name: str) -> list[StoredVersion]:
        """Oldest first."""

    def folder(self, name: str, version: StoredVersion) -> Path: ...

    def known(self, name: str, prefix: str) -> dict[StoredVersion, Path]:
        """The folders of the versions whose digests start so, with no call to an object store."""

    def look_up(self, name: str, prefix: str) -> Deferred[None]:
        """Bring `known` up to date, and fetch the version whose digest starts so."""

    def record(self, name: str, version: StoredVersion) -> PushRecord | None: ...

    def current(self, name: str) -> StoredVersion | None:
        """The version that the name leads to, or None if something else has that name."""

    def pushed_digest(self, name: str) -> str | None:
        """The digest of the current version if nothing has changed it, with no file opened."""

    def locked(self, name: str) -> AbstractContextManager[None]:
        """Exclude other threads and replicas. Raise if the name cannot have versions."""

    def add(self, name: str, version: StoredVersion, upload_id: str, record: PushRecord) -> None:
        """Store the upload and serve it. Until the one step that does both, it is no version."""

    def adopt(self, name: str, version: StoredVersion) -> None:
        """Keep as `version` what the name holds, which goes on serving."""

    def point(self, name: str, version: StoredVersion) -> None:
        """Serve that version under the name, in one step."""

    def delete(self, name: str, version: StoredVersion) -> None: ...


def link_target(name: str, version: StoredVersion) -> str:
    return "../" * name.count("/") + f"{VERSIONS_FOLDER}/{name}/{version.folder_name}"


def versions_among(folder_names: Iterable[str]) -> list[StoredVersion]:
    matches = filter(None, map(_FOLDER_NAME.fullmatch, folder_names))
    return sorted(StoredVersion(int(match[1]), match[2]) for match in matches)
