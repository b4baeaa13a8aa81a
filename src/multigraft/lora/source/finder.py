"""Find an adapter's files from a path, a hub id or a URL, for commands that have no engine."""

from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.lora.base_model.check import BaseModelId, base_in
from multigraft.lora.remote import store
from multigraft.lora.remote.mirror import mirror_of
from multigraft.lora.remote.naming import naming_urls
from multigraft.lora.remote.snapshot import take_snapshot
from multigraft.lora.remote.store import StoreError
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.lora.source.folder import read_config
from multigraft.lora.source.hub import find_base, find_folder
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.model.files.hub import Hub
from multigraft.utils.deferred import run


class Finder:
    def __init__(self, config: EngineConfig, hub: Hub) -> None:
        self._mirror, self._hub = mirror_of(config), hub

    def folder(self, source: str, fresh: bool = False) -> Path:
        """With `fresh`, a cached copy cannot stand in for an object store that fails."""
        if is_url(source := path_or_url(source)):
            return run(self._mirror.require(source, fresh))
        return find_folder(source, self._hub)

    def base(self, source: str) -> BaseModelId | None:
        """The model that the adapter says it was made for. Only its config is fetched."""
        if not is_url(url := path_or_url(source)):
            return find_base(url, self._hub)
        disk, health = self._mirror.disk, self._mirror.health
        if not (disk.use(url) and health.is_down(url)):
            try:
                with health.watching(url):
                    snapshot = take_snapshot(url)
                if config := snapshot.files.get(CONFIG_FILE):
                    return self._base_in_config(snapshot.url, config.size)
            except StoreError:
                if not disk.use(url):
                    raise
        with naming_urls():
            return base_in(read_config(self.folder(url)))

    def _base_in_config(self, url: str, size: int) -> BaseModelId | None:
        with self._mirror.disk.partial() as folder, naming_urls({str(folder): url}):
            store.download(f"{url}/{CONFIG_FILE}", folder / CONFIG_FILE, size)
            return base_in(read_config(folder))
