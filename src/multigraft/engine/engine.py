"""The engine: all that a front may call."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from multigraft.api.engine_config import EngineConfig
from multigraft.api.lora_request import AdapterChoice
from multigraft.api.outputs import Stats
from multigraft.api.pooling_params import PoolingParams
from multigraft.api.sampling_params import SamplingParams
from multigraft.backends.choose import choose_device
from multigraft.backends.interface import Backend
from multigraft.core.request import NO_TENANT, Tenant
from multigraft.engine.backends import make_backends, request_budget
from multigraft.engine.handle import RequestHandle
from multigraft.engine.images.tower import LazyTower
from multigraft.engine.input_processor import InputProcessor
from multigraft.engine.inputs import Chat, Prompt, RawRequest
from multigraft.engine.limits import draft_limits, fit_to_cache, scheduler_config
from multigraft.engine.loop_client import LoopClient
from multigraft.engine.output_queue import OutputQueue
from multigraft.engine.pooling.rules import require_generation, served_by
from multigraft.engine.pooling.scoring import Scoring
from multigraft.errors import EngineClosedError, OverloadedError
from multigraft.lora.base_model.check import BaseCheck
from multigraft.lora.blend import ResolvedAdapters
from multigraft.lora.history.history import Change, VersionInfo
from multigraft.lora.loader import adapter_value_bytes
from multigraft.lora.name_table import Listed
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.registry import AdapterRegistry
from multigraft.lora.remote.mirror import mirror_of
from multigraft.lora.source.adapter_dir import AdapterDir
from multigraft.lora.versions import Versions
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from multigraft.model.pooling.answers import with_answer_head
from multigraft.model.pooling.pooler import Pooler
from multigraft.text.tokenizer import Tokenizer, open_tokenizer
from multigraft.text.vocabulary import Vocabularies
from multigraft.utils import checks
from multigraft.utils.deferred import Deferred
from multigraft.utils.fork import after_fork

STALL_SECONDS = 120.0


class Engine:
    """The engine loop holds no reference to this object, so dropping the last one closes it.

    A method that returns a `Deferred` may wait for files. Pass its result to `run` or `arun`.
    """

    def __init__(self, config: EngineConfig) -> None:
        hub = Hub(config.download_dir, config.hf_token)
        model = open_configured(config, hub)
        self.tokenizer = open_tokenizer(config, hub)  # the base's
        model = with_answer_head(model, self.tokenizer.backend.get_vocab)
        defaults = dict(model.generation_defaults)
        self.config, self.model = config, replace(model, generation_defaults=defaults)
        self._vocabularies = Vocabularies(model, self.tokenizer)
        length = config.max_model_len or model.spec.max_positions
        checks.integer("max_model_len", length, 2, model.spec.max_positions)
        placed = replace(config, device=choose_device(config))
        backend, self.draft = make_backends(model, self.tokenizer, placed, length, hub)
        self.request_budget_bytes = request_budget(model, placed, length, self.draft)
        self._draft_limits = draft_limits(placed)
        self.backend: Backend | None = backend
        self.block_size, self.cache_size = backend.block_size, backend.cache_size
        self.max_model_len = fit_to_cache(length, config, model, backend)

        value_bytes = adapter_value_bytes(
            backend, self.draft.adapter_backend if self.draft else None
        )
        max_adapter_values = backend.adapter_budget_bytes // value_bytes
        reader = AdapterReader(self.model, config.max_lora_rank, max_adapter_values)
        versions = Versions(reader, BaseCheck.of(config, hub, model), self._vocabularies)
        self._registry = AdapterRegistry(versions, self._vocabularies.base, hub, mirror_of(config))
        self._input_processor = InputProcessor(
            *(config, self.model, self._vocabularies, self._registry),
            *(self.max_model_len, max_adapter_values, backend.max_rows),
        )
        self._scheduler_config = scheduler_config(config, model, backend)
        self._request_ids = itertools.count()
        self._starting = threading.Lock()
        self._loop: LoopClient | None = None
        parts = self._input_processor, self._registry, self._vocabularies
        self._close_parts = weakref.finalize(self, _close, *parts)
        self._start(backend)
        after_fork(self._forget_loop)

    # Requests.

    def new_requests(
        self, wanted: Iterable[tuple[Prompt, SamplingParams | PoolingParams | None, AdapterChoice]]
    ) -> list[RawRequest]:
        return [RawRequest(str(next(self._request_ids)), *each) for each in wanted]

    def generate(
        self,
        requests: Sequence[RawRequest],
        *,
        streaming: bool,
        raises: bool = True,
        on_output: Callable[[], None] | None = None,
        caller: Hashable | None = None,
    ) -> RequestHandle:
        """Nothing starts until the handle is read. `on_output` runs on the engine thread.

        Handles with the same `caller` get one share between them, and start in order of arrival.
        """
        queue = OutputQueue(on_output, caller)
        return RequestHandle(requests, self._input_processor, self.loop, queue, streaming, raises)

    def scoring(self, requests: Sequence[RawRequest]) -> Deferred[Scoring]:
        """What to run for requests whose prompts are `Pair`s, and how that becomes their scores."""
        scoring = Scoring()
        yield from scoring.plan(requests, self.resolve_adapters, self.pooler)
        return scoring

    def default_params(self) -> SamplingParams:
        return self._input_processor.default_params()

    def tokenize(
        self,
        prompt: str | Chat,
        adapter: AdapterChoice,
        add_special_tokens: bool | None,
        tenant: Tenant = NO_TENANT,
    ) -> Deferred[tuple[list[int], Tokenizer]]:
        self.loop()
        return self._input_processor.tokenize(prompt, adapter, add_special_tokens, tenant)

    # Adapters.

    def resolve_adapters(self, choice: AdapterChoice) -> Deferred[ResolvedAdapters]:
        self.loop()
        return self._input_processor.resolve(choice)

    def pooler(self, resolved: ResolvedAdapters) -> Pooler:
        """What these adapters were trained to give, or else the model."""
        return served_by(resolved.blend, self.model).pooler

    def require_generation(self, resolved: ResolvedAdapters) -> None:
        """Refuse adapters, or a model, that were not trained to write text."""
        require_generation(resolved.blend, self.model)

    def adapter_tokenizer(self, choice: AdapterChoice) -> Deferred[Tokenizer]:
        if choice is None:
            return self.tokenizer
        return (yield from self.resolve_adapters(choice)).vocabulary.tokenizer

    def load_adapter(
        self,
        name: str,
        source: object,
        tokenizer: object = None,
        replaces: bool = True,
        fresh: bool = True,
    ) -> Deferred[None]:
        self.loop().check_open()
        return self._registry.load(name, source, tokenizer, replaces, fresh)

    def unload_adapter(self, name: str) -> None:
        self.loop()
        self._registry.unload(name)

    def check_adapter(self, source: str, is_reload: bool) -> Deferred[str]:
        """Read all of an adapter, and give a source that means the same files on any replica."""
        return self._registry.pin(source, is_reload)

    def bind_adapter(self, name: str, source: str | None) -> None:
        """Point `name` at a source without checking it, or at nothing, and free what it named."""
        self._registry.bind(name, source)

    def serve_adapter_dir(self, adapter_dir: AdapterDir | None) -> None:
        """Let a `ServedName` also be the path of an adapter under this folder."""
        self._registry.table.adapter_dir = adapter_dir

    def push_adapter(self, name: str, upload_id: str, max_versions: int) -> Deferred[Change]:
        """Check an upload that the adapter dir's storage has shared, and serve it as `name`."""
        return self._registry.with_history(name, lambda h: h.push(name, upload_id, max_versions))

    def adapter_versions(self, name: str) -> Deferred[list[VersionInfo]]:
        return self._registry.with_history(name, lambda history: history.versions(name))

    def roll_back_adapter(self, name: str, digest: str | None) -> Deferred[Change]:
        return self._registry.with_history(name, lambda history: history.roll_back(name, digest))

    def is_in_adapter_dir(self, name: str, is_base: bool = False) -> Deferred[bool]:
        return self._registry.shadows_base(name) if is_base else self._registry.is_subfolder(name)

    def require_free_name(self, name: str) -> Deferred[None]:
        return self._registry.require_free(name)

    def loaded_adapters(self) -> list[str]:
        return self._registry.table.loaded_names()

    def adapters_in_memory(self) -> list[str]:
        return self._registry.table.names_in_memory()

    def served_adapters(self) -> Deferred[dict[str, Listed]]:
        return self._registry.listing()

    def adapter_paths(self, name: str) -> set[str]:
        return self._registry.table.paths(name)

    # Operation.

    def stats(self, waits: bool = True) -> Stats:
        """With `waits`, the figures show every abort and unload that came before this call."""
        return self.loop().settled_stats() if waits else self.loop().stats

    def adapter_cache_counts(self) -> tuple[int, int]:
        """How many prompts had adapters, and how many of those found them all in memory."""
        return self.loop().num_adapter_queries, self.loop().num_adapter_hits

    def set_min_stream_interval(self, seconds: float) -> None:
        self.loop().min_hold_seconds = seconds

    @property
    def is_closed(self) -> bool:
        return self.backend is None or self.loop().closed is not None

    def check_health(self) -> None:
        self.loop().check_open()
        started = self.loop().step_started
        if started is not None and (seconds := time.monotonic() - started) > STALL_SECONDS:
            raise OverloadedError(f"the engine is stalled: a step has run for {seconds:.0f} s")

    def close(self) -> None:
        self._stop_loop()
        self._close_parts()
        self.backend = self.draft = None

    def loop(self) -> LoopClient:
        """This process's engine loop. A forked child starts its own at its first call."""
        if loop := self._loop:
            return loop
        with self._starting:
            if self._loop:
                return self._loop
            if self.backend is None:
                raise EngineClosedError("the engine is closed; make a new one")
            self.backend.after_fork()
            if self.draft:
                self.draft.backend.after_fork()
            return self._start(self.backend)

    def _start(self, backend: Backend) -> LoopClient:
        loop = self._registry.table.memory = LoopClient()
        vision = self.model.vision
        loop.start(
            *(backend, self._scheduler_config, self.config.max_cpu_loras, self._registry.sweep),
            self._draft_limits,
            self.draft.new_model() if self.draft else None,
            self.draft.adapter_backend if self.draft else None,
            LazyTower(backend, vision.tower, self.model.read) if vision else None,
        )
        self._stop_loop, self._loop = weakref.finalize(self, loop.close), loop
        return loop

    def _forget_loop(self) -> None:
        self._stop_loop.detach()
        self._starting, self._loop = threading.Lock(), None


def _close(*parts: InputProcessor | AdapterRegistry | Vocabularies) -> None:
    for part in parts:
        part.close()
