"""The registry with no engine behind it: calls block, and what it would free is recorded."""

from types import SimpleNamespace

from multigraft.api.engine_config import EngineConfig
from multigraft.lora.base_model.check import BaseCheck, BaseModelId
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.registry import AdapterRegistry
from multigraft.lora.remote.mirror import mirror_of
from multigraft.lora.versions import Versions
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import run


class BlockingRegistry(AdapterRegistry):
    def __init__(self, model, hub, max_rank=None, max_values=None, base_check=None, mirror=None):
        reader, check = (
            AdapterReader(model, max_rank, max_values),
            BaseCheck(BaseModelId(model.name), hub),
        )
        vocabulary = Vocabulary(
            SimpleNamespace(frames=(), fingerprint="", vocabulary_fingerprint="", chat_template=""),
            0,
            frozenset(),
        )
        vocabularies = SimpleNamespace(of=lambda _: vocabulary)
        versions = Versions(reader, base_check or check, vocabularies)
        super().__init__(versions, vocabulary, hub, mirror or mirror_of(EngineConfig()))
        self.retired, self.preloaded = [], []
        self.table.memory = SimpleNamespace(
            retire=self.retired.append, preload=self.preloaded.append, adapter_refs=()
        )

    def resolve(self, choice):
        return run(super().resolve(choice)).blend

    def load(self, *arguments):
        run(super().load(*arguments))
