"""The versions of an `--adapter-dir` that takes no pushes."""

from typing import NoReturn

from multigraft.errors import AdapterError
from multigraft.lora.history.storage import StoredVersion


class NoVersions:
    def versions(self, name: str) -> list[StoredVersion]:
        return []

    def current(self, name: str) -> None:
        return None

    def pushed_digest(self, name: str) -> None:
        return None

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise AdapterError("--adapter-dir is in an object store; upload with that store's tools")

    upload = share = upload_folder = folder = record = _refuse
    locked = add = adopt = point = delete = _refuse
