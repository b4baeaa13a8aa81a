"""Versions on a disk. A name is a relative link to one of them, so one rename changes it."""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.history.pushed_files import TEMPLATES_FOLDER
from multigraft.lora.history.storage import (
    ABANDONED_SECONDS,
    UPLOADS_FOLDER,
    VERSIONS_FOLDER,
    PushRecord,
    StoredVersion,
    Upload,
    link_target,
    versions_among,
)
from multigraft.lora.source.folder import is_adapter
from multigraft.lora.source.pooling_files import is_module_folder
from multigraft.lora.source.presence import file_mode, is_absence
from multigraft.utils.deferred import Deferred
from multigraft.utils.disk import flush

LOCK_SECONDS = 30.0
# No rename puts a link in a folder's place. While the name is missing, this link stands for it.
_MOVING = ".moving"
_PENDING = ".pending"  # The version that this link names is hidden until the link becomes the name.


class LocalVersions:
    def __init__(self, root: Path) -> None:
        self._root, self._uploads = root, root / UPLOADS_FOLDER

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        folder = self._uploads / uuid.uuid4().hex
        with disk_errors():
            folder.mkdir(parents=True)
        for other in self._uploads.iterdir():
            with suppress(OSError):
                if time.time() - other.lstat().st_ctime > ABANDONED_SECONDS:
                    self._discard(other)
        try:
            yield Upload(folder.name, folder)
        finally:
            with suppress(OSError):
                self._discard(folder)

    def share(self, upload: Upload) -> None:
        with disk_errors():
            flush(*upload.folder.rglob("*"), upload.folder)

    def upload_folder(self, upload_id: str) -> Path:
        return self._uploads / upload_id

    def versions(self, name: str) -> list[StoredVersion]:
        with disk_errors():
            try:
                stored = versions_among(os.listdir(self._home(name)))  # noqa: PTH208
            except OSError as error:
                if is_absence(error):
                    return []
                raise
        pending = self._pending(name)
        return [version for version in stored if version != pending]

    def folder(self, name: str, version: StoredVersion) -> Path:
        return self._home(name) / version.folder_name

    def known(self, name: str, prefix: str) -> dict[StoredVersion, Path]:
        stored = (each for each in self.versions(name) if each.digest.startswith(prefix))
        return {version: self.folder(name, version) for version in stored}

    def look_up(self, name: str, prefix: str) -> Deferred[None]:
        yield from ()

    def record(self, name: str, version: StoredVersion) -> PushRecord | None:
        file = self._record_file(name, version)
        with disk_errors(), suppress(FileNotFoundError):
            return PushRecord.from_json(file.read_bytes(), file)
        return None

    def current(self, name: str) -> StoredVersion | None:
        with suppress(OSError):
            target = (self._root / name).readlink()
            for version in versions_among([target.name]):
                if str(target) == link_target(name, version):
                    return version
        return None

    def pushed_digest(self, name: str) -> str | None:
        with suppress(OSError, ValueError):
            if version := self.current(name):
                folder = self.folder(name, version)
                saved = max(path.stat().st_mtime_ns for path in (folder, *folder.iterdir()))
                if saved <= self._record_file(name, version).stat().st_mtime_ns:
                    return version.digest
        return None

    def finish_move(self, name: str) -> Path | None:
        """The folder of a missing name that `adopt` is moving, or was moving when it was killed."""
        path, link = self._root / name, self._home(name) / _MOVING
        with suppress(OSError, ValueError):
            if file_mode(folder := self._home(name) / link.readlink().name):
                with suppress(OSError):  # This replica may be unable to write.
                    link.replace(path)
                return folder
        return path if file_mode(path) else None

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        with disk_errors():
            for parent in Path(name).parents[:-1]:
                if is_adapter(folder := self._root / parent) or folder.is_symlink():
                    raise AdapterError(
                        f"{name!r} would lie inside {str(parent)!r}, which is an adapter or a "
                        "link; choose another name"
                    )
            if (self._root / name).is_file():  # The link would replace it.
                raise AdapterError(f"{name!r} is a file in --adapter-dir; choose another name")
            self._home(name).mkdir(parents=True, exist_ok=True)
            with (self._home(name) / ".lock").open("ab") as lock:
                _take(lock.fileno(), name)
                if pending := self._pending(name):  # of a push that was killed
                    with suppress(FileNotFoundError):
                        self.delete(name, pending)
                    (self._home(name) / _PENDING).unlink()
                yield

    def add(self, name: str, version: StoredVersion, upload_id: str, record: PushRecord) -> None:
        link = self._new_link(name, version, _PENDING)
        self.upload_folder(upload_id).rename(self.folder(name, version))
        (file := self._record_file(name, version)).write_bytes(record.to_json())
        flush(file, self._home(name))
        self._serve(name, link)

    def adopt(self, name: str, version: StoredVersion) -> None:
        path, folder = self._root / name, self.folder(name, version)
        self._record_file(name, version).unlink(missing_ok=True)  # A killed push may have left it.
        if (changed := self.current(name)) is None and path.is_symlink():
            target = os.path.realpath(path)
            is_inside = Path(target).is_relative_to(self._root.resolve())
            near = os.path.relpath(target, folder.parent.resolve())
            folder.symlink_to(near if is_inside else target)
            return self.point(name, version)
        link = self._new_link(name, version, _MOVING)
        (self.folder(name, changed) if changed else path).rename(folder)
        with suppress(FileNotFoundError):  # A request has done it.
            link.replace(path)
        if changed:
            self._record_file(name, changed).unlink(missing_ok=True)
        return flush(self._home(name), path.parent)

    def point(self, name: str, version: StoredVersion) -> None:
        self._serve(name, self._new_link(name, version, ".next"))

    def delete(self, name: str, version: StoredVersion) -> None:
        # Checkpoints that a trainer has saved through the link are no push's to delete.
        if not _has_subfolders(folder := self.folder(name, version)):
            self._discard(folder)
        self._record_file(name, version).unlink()

    def _serve(self, name: str, link: Path) -> None:
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        link.replace(path)
        flush(path.parent)

    def _pending(self, name: str) -> StoredVersion | None:
        with suppress(OSError):
            return max(
                versions_among([(self._home(name) / _PENDING).readlink().name]), default=None
            )
        return None

    def _home(self, name: str) -> Path:
        return self._root / VERSIONS_FOLDER / name

    def _record_file(self, name: str, version: StoredVersion) -> Path:
        return self._home(name) / f"{version.folder_name}.json"

    def _new_link(self, name: str, version: StoredVersion, link_name: str) -> Path:
        (link := self._home(name) / link_name).unlink(missing_ok=True)
        link.symlink_to(link_target(name, version))
        return link

    def _discard(self, folder: Path) -> None:
        """The rename comes first, so that neither a request nor a push sees half a folder."""
        self._uploads.mkdir(exist_ok=True)
        shutil.rmtree(folder.rename(self._uploads / uuid.uuid4().hex), ignore_errors=True)


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OverloadedError(
            f"--adapter-dir cannot hold versions now ({error.strerror}); "
            "it must be writable, have room and allow symbolic links"
        ) from None


def _has_subfolders(folder: Path) -> bool:
    """Other than those that a push may hold."""
    names = (path.name for path in folder.iterdir() if path.is_dir())
    return any(name != TEMPLATES_FOLDER and not is_module_folder(name) for name in names)


def _take(lock: int, name: str) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise OverloadedError(f"another push or rollback of {name!r} is under way; try again")
