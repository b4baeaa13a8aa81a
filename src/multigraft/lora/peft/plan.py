"""Fit the tensors that PEFT saves to a model's modules: plan by name and shape, then read."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedIOBase
from typing import NamedTuple

from multigraft.backends.interface import ModuleDelta
from multigraft.core.adapter import Adapter
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.peft.activated import check_activated, check_frozen_copies
from multigraft.lora.peft.config import PeftConfig
from multigraft.lora.peft.deltas import check_parameters, module_deltas
from multigraft.lora.peft.effect import why_no_effect
from multigraft.lora.peft.embeddings import resize, tie
from multigraft.lora.peft.head import HeadTensors
from multigraft.lora.peft.modules import ModuleTensors, TensorMapper
from multigraft.lora.peft.shapes import check_shapes, count_values
from multigraft.lora.peft.target_modules import find_target_modules
from multigraft.lora.peft.tensor_info import TensorInfo, file_error, header_infos
from multigraft.lora.peft.values import Run, StoredArrays, hash_values, read_arrays, runs_of
from multigraft.model.load import Model
from multigraft.model.safetensors_header import Header, parse_header

_MAX_REMEMBERED_PLANS = 16
_FREE_UNUSED_VALUES = 2**26  # A file may hold this many under any adapter budget.
HEAD_VALUE_COST = 2  # A head stays in float32.
_FEATURES_BY_ROLE = {
    "b_bias": "lora_bias",
    "bias": "bias",
    "ia3": "ia3",
    "magnitude": "dora",
    "table_a": "embedding",
    "tokens": "trainable_token_indices",
}
_FEATURES_BY_KIND = dict.fromkeys(("expert", "stack", "slice"), "experts") | {"router": "routers"}
_logger = logging.getLogger("multigraft")


@dataclass(frozen=True)
class AdapterPlan:
    """What the tensors of one adapter are for, worked out from their names and shapes."""

    infos: Sequence[TensorInfo]
    num_values: int  # an upper bound on what a back end will hold
    vocab_size: int  # the base's, unless the adapter's embeddings or head have another size
    features: frozenset[str]  # what the adapter uses beyond plain LoRA, such as "dora"
    ranks: Mapping[str, int]  # by module
    blends: bool  # whether a strength or a blend has a meaning
    runs: Sequence[Run]
    plain: Sequence[tuple[str, str, str, float]]  # module, A, B and scale of plain LoRA
    others: Sequence[ModuleTensors]
    last_trained_token: int  # the highest id in trainable_token_indices, or -1
    structure_digest: bytes  # of all that decides the outputs, except the tensors' values
    task_type: str | None
    has_lm_head: bool  # False if it was trained on a classifier, or on the bare trunk
    changes_lm_head: bool
    head: HeadTensors | None
    invocation: tuple[int, ...]


class WeightsSummary(NamedTuple):
    digest: str  # the same as `AdapterReader.read` gives
    zero_modules: Sequence[str]  # the modules whose A or B is all zero
    no_effect: str | None  # why the tensors change nothing, if that is so


class AdapterReader:
    """Plans and reads adapters for one model. Planning never reads the base's weights."""

    def __init__(self, model: Model, max_rank: int | None, max_values: int | None) -> None:
        self.model, self._max_rank, self._max_values = model, max_rank, max_values
        self._targets = find_target_modules(model.program)
        self._plan_header = lru_cache(_MAX_REMEMBERED_PLANS)(self._parse_and_plan)

    def plan(self, config: PeftConfig, tensors: Header | Sequence[TensorInfo]) -> AdapterPlan:
        """Adapters with equal configs and headers share one plan, which saves most of a check."""
        if isinstance(tensors, Header):
            return self._plan_header(config, tensors)
        return self._plan(config, tensors)

    def read(self, plan: AdapterPlan, file: BufferedIOBase) -> Adapter:
        """Take the tensors' values from `file`, where they lie end to end."""
        digest, arrays = read_arrays(plan.structure_digest, plan.runs, file)
        deltas = {
            name: ModuleDelta(arrays[a], arrays[b], scale) for name, a, b, scale in plan.plain
        }
        try:
            deltas.update(module_deltas(plan.others, arrays, self.model.read))
        except ModelError as error:
            raise AdapterError(f"it needs the base model's weights, and {error}") from error
        if plan.invocation:
            check_frozen_copies(deltas.items())
        return Adapter(digest, deltas, plan.head.read(arrays, self.model.head) if plan.head else ())

    def digest(self, plan: AdapterPlan, file: BufferedIOBase) -> str:
        """The digest that `read` gives, with no tensor held in memory."""
        return hash_values(plan.structure_digest, plan.runs, file, checks=False)

    def inspect(self, plan: AdapterPlan, file: BufferedIOBase) -> WeightsSummary:
        """Only one module's tensors are in memory at a time."""
        arrays = StoredArrays(plan.runs, file)
        digest = hash_values(plan.structure_digest, plan.runs, file, checks=True)
        check_parameters(plan.others, arrays, self.model.read)
        if plan.invocation:
            copies = [module for module in plan.others if "weight" in module.tensors]
            check_frozen_copies(module_deltas(copies, arrays, self.model.read))
        pairs = {name: [a, b] for name, a, b, _ in plan.plain} | {
            module.target.name: [module.tensors[role].name for role in module.lora_roles]
            for module in plan.others
            if module.rank
        }
        zero = [name for name, pair in pairs.items() if not all(arrays[x].any() for x in pair)]
        plain = (ModuleDelta(arrays[a], arrays[b], scale) for _, a, b, scale in plan.plain)
        no_effect = why_no_effect(plain, plan.others, arrays, self.model.read)
        return WeightsSummary(digest, zero, None if plan.head else no_effect)

    def structure_digest(
        self, modules: Sequence[ModuleTensors], infos: Sequence[TensorInfo]
    ) -> bytes:
        """The config's text is left out, since it has a path and lists targets in any order."""
        places = {info.name: place for place, info in enumerate(infos)}
        layout = [(info.dtype.char, info.shape) for info in infos]
        uses = {
            m.target.name: [
                m.scale,
                m.tokens,
                m.is_saved,
                {
                    k: [places[e.name], e.view] if e.view else places[e.name]
                    for k, e in m.tensors.items()
                },
                *([m.is_swapped, m.is_grouped] if m.is_swapped or m.is_grouped else ()),
            ]
            for m in modules
        }
        return hashlib.sha256(json.dumps([layout, uses], sort_keys=True).encode()).digest()

    def _plan(self, config: PeftConfig, infos: Sequence[TensorInfo]) -> AdapterPlan:
        spec = self.model.spec
        mapper = TensorMapper(self.model, self._targets, config, infos)
        embedding, lm_head = mapper.modules[spec.names.embed], mapper.modules.get(spec.names.head)
        if spec.tied_head and lm_head:
            tie(embedding, lm_head)
        embedding.tensors.pop("frozen", None)
        tables = [m for m in mapper.modules.values() if m.target.by_token and m is not embedding]
        vocab_size, head = resize(embedding, lm_head, *tables), mapper.head
        modules = [module for _, module in sorted(mapper.modules.items()) if module.tensors]
        for module in modules:
            check_shapes(module, self.model.name)
        if modules and all(not m.scale and m.tensors.keys() == {*m.lora_roles} for m in modules):
            raise AdapterError(
                "lora_alpha is 0 in its config, so it would change nothing; set the value that it "
                "was trained with, which verl's model_merger does not record"
            )
        ranks = {module.target.name: module.rank for module in modules if module.rank}
        num_values = sum(map(count_values, modules))
        num_values += HEAD_VALUE_COST * head.width * (spec.hidden_size + 1) if head else 0
        self._check_limits(ranks, num_values, sum(info.size for info in infos) - num_values)

        features = {feature for module in modules for feature in self._features(module)}
        if vocab_size != spec.vocab_size:
            features.add("added_tokens" if vocab_size > spec.vocab_size else "fewer_tokens")
        blends = features.isdisjoint({"dora", "ia3", "norms", "added_tokens", "fewer_tokens"})
        if invocation := config.alora_invocation_tokens:
            check_activated(config, features | ({"classifier"} if head else set()), spec.vocab_size)
            features.add("activated")
        structure = self.structure_digest(modules, infos)
        if head or invocation:  # Other adapters keep the digests by which stored outputs resume.
            roles = head and [head.scale, {k: infos.index(x) for k, x in head.tensors.items()}]
            more = json.dumps([roles, invocation], sort_keys=True).encode()
            structure = hashlib.sha256(structure + more).digest()
        if unused := mapper.unused_tensors:
            features.add("unused_tensors")
            _logger.warning(
                "an adapter's %d tensors, such as %r, are for modules that have no effect on text",
                *(len(unused), unused[0]),
            )
        plain: list[ModuleTensors] = []
        others: list[ModuleTensors] = []
        for module in modules:
            (plain if _is_plain(module) else others).append(module)
        return AdapterPlan(
            *(infos, num_values, vocab_size, frozenset(features), ranks, blends),
            runs=list(runs_of(infos)),
            plain=[
                (m.target.name, m.tensors["a"].name, m.tensors["b"].name, m.scale) for m in plain
            ],
            others=others,
            last_trained_token=max(
                (x for m in (embedding, lm_head, *tables) if m for x in m.tokens), default=-1
            ),
            structure_digest=structure,
            task_type=config.task_type,
            has_lm_head=mapper.has_lm_head,
            changes_lm_head=bool(lm_head and lm_head.tensors),
            head=head,
            invocation=invocation,
        )

    def _parse_and_plan(self, config: PeftConfig, header: Header) -> AdapterPlan:
        return self._plan(config, list(header_infos(parse_header(header, file_error))))

    def _features(self, module: ModuleTensors) -> Iterator[str]:
        target, roles = module.target, module.tensors
        yield from (feature for role, feature in _FEATURES_BY_ROLE.items() if role in roles)
        if target.kind in _FEATURES_BY_KIND:
            yield _FEATURES_BY_KIND[target.kind]
        if module.rank and target.name == self.model.spec.names.head:
            yield "head"
        if module.is_saved:
            yield "modules_to_save"
        if target.kind == "norm" and "weight" in roles:
            yield "norms"

    def _check_limits(self, ranks: Mapping[str, int], num_values: int, num_unused: int) -> None:
        for name, rank in ranks.items():
            if self._max_rank is not None and rank > self._max_rank:
                raise AdapterError(
                    f"{name} has rank {rank}, over max_lora_rank={self._max_rank}; "
                    "raise max_lora_rank or leave it unset"
                )
        if self._max_values is not None and num_values > self._max_values:
            raise AdapterError(
                f"it has {num_values} values, and adapter_memory_bytes has room for "
                f"{self._max_values}; raise that, or use a lower rank"
            )
        # Unused values are not kept, but they are read with the others.
        if self._max_values is not None and num_unused > max(self._max_values, _FREE_UNUSED_VALUES):
            raise AdapterError(
                f"it has {num_unused} values that change no answer, more than adapter_memory_bytes "
                "has room for; raise that, or save it without tensors for images and frozen copies"
            )


@contextmanager
def errors_about(source: object) -> Iterator[None]:
    """Start any error's message with the file or the adapter that it is about."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"{source}: {error}") from error.__cause__
    except OSError as error:
        raise AdapterError(f"{source} cannot be read: {error.strerror}") from error
    except MemoryError as error:
        raise AdapterError(f"{source} does not fit in memory; use a lower rank") from error


def _is_plain(module: ModuleTensors) -> bool:
    target = module.target
    is_whole = not (target.experts or target.place) and module.shape == target.weight.shape
    is_as_saved = not any(info.view for info in module.tensors.values())
    return is_whole and is_as_saved and module.tensors.keys() == {"a", "b"}
