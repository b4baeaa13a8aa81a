"""Adapter names that hold on every replica."""

import threading
from collections.abc import Mapping
from typing import Any

from multigraft.api.lora_request import AdapterChoice
from multigraft.cluster.shared_state import NameUpdate, SharedState
from multigraft.engine.engine import Engine
from multigraft.server.client import Client
from multigraft.server.models import Models
from multigraft.server.settings import ServerSettings
from multigraft.utils.deferred import Deferred


class SharedModels(Models):
    """Loads and unloads go to the shared log, which each replica replays into its registry.

    A replica opens a name's folder when it is first asked for that name.
    """

    def __init__(self, engine: Engine, settings: ServerSettings, shared_state: SharedState) -> None:
        self._shared_state, self._can_change, self._position = (
            shared_state,
            settings.allows_updates,
            0,
        )
        self._replaying = threading.Lock()
        super().__init__(engine, settings)
        self.catch_up()

    def choose(
        self, client: Client, name: str | None, blend: Mapping[str, float] | None = None
    ) -> Deferred[AdapterChoice]:
        self.catch_up()
        return (yield from super().choose(client, name, blend))

    def load(self, name: str, source: str, replaces: bool) -> Deferred[None]:
        self._refuse_base_name(name)
        update = NameUpdate(name, (yield from self._engine.check_adapter(source, replaces)))
        while True:
            position = self.catch_up()
            if not replaces:
                yield from self._engine.require_free_name(name)
            if self._shared_state.append(position, update):
                return

    def unload(self, name: str) -> Deferred[bool]:
        self.catch_up()
        return (yield from super().unload(name))

    def cards(self, client: Client) -> Deferred[list[dict[str, Any]]]:
        self.catch_up()
        return (yield from super().cards(client))

    def catch_up(self) -> int:
        """Apply the shared log's new entries, and return the number of entries so far."""
        position = self._position
        while self._can_change and (update := self._shared_state.change(position)):
            with self._replaying:
                if self._position == position:  # else another thread was first
                    self._engine.bind_adapter(*update)
                    self._position += 1
                position = self._position
        return position

    def _start(self, adapters: Mapping[str, str]) -> None:
        # An adapter that has gone bad since the start must not keep a new replica from starting.
        if not self._shared_state.has_started():
            return super()._start(adapters)
        for name, source in adapters.items():
            self._engine.bind_adapter(name, source)
        return None

    def _remove(self, name: str) -> None:
        while not self._shared_state.append(self.catch_up(), NameUpdate(name, None)):
            pass
