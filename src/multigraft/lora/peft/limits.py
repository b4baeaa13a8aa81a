"""The engine's limits on the size of one adapter."""

from collections.abc import Mapping
from typing import NamedTuple

from multigraft.errors import AdapterError

HOST_VALUE_COST = 2  # A head stays in float32, and so may the changes to a tower.
_FREE_UNUSED_VALUES = 2**26  # A file may hold this many under any adapter budget.


class Limits(NamedTuple):
    max_rank: int | None
    max_values: int | None

    def check(self, ranks: Mapping[str, int], num_values: int) -> None:
        for name, rank in ranks.items():
            if self.max_rank is not None and rank > self.max_rank:
                raise AdapterError(
                    f"{name} has rank {rank}, over max_lora_rank={self.max_rank}; "
                    "raise max_lora_rank or leave it unset"
                )
        if self.max_values is not None and num_values > self.max_values:
            raise AdapterError(
                f"it has {num_values} values, and adapter_memory_bytes has room for "
                f"{self.max_values}; raise that, or use a lower rank"
            )

    def check_unused(self, num_unused: int) -> None:
        """Unused values are not kept, but they are read with the others."""
        if self.max_values is not None and num_unused > max(self.max_values, _FREE_UNUSED_VALUES):
            raise AdapterError(
                f"it has {num_unused} values that change no answer, more than adapter_memory_bytes "
                "has room for; raise that, or save it without tensors for images and frozen copies"
            )
