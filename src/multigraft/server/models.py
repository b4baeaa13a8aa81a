"""What a `model` field may hold: a name of the base, or a name in the engine's registry."""

import reprlib
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from multigraft.api.lora_request import (
    AdapterChoice,
    HiddenName,
    LoRARequest,
    PinnedName,
    ServedName,
)
from multigraft.core.adapter import UnknownAdapterError
from multigraft.engine.engine import Engine
from multigraft.errors import AdapterError, InvalidRequestError, MultigraftError
from multigraft.lora.history.pins import split_pin
from multigraft.lora.peft.config import FLOAT32_MAX
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.model.pooling.pooler import Pooler
from multigraft.server.client import Client
from multigraft.server.paths import hide_paths, spellings
from multigraft.server.settings import ServerSettings
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred, run

MAX_BLEND = 16


class Models:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.base_names = list(settings.names or [engine.config.model])
        self._engine, self._created = engine, int(time.time())
        base, config = self.base_names[0], engine.config
        self._root = base if spellings(config.model) else config.model  # A hub id is no path.
        folders = spellings(config.model) | spellings(config.tokenizer or config.model)
        self._base_paths = dict.fromkeys([*folders, base], base)
        location = settings.adapter_dir
        self.adapter_dir = open_adapter_dir(location, config) if location else None
        engine.serve_adapter_dir(self.adapter_dir)
        self._start(settings.adapters)

    def choose(
        self, client: Client, name: str | None, blend: Mapping[str, float] | None = None
    ) -> Deferred[AdapterChoice]:
        if name and name in self.base_names and (clash := (yield from self._clash(name))):
            raise AdapterError(clash)
        is_base = not name or name in self.base_names
        adapter = None if is_base else (yield from self._served(client, str(name)))
        if not blend:
            return adapter
        if adapter or len(blend) > MAX_BLEND:
            raise InvalidRequestError(
                f"lora_weights takes up to {MAX_BLEND} adapters, and model must name the base"
            )
        strengths = {}
        for each, strength in blend.items():
            if not abs(strength) < FLOAT32_MAX:
                field = f"lora_weights[{reprlib.repr(each)}]"
                raise checks.refuse(field, strength, "a finite number")
            strengths[(yield from self._served(client, each))] = strength
        return strengths

    def load(self, name: str, source: str, replaces: bool) -> Deferred[None]:
        """A failure changes nothing."""
        self._refuse_base_name(name)
        request = LoRARequest(name, 0, source, load_inplace=replaces)
        return self._engine.load_adapter(name, request, replaces=replaces)

    def unload(self, name: str) -> Deferred[bool]:
        """Free the adapter's memory, and return whether `--adapter-dir` still serves that name."""
        is_still_served = yield from self._engine.is_in_adapter_dir(name)
        if not is_still_served and name not in self._engine.loaded_adapters():
            raise UnknownAdapterError(
                f"the model {reprlib.repr(name)} does not exist; /v1/models lists those that do"
            )
        self._remove(name)
        return is_still_served

    def cards(self, client: Client) -> Deferred[list[dict[str, Any]]]:
        adapters = yield from self._engine.served_adapters()
        cards, of_base = [], self._engine.model.pooler
        for name in self.base_names:
            clash = yield from self._clash(name)
            limits = {"max_model_len": self._engine.max_model_len, "error": clash}
            cards.append(self._card(name, self._root, None) | limits | _shown(of_base))
        for name, (message, digest, is_in_memory, pooler) in adapters.items():
            if name not in self.base_names and client.may_use(name):
                error = message and str(self.public(AdapterError(message), client, [name]))
                state = {"digest": digest, "in_memory": is_in_memory, "error": error}
                state |= _shown(pooler or of_base)
                cards.append(self._card(name, name, self.base_names[0]) | state)
        return cards

    def card(self, client: Client, model: str) -> Deferred[dict[str, Any]]:
        cards = {card["id"]: card for card in (yield from self.cards(client))}
        if model in cards:
            return cards[model]
        # A pinned version is served and is not listed. Any other name fails as a request's would.
        found = yield from self._engine.resolve_adapters((yield from self._served(client, model)))
        state = dict.fromkeys(("digest", "in_memory", "error")) | _shown(self._engine.pooler(found))
        return self._card(model, split_pin(model)[0], self.base_names[0]) | state

    def catch_up(self) -> int:
        """Apply other replicas' loads and unloads, and return how many there have been."""
        return 0

    def public(
        self,
        error: Exception,
        client: Client | None,
        names: Iterable[str | None] = (),
        sent: str = "",
    ) -> Exception:
        """The error as a client may read it, with the models' names in place of their folders.

        `names` are the models of the request, and `sent` is a path that the client sent.
        Only with `sent` does this method read the disk.
        """
        if not isinstance(error, MultigraftError):
            return error
        # Its frames refer back to it, and would hold the request until the collector next runs.
        error.__traceback__ = None
        shown = self._base_paths | dict.fromkeys([sent, *spellings(sent)], sent)
        for model in filter(None, islice(names, MAX_BLEND)):
            name = split_pin(model)[0]
            paths = self._engine.adapter_paths(name) if client and client.may_use(name) else ()
            shown |= dict.fromkeys([name, *paths], name) | {model: model}
        # What looks like a path in a complaint about a field is the client's own text.
        hides_others = type(error) is not InvalidRequestError
        return type(error)(hide_paths(str(error), shown, hides_others))

    def _served(self, client: Client, model: str) -> Deferred[ServedName]:
        """An adapter whose own name ends like a digest keeps that name."""
        name, prefix = split_pin(model)
        is_named = client.may_use(model) and (
            not prefix
            or model in self._engine.loaded_adapters()
            or (yield from self._engine.is_in_adapter_dir(model))
        )
        if is_named:
            return ServedName(model)
        return PinnedName(model) if prefix and client.may_use(name) else HiddenName(model)

    def _start(self, adapters: Mapping[str, str]) -> None:
        for name in self.base_names:
            if clash := run(self._clash(name)):
                raise AdapterError(clash)
        for name, source in adapters.items():
            try:
                self._refuse_base_name(name)
                run(self._engine.load_adapter(name, source, fresh=False))
            except AdapterError as error:
                raise AdapterError(f"--lora-modules {name}: {error}") from error

    def _remove(self, name: str) -> None:
        self._engine.bind_adapter(name, None)

    def _refuse_base_name(self, name: str) -> None:
        if name in self.base_names:
            raise AdapterError(f"{name!r} names the base model; choose another name")

    def _card(self, name: str, root: str, parent: str | None) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "multigraft"}
        reads_images = self._engine.model.vision and not self._engine.config.no_images
        modalities = ["text", "image"] if reads_images else ["text"]
        return card | {"root": root, "parent": parent, "input_modalities": modalities}

    def _clash(self, base_name: str) -> Deferred[str | None]:
        if (yield from self._engine.is_in_adapter_dir(base_name, is_base=True)):
            return (
                f"{base_name!r} names both the base model and an adapter in --adapter-dir; "
                "rename the folder, or give the base another name with --served-model-name"
            )
        return None


def _shown(pooler: Pooler) -> dict[str, Any]:
    return {"kind": pooler.purpose, "labels": pooler.labels or None}
