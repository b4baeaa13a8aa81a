"""Say what an adapter holds, whether an engine would take it, and whether it has any effect."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import ModelError, MultigraftError
from multigraft.lora.base_model.check import BaseCheck
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.remote.naming import with_urls
from multigraft.lora.source.finder import Finder
from multigraft.lora.source.folder import Inspection, inspect_folder
from multigraft.model.configured import open_configured, outline_configured
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.hub import Hub
from multigraft.model.model import Model
from multigraft.model.pooling.pooler import Pooler
from multigraft.model.quantized.schemes import find_scheme
from multigraft.text.tokenizer import open_tokenizer
from multigraft.text.vocabulary import Vocabularies, Vocabulary


@dataclass
class Report:
    adapter: str
    base: str | None = None  # the model that the adapter records
    model: str | None = None  # the model that the adapter was checked against
    revision: str | None = None  # of that model
    quantization: str | None = None  # of that model, by its files or by the options
    kind: str | None = None  # "generate", "embed", "classify" or "token_classify"
    labels: list[str] = field(default_factory=list)
    pooling: str | None = None  # as vLLM's pooling types are named
    activation: str | None = None  # for a request that does not set use_activation
    prompts: dict[str, str] = field(default_factory=dict)  # sentence-transformers', by name
    invocation_tokens: list[int] = field(default_factory=list)  # of an activated LoRA
    invocation: str | None = None  # their text
    ranks: list[int] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    tower_targets: list[str] = field(default_factory=list)  # with the connector's
    features: list[str] = field(default_factory=list)
    vocab_size: int | None = None
    blends: bool | None = None
    num_values: int | None = None
    num_bytes: int | None = None
    digest: str | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    changes_nothing: bool = False  # An engine loads such an adapter, for training loops.
    answers: dict[str, str] | None = None  # by "base" and "adapter"

    @property
    def ok(self) -> bool:
        return self.error is None


class Inspector:
    """Without a `model` among the options, each adapter is checked against the base it records."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._config, self._is_fixed = EngineConfig(**options), "model" in options
        self._hub = Hub(self._config.download_dir, self._config.hf_token)
        self._finder = Finder(self._config, self._hub)
        self._open = cache(self._open_base)

    def report(self, adapter: str) -> Report:
        report = Report(adapter)
        try:
            base = self._finder.base(adapter)
            report.base = base.name if base else None
            report.model, report.revision = self._config.model, self._config.revision
            if base and not self._is_fixed:
                report.model, report.revision = base.name, report.revision or base.revision
            reader, base_check, vocabularies = self._open(report.model, report.revision)
            report.quantization = _quantization(reader.model, self._config)
            if doubt := base_check.confirm(adapter, base):
                report.warnings.append(f"it {doubt}")
            folder = self._finder.folder(adapter, fresh=True)
            fill_report(report, inspect_folder(reader, folder), reader.model, vocabularies)
        except ModelError as error:
            report.error = f"its base cannot be opened: {error} (--model sets another)"
        except MultigraftError as error:
            report.error = with_urls(str(error))
        return report

    def _open_base(
        self, name: str, revision: str | None
    ) -> tuple[AdapterReader, BaseCheck, Vocabularies]:
        config, hub = replace(self._config, model=name, revision=revision), self._hub
        whole = cache(partial(open_configured, config, hub))
        outline = outline_configured(config, hub)
        model = replace(outline, read=lambda weight: whole().read(weight))
        # The default budget depends on the machine that serves.
        budget, bytes_per_value = config.adapter_memory_bytes, 4 if config.dtype == "float32" else 2
        reader = AdapterReader(model, config.max_lora_rank, budget and budget // bytes_per_value)
        return reader, BaseCheck.of(config, hub), Vocabularies(model, open_tokenizer(config, hub))


def fill_report(
    report: Report, found: Inspection, model: Model, vocabularies: Vocabularies
) -> None:
    plan, summary, ref = found.plan, found.summary, found.checked.ref
    own = vocabularies.of(ref)
    _fill_pooling(report, ref.pooler or model.pooler)
    if ref.invocation:
        report.invocation_tokens = list(ref.invocation)
        report.invocation = own.tokenizer.decode(ref.invocation)
    text_features = _text_features(own, vocabularies.base)
    report.features = sorted([*ref.features, *text_features])
    report.ranks = sorted(set(plan.ranks.values()))
    modules = [name for name, *_ in plan.plain] + [each.target.name for each in plan.others]
    report.targets = _kinds(modules)
    report.tower_targets = _kinds(
        each.target.weight.module.removesuffix(".linear")  # inside Gemma 4's clipped layers
        for each in plan.tower.modules
        if each.target.kind != "parameter"
    )
    report.vocab_size, report.blends = plan.vocab_size, ref.blends
    report.num_values, report.num_bytes = ref.num_values, found.num_bytes
    report.digest = summary.digest
    if report.kind == "generate":
        own.require_text()
    if own.tokenizer.size > max(own.size, vocabularies.base.tokenizer.size):
        report.warnings.append(
            f"its tokenizer has {own.tokenizer.size:,} tokens and its embeddings "
            f"{own.size:,}, so a prompt with one of the others is refused"
        )
    if ref.no_images:
        report.warnings.append(f"the adapter cannot be used with images: {ref.no_images}")
    elif summary.no_images:
        report.warnings.append(summary.no_images)
    if summary.no_effect and not (text_features or "dense" in ref.features):
        report.changes_nothing = True
        report.error = f"it answers as the base does: {summary.no_effect}"
    elif summary.no_effect:
        report.warnings.append(f"its tensors change nothing: {summary.no_effect}")
    elif zeros := summary.zero_modules:
        report.warnings.append(
            f"A or B is all zero in {len(zeros)} of {len(plan.ranks)} modules, such as "
            f"{zeros[0]}, so they add nothing"
        )


def _kinds(modules: Iterable[str]) -> list[str]:
    return sorted({re.sub(r"\.\d+$", "", name).rpartition(".")[2] for name in modules})


def _fill_pooling(report: Report, pooler: Pooler) -> None:
    report.kind = pooler.purpose
    if pooler.refusal:
        report.warnings.append(f"it gives no embeddings or scores: {pooler.refusal}")
    elif pooler != Pooler():
        report.labels, report.prompts = list(pooler.labels), dict(pooler.prompts)
        report.pooling = pooler.method
        report.activation = pooler.activation if pooler.use_activation else "identity"
    is_unnamed = pooler.labels[:1] == ("LABEL_0",)
    if is_unnamed and (pooler.kind, pooler.activation) == ("classify", "softmax"):
        report.warnings.append(
            "no config.json names its labels, and it gives a softmax over them, which is wrong for "
            "a multi-label classifier or a regression; set id2label and problem_type, and call "
            "model.config.save_pretrained on its folder"
        )


def _quantization(outline: Model, config: EngineConfig) -> str | None:
    if outline.scheme:
        return outline.scheme
    if scheme := find_scheme(outline.settings, Path(outline.name, CONFIG)):
        return scheme[0]
    is_at_load = config.quantization_config or "bitsandbytes" in (
        config.quantization,
        config.load_format,
    )
    return "bitsandbytes" if is_at_load else config.integer_format


def _text_features(own: Vocabulary, base: Vocabulary) -> list[str]:
    differs = {
        "tokenizer": own.tokenizer.vocabulary_fingerprint != base.tokenizer.vocabulary_fingerprint,
        "chat_template": own.has_own_template,
        "end_tokens": own.end_tokens != base.end_tokens,
    }
    return [feature for feature, is_own in differs.items() if is_own]
