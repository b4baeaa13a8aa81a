"""What finished requests leave for later ones with the same adapters and cache salt."""

from collections import OrderedDict
from dataclasses import dataclass, field

from multigraft.core.speculation.tokens import END

MAX_BYTES = 16 * 2**20  # in all scopes
MAX_SCOPE_TOKENS = 2**16
_SCOPE_BYTES = 8192  # all that a scope holds but its answers


@dataclass(slots=True)
class Scope:
    answers: str = ""  # a character for each token, oldest first
    # What experience has added to the log-odds of each kind and length of match.
    record: dict[int, float] = field(default_factory=dict)

    @property
    def num_bytes(self) -> int:
        return _SCOPE_BYTES + 4 * len(self.answers)


class Scopes:
    """The scope that has gone longest without a new answer is evicted first."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._scopes: OrderedDict[bytes, Scope] = OrderedDict()

    def get(self, key: bytes) -> Scope | None:
        return self._scopes.get(key)

    def add(self, key: bytes, answer: str, record: dict[int, float]) -> None:
        if scope := self._scopes.pop(key, None):
            self.num_bytes -= scope.num_bytes
        earlier = scope.answers if scope else ""
        scope = self._scopes[key] = Scope((earlier + answer + END)[-MAX_SCOPE_TOKENS:], record)
        self.num_bytes += scope.num_bytes
        while self.num_bytes > MAX_BYTES:
            self.num_bytes -= self._scopes.popitem(last=False)[1].num_bytes
