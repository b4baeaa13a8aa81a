"""Push, list and roll back the versions of a name. All of this runs on the loader's threads."""

import logging
import reprlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from multigraft.core.adapter import AdapterRef, UnknownAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.events import log_event
from multigraft.lora.history.storage import UNKNOWN_DIGEST, PushRecord, StoredVersion
from multigraft.lora.source.adapter_dir import MAX_DEPTH, AdapterDir, is_valid_name
from multigraft.lora.source.gguf import has_gguf_name
from multigraft.lora.versions import Versions

_logger = logging.getLogger("multigraft")


class VersionInfo(NamedTuple):
    digest: str | None  # None if the folder cannot be read
    pushed_at: str | None  # None if it was not pushed
    is_current: bool


class Change(NamedTuple):
    digest: str  # of the version that serves now
    previous: str | None  # the digest of the one that served before
    warnings: list[str]


class _Serving(NamedTuple):
    digest: str
    version: StoredVersion | None  # None if the name holds files that no push has put there


class History:
    def __init__(self, adapter_dir: AdapterDir, versions: Versions) -> None:
        self._dir, self._storage, self._versions = adapter_dir, adapter_dir.storage, versions

    def push(self, name: str, upload_id: str, max_versions: int) -> Change:
        require_pushable(name)
        report, ref = self._versions.report(name, self._storage.upload_folder(upload_id))
        if report.error or not report.digest:
            raise AdapterError(f"{name!r} was not pushed, because {report.error}")
        with self._storage.locked(name):
            before = self._serving(name)
            for twin in self._with_digest(name, report.digest, before):
                if difference := _image_difference(twin, ref):
                    raise AdapterError(
                        f"{name!r} was not pushed, because its version {report.digest[:12]} "
                        f"differs from it only in {difference}, which no digest shows, so a pin "
                        "could not tell them apart; push it under another name"
                    )
            if before and before.digest == report.digest:
                return Change(report.digest, report.digest, report.warnings)
            previous = self._kept(name, before)
            version = self._next(name, report.digest)
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            self._storage.add(name, version, upload_id, PushRecord(now, previous))
            self._prune(name, max_versions, spared=previous)
        return _logged("push", name, Change(report.digest, _known(before), report.warnings))

    def versions(self, name: str) -> list[VersionInfo]:
        """Newest first."""
        stored, serving = self._stored(name), self._serving(name)
        infos = []
        for version in stored:
            record = self._storage.record(name, version)
            is_current = serving == (version.digest, version)
            infos.append(VersionInfo(_known(version), record and record.pushed_at, is_current))
        if serving and not serving.version:
            infos.append(VersionInfo(_known(serving), None, True))
        return infos[::-1]

    def roll_back(self, name: str, prefix: str | None) -> Change:
        """Without `prefix`, return to the version that served when the present one was pushed."""
        if not self._stored(name):
            raise UnknownAdapterError(f"{name!r} has never been pushed, so it has no other version")
        with self._storage.locked(name):
            stored, before = self._stored(name), self._serving(name)
            if prefix:
                digest = unique_digest(name, prefix, {each.digest for each in stored})
                target = max(each for each in stored if each.digest == digest)
            else:
                target = self._before(name, before, stored)
            if self._digest_of(self._storage.folder(name, target)) != target.digest:
                raise AdapterError(
                    f"the stored files of {name}@{target.digest[:12]} have changed; push it again"
                )
            if before != (target.digest, target):
                self._kept(name, before)
                self._storage.point(name, target)
        return _logged("rollback", name, Change(target.digest, _known(before), []))

    def _digest_of(self, folder: Path) -> str:
        return self._versions.present(folder, hashes=True).digest

    def _with_digest(self, name: str, digest: str, serving: _Serving | None) -> list[AdapterRef]:
        """A digest covers nothing that matters only to images."""
        folders = [self._dir.find(name)] if serving and serving.digest == digest else []
        kept = (each for each in self._storage.versions(name) if each.digest == digest)
        refs = []
        if self._versions.reader.model.vision:
            for folder in filter(None, [*folders, *(self._storage.folder(name, x) for x in kept)]):
                with suppress(AdapterError):
                    refs.append(self._versions.present(folder).ref)
        return refs

    def _stored(self, name: str) -> list[StoredVersion]:
        stored = self._storage.versions(name) if is_valid_name(name) else []
        if not stored:
            self._dir.fetch(name, fresh=True)
            if not self._dir.has(name):
                raise UnknownAdapterError(
                    f"--adapter-dir has no adapter named {reprlib.repr(name)}"
                )
        return stored

    def _serving(self, name: str) -> _Serving | None:
        self._dir.fetch(name, fresh=True)
        if (folder := self._dir.find(name)) is None:
            return None
        digest, version = UNKNOWN_DIGEST, self._storage.current(name)
        with suppress(AdapterError):  # A push may be what mends it.
            digest = self._digest_of(self._storage.folder(name, version) if version else folder)
        # A trainer may have saved through the link.
        return _Serving(digest, version if version and version.digest == digest else None)

    def _kept(self, name: str, serving: _Serving | None) -> int | None:
        """The number of the serving version, which is stored first if it has not been."""
        if serving and serving.version:
            return serving.version.number
        if inner := self._dir.names_under(name):
            raise AdapterError(
                f"{name!r} is a folder that holds other adapters, such as {inner[0]!r}; "
                "choose another name"
            )
        if serving is None:
            return None
        self._storage.adopt(name, version := self._next(name, serving.digest))
        return version.number

    def _next(self, name: str, digest: str) -> StoredVersion:
        last = max((each.number for each in self._storage.versions(name)), default=0)
        return StoredVersion(last + 1, digest)

    def _before(
        self, name: str, serving: _Serving | None, stored: list[StoredVersion]
    ) -> StoredVersion:
        # A copy that followed links has turned the name into a folder with a stored digest.
        same = [each for each in stored if serving and each.digest == serving.digest]
        if not (version := self._storage.current(name) or max(same, default=None)):
            return stored[-1]
        record = self._storage.record(name, version)
        for each in reversed(stored):
            if each.number == record.previous if record else each < version:
                return each
        raise UnknownAdapterError(
            f"no version of {name!r} from before {version.digest[:12]} is kept; "
            "multigraft versions lists those that are"
        )

    def _prune(self, name: str, max_versions: int, spared: int | None) -> None:
        """The push has succeeded, so a failure here is only logged."""
        try:
            pushed = [v for v in self._storage.versions(name) if self._storage.record(name, v)]
            older = sorted(pushed[:-1], key=lambda each: each.number == spared)
            for version in older[: max(len(pushed) - max_versions, 0)]:
                self._storage.delete(name, version)
        except (AdapterError, OverloadedError, OSError) as error:
            _logger.warning("old versions of %r were not deleted: %s", name, error)


def require_pushable(name: str) -> None:
    if not is_valid_name(name) or "@" in name or has_gguf_name(name) or not name.isprintable():
        raise AdapterError(
            f"{reprlib.repr(name)} cannot name a pushed adapter; give a folder's name, or up to "
            f"{MAX_DEPTH} joined by slashes, with no @, no dot in front and no .gguf"
        )


def unique_digest(name: str, prefix: str, digests: set[str]) -> str:
    found = sorted(each for each in digests - {UNKNOWN_DIGEST} if each.startswith(prefix.lower()))
    if len(found) > 1:
        raise UnknownAdapterError(
            f"{len(found)} versions of {name!r} have a digest that starts with {prefix}; "
            "give more of it"
        )
    if not found:
        raise no_such_version(name, prefix)
    return found[0]


def no_such_version(name: str, prefix: str) -> UnknownAdapterError:
    return UnknownAdapterError(
        f"no version of {name!r} has a digest that starts with {reprlib.repr(prefix)}; "
        "multigraft versions lists those that are kept"
    )


def _image_difference(kept: AdapterRef, new: AdapterRef) -> str | None:
    if kept.tower_structure != new.tower_structure:
        return "the scales or modules of the vision tower"
    if (kept.image_settings, bool(kept.no_images)) != (new.image_settings, bool(new.no_images)):
        return "its image processor's settings"
    return None


def _known(version: StoredVersion | _Serving | None) -> str | None:
    return version.digest if version and version.digest != UNKNOWN_DIGEST else None


def _logged(event: str, name: str, change: Change) -> Change:
    log_event(event, name, digest=change.digest, previous=change.previous)
    return change
