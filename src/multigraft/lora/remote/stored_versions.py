"""Versions in an object store. A pointer object takes the place of a disk's symbolic link."""

import json
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from multigraft.errors import AdapterError, OverloadedError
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
from multigraft.lora.remote import store
from multigraft.lora.remote.lease import leased
from multigraft.lora.remote.mirror import REQUEST_SECONDS, Mirror
from multigraft.lora.remote.naming import with_urls
from multigraft.lora.remote.pointer import POINTER_FILE, pointer_to
from multigraft.lora.remote.snapshot import config_last, take_snapshot
from multigraft.lora.remote.store import StoreError
from multigraft.lora.remote.url import is_key
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.lora.source.weights import WEIGHTS_FILES
from multigraft.utils.deferred import Deferred, run, wait
from multigraft.utils.pool import WorkerPool

_NUM_LOOKUPS = 4
_PENDING = ".pending"  # A version with this suffix beside it is hidden until the pointer names it.


class RemoteVersions:
    def __init__(self, url: str, mirror: Mirror, renew: Callable[[str], None]) -> None:
        """`renew` makes this process serve what the store now has under a name."""
        self._url, self._mirror, self._renew = url, mirror, renew
        self._uploads = f"{url}/{UPLOADS_FOLDER}"
        self._received: dict[str, Path] = {}  # by this process, which need not fetch them
        self._known: dict[str, list[StoredVersion]] = {}
        self._lookups = WorkerPool("multigraft-loader", _NUM_LOOKUPS, _NUM_LOOKUPS // 2)

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        with self._mirror.disk.partial() as folder:
            self._received[folder.name] = folder
            try:
                yield Upload(folder.name, folder)
            finally:
                del self._received[folder.name]
                with suppress(StoreError):
                    self._delete_uploads(folder.name)

    def share(self, upload: Upload) -> None:
        files = [path for path in upload.folder.rglob("*") if path.is_file()]
        # Otherwise the name would lead to a version that cannot be fetched.
        self._mirror.disk.require_fit("the push", sum(path.stat().st_size for path in files))
        names = config_last([str(path.relative_to(upload.folder)) for path in files])
        for name in names:
            store.upload(upload.folder / name, f"{self._uploads}/{upload.id}/{name}")
        store.write(f"{self._uploads}/{upload.id}.json", json.dumps(names).encode())

    def upload_folder(self, upload_id: str) -> Path:
        url = f"{self._uploads}/{upload_id}"
        return self._received.get(upload_id) or run(self._mirror.require(url))

    def versions(self, name: str) -> list[StoredVersion]:
        if not is_key(name):
            return []
        objects = store.list_objects(self._home(name))
        stored = versions_among({key.partition("/")[0] for key in objects if "/" in key})
        if pending := {each for each in stored if each.folder_name + _PENDING in objects}:
            pending.discard(self.current(name))
        if stored := [each for each in stored if each not in pending]:
            self._known[name] = stored
        else:
            self._known.pop(name, None)
        return stored

    def folder(self, name: str, version: StoredVersion) -> Path:
        return run(self._mirror.require(self._version_url(name, version), fresh=True))

    def known(self, name: str, prefix: str) -> dict[StoredVersion, Path]:
        stored = (each for each in self._known.get(name, ()) if each.digest.startswith(prefix))
        urls = {each: self._version_url(name, each) for each in stored}
        for url in urls.values():  # A version that clients pin must not be the first evicted.
            self._mirror.disk.use(url)
        return {version: self._mirror.disk.link(url) for version, url in urls.items()}

    def look_up(self, name: str, prefix: str) -> Deferred[None]:
        listing = self._lookups.submit(partial(self.versions, name), name)
        try:
            stored = yield from wait(listing, store.CALL_SECONDS)
        except TimeoutError:
            raise StoreError(f"{self._url}/{name} was not listed in time; try again") from None
        found = {each.digest: each for each in stored if each.digest.startswith(prefix)}
        if len(found) == 1:
            url = self._version_url(name, *found.values())
            yield from self._mirror.fetch(url, seconds=REQUEST_SECONDS)

    def record(self, name: str, version: StoredVersion) -> PushRecord | None:
        data = store.read(url := f"{self._version_url(name, version)}.json")
        return None if data is None else PushRecord.from_json(data, url)

    def current(self, name: str) -> StoredVersion | None:
        return self._version_at(name, take_snapshot(f"{self._url}/{name}").url)

    def pushed_digest(self, name: str) -> str | None:
        copy = self._mirror.disk.link(f"{self._url}/{name}").resolve()
        version = self._version_at(name, with_urls(str(copy)))
        return version.digest if version else None

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        if not is_key(f"{VERSIONS_FOLDER}/{name}/{'0' * 80}"):
            raise AdapterError(f"{name!r} cannot be a key in an object store; choose another name")
        for parent in Path(name).parents[:-1]:
            inside = store.list_objects(f"{self._url}/{parent}")
            if inside.keys() & {POINTER_FILE, CONFIG_FILE, *WEIGHTS_FILES}:
                raise AdapterError(
                    f"{name!r} would lie inside {str(parent)!r}, which is an adapter; "
                    "choose another name"
                )
        with leased(f"{self._home(name)}/.lock"):
            self._settle(name)
            yield

    def add(self, name: str, version: StoredVersion, upload_id: str, record: PushRecord) -> None:
        # A listing could be of an upload that is half deleted, since its client may leave.
        if (names := store.read(f"{self._uploads}/{upload_id}.json")) is None:
            raise OverloadedError("the upload is gone; push it again")
        self._store(name, version, f"{self._uploads}/{upload_id}", json.loads(names), record)

    def adopt(self, name: str, version: StoredVersion) -> None:
        """The files stay where they are too, behind the pointer."""
        snapshot = take_snapshot(f"{self._url}/{name}")
        self._store(name, version, snapshot.url, config_last(snapshot.files), None)

    def point(self, name: str, version: StoredVersion) -> None:
        store.write(f"{self._url}/{name}/{POINTER_FILE}", pointer_to(link_target(name, version)))
        with suppress(OverloadedError):  # The change has been made, and a later request sees it.
            self._renew(name)

    def delete(self, name: str, version: StoredVersion) -> None:
        store.write((url := self._version_url(name, version)) + _PENDING, b"")
        for key in store.list_objects(url):
            store.delete(f"{url}/{key}")
        for suffix in (".json", _PENDING):
            store.delete(url + suffix)
        self._known[name] = [each for each in self._known.get(name, ()) if each != version]

    def _home(self, name: str) -> str:
        return f"{self._url}/{VERSIONS_FOLDER}/{name}"

    def _version_url(self, name: str, version: StoredVersion) -> str:
        return f"{self._home(name)}/{version.folder_name}"

    def _version_at(self, name: str, url: str) -> StoredVersion | None:
        home, last = posixpath.split(url)
        return max(versions_among([last]), default=None) if home == self._home(name) else None

    def _store(
        self,
        name: str,
        version: StoredVersion,
        source: str,
        files: list[str],
        record: PushRecord | None,
    ) -> None:
        store.write((url := self._version_url(name, version)) + _PENDING, b"")
        for file in files:
            store.copy(f"{source}/{file}", f"{url}/{file}")
        if record:
            store.write(f"{url}.json", record.to_json())
        self.point(name, version)
        with suppress(StoreError):
            store.delete(url + _PENDING)

    def _settle(self, name: str) -> None:
        """Finish or undo what a killed push has left."""
        keys = store.list_objects(self._home(name))
        marked = (key.removesuffix(_PENDING) for key in keys if key.endswith(_PENDING))
        for version in versions_among(marked):
            if version == self.current(name):
                store.delete(self._version_url(name, version) + _PENDING)
            else:
                self.delete(name, version)

    def _delete_uploads(self, upload_id: str) -> None:
        for key, stamp in sorted(store.list_objects(self._uploads).items()):
            if key.startswith(upload_id) or time.time() - stamp.modified > ABANDONED_SECONDS:
                store.delete(f"{self._uploads}/{key}")
