"""Say what an adapter holds and whether an engine would take it, without the base's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from multigraft.adapter import AdapterRef
from multigraft.config import EngineConfig
from multigraft.engine.engine import open_tokenizer
from multigraft.errors import ModelError, MultigraftError
from multigraft.lora.catalog import is_other
from multigraft.lora.folder import inspect_folder
from multigraft.lora.locate import find_folder, recorded_base
from multigraft.lora.peft import Reader
from multigraft.model.hub import Hub
from multigraft.model.load import Model, outline_model
from multigraft.text.vocabulary import Vocabularies


@dataclass
class Report:
    adapter: str
    base: str | None = None  # the model that it records
    model: str | None = None  # the model that it was checked against
    ranks: list[int] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    vocab_size: int | None = None
    blends: bool | None = None
    num_values: int | None = None
    num_bytes: int | None = None
    digest: str | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    answers: dict[str, str] | None = None  # by "base" and "adapter"

    @property
    def ok(self) -> bool:
        return self.error is None


class Inspector:
    """Without a `model` among the options, each adapter is checked against the base it records."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._config, self._is_fixed = EngineConfig(**options), "model" in options
        self._hub = Hub(self._config.download_dir, self._config.hf_token)
        self._model, self._vocabularies = cache(self._outline), cache(self._open_vocabularies)

    def report(self, adapter: str) -> Report:
        report = Report(adapter)
        try:
            report.base = recorded_base(adapter, self._hub)
            report.model = (not self._is_fixed and report.base) or self._config.model
            if is_other(report.base, report.model):
                report.warnings.append(f"it was made for {report.base}, not for {report.model}")
            self._fill(report, self._model(report.model))
        except ModelError as error:
            report.error = f"its base cannot be opened: {error} (--model sets another)"
        except MultigraftError as error:
            report.error = str(error)
        return report

    def _fill(self, report: Report, model: Model) -> None:
        reader = Reader(model, self._config.max_lora_rank, None)
        found = inspect_folder(reader, find_folder(report.adapter, self._hub))
        ref, plan, zeros = found.checked.ref, found.plan, found.contents.zero_factors
        report.features = sorted([*plan.features, *self._text_features(ref, model, report)])
        report.ranks = sorted(set(plan.ranks.values()))
        modules = [name for name, *_ in plan.plain] + [each.site.name for each in plan.others]
        report.targets = sorted({module.rpartition(".")[2] for module in modules})
        report.vocab_size, report.blends = plan.vocab_size, plan.blends
        report.num_values, report.num_bytes = plan.num_values, found.num_bytes
        report.digest = found.contents.digest
        if zeros:
            report.warnings.append(
                f"a factor is all zero in {len(zeros)} of {len(plan.ranks)} modules, such as "
                f"{zeros[0]}, so they add nothing; it may have been saved before training"
            )

    def _text_features(self, ref: AdapterRef, model: Model, report: Report) -> list[str]:
        if ref.text is None:
            if ref.vocab_size > model.spec.vocab_size:
                report.warnings.append(
                    "it adds tokens and has no tokenizer, so they have no text; "
                    "save the tokenizer in its folder"
                )
            return []
        vocabularies = self._vocabularies(model.name)
        own, base = vocabularies.of(ref), vocabularies.base
        if own.tokenizer.size > max(own.size, base.tokenizer.size):
            report.warnings.append(
                f"its tokenizer has {own.tokenizer.size:,} tokens and its embeddings "
                f"{own.size:,}, so a prompt with one of the others is refused"
            )
        differs = {
            "tokenizer": own.tokenizer.fingerprint != base.tokenizer.fingerprint,
            "chat_template": own.has_own_template,
            "end_tokens": own.end_tokens != base.end_tokens,
        }
        return [feature for feature, is_own in differs.items() if is_own]

    def _outline(self, name: str) -> Model:
        return outline_model(name, self._hub, self._config.revision, self._config.max_model_len)

    def _open_vocabularies(self, name: str) -> Vocabularies:
        tokenizer = open_tokenizer(replace(self._config, model=name), self._hub)
        return Vocabularies(self._model(name), tokenizer)
