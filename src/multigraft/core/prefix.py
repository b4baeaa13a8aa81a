"""The hash chain by which the prefix cache finds a sequence's blocks."""

import bisect
import hashlib
from array import array

from multigraft.core.group import LoadedBlend, SequenceGroup, blend_digest
from multigraft.core.images.keys import span_digest


class HashChain:
    """An adapter enters the chain where it begins to apply, so earlier blocks are the base's.

    A crop enters at its first block, and later blocks depend on that one.
    """

    def __init__(self, group: SequenceGroup, block_size: int, shares_cache: bool) -> None:
        # Without a shared cache, a request's samples still share their prompt.
        private = None if shares_cache else group.number
        self._scope = group.request.cache_salt, group.request.tenant.name, private
        self._block_size, self._hashes = block_size, group.prompt_hashes[:]
        self.root = self._first = self._scoped(group.adapters)  # with all of its adapters
        self._changes: dict[int, bytes] = {}  # adapters and crops, by the start of their block
        if group.request.activations:
            self._first = self._scoped(group.adapters_at(0))
            for at in group.activations:
                start = at - at % block_size
                change = at.to_bytes(4) + self._scoped(group.adapters_at(at))
                self._changes[start] = self._changes.get(start, b"") + change
        for span in group.request.images:
            start = span.start - span.start % block_size
            self._changes[start] = self._changes.get(start, b"") + span_digest(group, span)

    def of(self, tokens: "array[int]") -> list[bytes]:
        """For each full block, a digest of all that its contents depend on. Tokens only grow."""
        hashes, size, changes = self._hashes, self._block_size, self._changes
        for start in range(len(hashes) * size, len(tokens) - size + 1, size):
            parent = hashes[-1] if hashes else self._first
            data = parent + tokens[start : start + size].tobytes()
            if start in changes:
                data += changes[start]
            hashes.append(hashlib.sha256(data).digest())
        return hashes

    def _scoped(self, adapters: LoadedBlend) -> bytes:
        return hashlib.sha256(ascii((blend_digest(adapters), *self._scope)).encode()).digest()


def num_common_blocks(hashes: list[bytes], others: list[bytes]) -> int:
    indices = range(min(len(hashes), len(others)))
    return bisect.bisect(indices, False, key=lambda index: hashes[index] != others[index])
