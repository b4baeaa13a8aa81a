"""Fit the tensors that PEFT saves to a model's modules: plan by name and shape, then read."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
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
from multigraft.lora.peft.features import WITHOUT_STRENGTH, features_of
from multigraft.lora.peft.head import HeadTensors
from multigraft.lora.peft.limits import HOST_VALUE_COST, Limits
from multigraft.lora.peft.modules import ModuleTensors, TensorMapper
from multigraft.lora.peft.shapes import check_shapes, count_values
from multigraft.lora.peft.target_modules import find_target_modules
from multigraft.lora.peft.tensor_info import TensorInfo, file_error, header_infos
from multigraft.lora.peft.values import Run, StoredArrays, hash_values, read_arrays, runs_of
from multigraft.lora.tower.deltas import tower_deltas
from multigraft.lora.tower.modules import TowerTargets
from multigraft.lora.tower.plan import TowerPlan, plan_tower
from multigraft.model.files.safetensors_header import Header, parse_header
from multigraft.model.model import Model

_MAX_REMEMBERED_PLANS = 16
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
    structure_digest: bytes  # of all that decides the answers to text, except the tensors' values
    task_type: str | None
    has_lm_head: bool  # False if it was trained on a classifier, or on the bare trunk
    changes_lm_head: bool
    head: HeadTensors | None
    invocation: tuple[int, ...]
    tower: TowerPlan
    tower_structure: str  # as `structure_digest`, for images


class WeightsSummary(NamedTuple):
    digest: str  # the same as `AdapterReader.read` gives
    zero_modules: Sequence[str]  # the modules whose A or B is all zero
    no_effect: str | None  # why the tensors change nothing, if that is so
    no_images: str  # why a request with images would fail, if only the values show that


class AdapterReader:
    """Plans and reads adapters for one model. Planning never reads the base's weights."""

    def __init__(self, model: Model, max_rank: int | None, max_values: int | None) -> None:
        self.model, self._limits = model, Limits(max_rank, max_values)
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
        head = plan.head.read(arrays, self.model.head) if plan.head else ()
        tower = tower_deltas(plan.tower.modules, arrays, self.model.read)
        return Adapter(digest, deltas, head, tower)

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
        others = [*plan.others, *plan.tower.modules]
        pairs = {name: [a, b] for name, a, b, _ in plan.plain} | {
            module.target.name: [module.tensors[role].name for role in module.lora_roles]
            for module in others
            if module.rank
        }
        zero = [name for name, pair in pairs.items() if not all(arrays[x].any() for x in pair)]
        plain = (ModuleDelta(arrays[a], arrays[b], scale) for _, a, b, scale in plan.plain)
        fixed = [module for module in plan.tower.modules if module.target.kind == "parameter"]
        tower = tower_deltas(fixed, arrays, self.model.read)
        no_effect = None if tower else why_no_effect(plain, others, arrays, self.model.read)
        no_images = tower.refusal if tower else ""
        return WeightsSummary(digest, zero, None if plan.head else no_effect, no_images)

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
        ranks = {module.target.name: module.rank for module in modules if module.rank}
        num_values = sum(map(count_values, modules))
        num_values += HOST_VALUE_COST * head.width * (spec.hidden_size + 1) if head else 0
        tower = self._plan_tower(mapper, num_values)
        _check_alpha(modules or tower.modules)
        self._limits.check(ranks, num_values)
        num_values += tower.num_values
        self._limits.check_unused(sum(info.size for info in infos) - num_values)

        features = set(features_of(modules, spec.names.head))
        if vocab_size != spec.vocab_size:
            features.add("added_tokens" if vocab_size > spec.vocab_size else "fewer_tokens")
        blends = features.isdisjoint(WITHOUT_STRENGTH)
        if invocation := config.alora_invocation_tokens:
            check_activated(config, features | ({"classifier"} if head else set()), spec.vocab_size)
            features.add("activated")
        structure = self.structure_digest(modules, infos)
        if head or invocation:  # Other adapters keep the digests by which stored outputs resume.
            roles = head and [head.scale, {k: infos.index(x) for k, x in head.tensors.items()}]
            more = json.dumps([roles, invocation], sort_keys=True).encode()
            structure = hashlib.sha256(structure + more).digest()
        of_tower = self.structure_digest(tower.modules, infos) if tower.modules else b""
        if not mapper.is_tuned:  # No output is stored under a digest that lacks such a tower.
            structure = hashlib.sha256(structure + of_tower).digest()
        if unused := mapper.unused_tensors:
            features.add("unused_tensors")
            _logger.warning(
                "an adapter's %d tensors, such as %r, are for modules that change no answer",
                *(len(unused), unused[0]),
            )
        plain: list[ModuleTensors] = []
        others: list[ModuleTensors] = []
        for module in modules:
            (plain if _is_plain(module) else others).append(module)
        return AdapterPlan(
            *(infos, num_values, vocab_size, frozenset(features | tower.features)),
            ranks={**ranks, **tower.ranks},
            blends=blends,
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
            tower=tower,
            tower_structure=of_tower.hex(),
        )

    def _plan_tower(self, mapper: TensorMapper, num_others: int) -> TowerPlan:
        if not mapper.tower_tensors:
            return TowerPlan()
        tower = plan_tower(self._tower_targets, mapper, self.model.name, self._limits, num_others)
        if tower.refusal and not mapper.is_tuned:
            raise AdapterError(tower.refusal)
        if tower.refusal:
            _logger.warning("an adapter serves text, and no images: %s", tower.refusal)
        return tower

    @cached_property
    def _tower_targets(self) -> TowerTargets:
        assert self.model.vision
        return TowerTargets(self.model.vision)

    def _parse_and_plan(self, config: PeftConfig, header: Header) -> AdapterPlan:
        return self._plan(config, list(header_infos(parse_header(header, file_error))))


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


def _check_alpha(modules: Sequence[ModuleTensors]) -> None:
    if modules and all(not m.scale and m.tensors.keys() == {*m.lora_roles} for m in modules):
        raise AdapterError(
            "lora_alpha is 0 in its config, so it would change nothing; set the value that it "
            "was trained with, which verl's model_merger does not record"
        )


def _is_plain(module: ModuleTensors) -> bool:
    target = module.target
    is_whole = not (target.experts or target.place) and module.shape == target.weight.shape
    is_as_saved = not any(info.view for info in module.tensors.values())
    return is_whole and is_as_saved and module.tensors.keys() == {"a", "b"}
