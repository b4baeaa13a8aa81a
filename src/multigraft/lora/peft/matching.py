"""Which modules a config targets, and at what rank and scale, by PEFT's rules of matching."""

import math
import re
import reprlib
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import regex

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import ALL_LINEAR, PeftConfig
from multigraft.lora.peft.keys import unwrapped

_MATCH_TIMEOUT_S = 1.0
_TOTAL_TIMEOUT_S = 3.0
_MAX_UNROLLED_CHARS = 2**18
_NO_REPEATS = re.compile(r"[\w.^$\\]*")
_REPEAT_COUNT = re.compile(r"\{\s*0*(\d{1,9})")

Value = TypeVar("Value")


class TargetMatcher:
    """Serves one check on one thread. All the config's patterns share a limit on CPU time."""

    def __init__(self, config: PeftConfig) -> None:
        self.config = config
        self._lists: dict[str, frozenset[str]] = {}
        self._compiled: dict[tuple[str, str], Any] = {}
        self._deadline = time.thread_time() + _TOTAL_TIMEOUT_S

    @property
    def saves_embeddings(self) -> bool:
        """PEFT ties saved embeddings only under these names."""
        ends = {name.rpartition(".")[2] for name in self.config.modules_to_save}
        return not ends.isdisjoint({"embed_tokens", "lm_head"})

    def has_module(self, module: str, is_kind_trained: Callable[[], bool]) -> bool:
        targets, excluded = self.config.target_modules, self.config.exclude_modules
        if excluded and self._names("exclude_modules", excluded, module):
            return False
        if isinstance(targets, str) and targets.lower() == ALL_LINEAR:
            # PEFT saves the names instead. Other trainers differ on what all-linear covers.
            return is_kind_trained()
        if not targets or not self._names("target_modules", targets, module):
            return False
        is_exact = isinstance(targets, str) or module in self._lists["target_modules"]
        return is_exact or self._in_layers(module)

    def has_parameter(self, parameter: str) -> bool:
        return self._names("target_parameters", self.config.target_parameters, parameter)

    def is_saved(self, module: str) -> bool:
        """Whether the module, or a parent of it, is in `modules_to_save`."""
        names, parts = self.config.modules_to_save, module.split(".")
        parents = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return bool(names) and any(self._names("modules_to_save", names, x) for x in parents)

    def is_feedforward(self, module: str) -> bool:
        names = self.config.feedforward_modules or ()
        if isinstance(names, str):
            return self._names("feedforward_modules", names, module)
        return module.endswith(names)

    def tokens(self, module: str, is_embedding: bool) -> tuple[int, ...]:
        """The rows that `trainable_token_indices` names."""
        for name, tokens in self.config.trainable_token_indices:
            if time.thread_time() > self._deadline:
                raise AdapterError("trainable_token_indices takes too long to match; name fewer")
            if f".{module}".endswith(f".{name}") if name else is_embedding:
                return tokens
        return ()

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        config = self.config
        rank = self._first("rank_pattern", config.rank_pattern, module, config.r)
        alpha = self._first("alpha_pattern", config.alpha_pattern, module, config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _names(self, option: str, names: str | tuple[str, ...], module: str) -> bool:
        if isinstance(names, str):
            return bool(self._match(option, "{}", names, module, whole=True))
        if not names:
            return False
        if option not in self._lists:
            self._lists[option] = frozenset(map(unwrapped, names))
        parts = module.split(".")
        return any(".".join(parts[start:]) in self._lists[option] for start in range(len(parts)))

    def _in_layers(self, module: str) -> bool:
        layers, stacks = self.config.layers_to_transform, self.config.layers_pattern
        if layers is None or layers == ():
            return True
        template = r"(?:^|.*?\.){}\.(?P<idx>\d+)\." if stacks else r".*?\.{}\.(?P<idx>\d+)\."
        for stack in [stacks] if stacks and isinstance(stacks, str) else stacks or ["[^.]*"]:
            if match := self._match("layers_pattern", template, stack, module):
                wanted = [layers] if isinstance(layers, int) else layers
                return match["idx"] is not None and int(match["idx"]) in wanted
        return False

    def _first(
        self, option: str, values: Iterable[tuple[str, Value]], module: str, usual: Value
    ) -> Value:
        for pattern, value in values:
            if self._match(option, r"(.*\.)?({})$", pattern, module):
                return value
        return usual

    def _match(
        self, option: str, template: str, pattern: str, module: str, whole: bool = False
    ) -> Any:
        try:
            if (compiled := self._compiled.get((template, pattern))) is None:
                compiled = self._compiled[template, pattern] = _compile(template, pattern)
            if time.thread_time() > self._deadline:
                raise TimeoutError("matching takes too long")
            match = compiled.fullmatch if whole else compiled.match
            if isinstance(compiled, re.Pattern):
                return match(module)
            # Each release of the GIL can cost milliseconds to get it back.
            return match(module, concurrent=False, timeout=_MATCH_TIMEOUT_S)
        except (re.error, regex.error, TimeoutError, OverflowError, RecursionError) as error:
            raise AdapterError(
                f"{option} holds {reprlib.repr(pattern)}, which fails as a regular expression "
                f"({error}); use a simpler one, or the modules' names"
            ) from error


def _compile(template: str, pattern: str) -> Any:
    # `regex` unrolls counted repeats as it compiles, where no timeout applies.
    size = len(pattern)
    for count in ("1", *_REPEAT_COUNT.findall(pattern)):
        if (size := size * max(int(count), 1)) > _MAX_UNROLLED_CHARS:
            raise OverflowError("it is too large")
    plain = re.compile(template.format(pattern))  # PEFT's dialect decides what is valid
    if _NO_REPEATS.fullmatch(pattern):  # Matching is then quick, and `re` compiles faster.
        return plain
    return regex.compile(plain.pattern, cache_pattern=False)
