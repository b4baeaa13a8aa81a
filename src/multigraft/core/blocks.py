"""The blocks of one table of the KV cache: their reference counts, and the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._num_touched = 0  # higher blocks have no memory committed, so they go out late
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        # Idle blocks that are evicted before more memory is committed, oldest first.
        self._transient: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._holders)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, cached: Sequence[int], num_new: int) -> bool:
        return num_new <= self._num_free(cached)

    def free_after(self, cached: Sequence[int], releases: Iterable[Sequence[int]]) -> Iterator[int]:
        """How many blocks would be free beside `cached`, after each of these releases in turn."""
        kept, released, num_free = set(cached), Counter[int](), self._num_free(cached)
        for blocks in releases:
            released.update(blocks)
            num_free += sum(released[e] == self._holders[e] and e not in kept for e in blocks)
            yield num_free

    def acquire(self, cached: Sequence[int], num_new: int) -> list[int]:
        """Hold the cached blocks and some new ones, for which the pool `has_room`."""
        for block in cached:
            self._idle.pop(block, None)
            self._transient.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return [*cached, *[self._take() for _ in range(num_new)]]

    def release(self, blocks: Sequence[int], is_transient: bool = False) -> None:
        # A prefix's tail is of no use without its head, so the last block is evicted first.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
                if is_transient:
                    self._transient[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block to later sequences."""
        if (old := self._block_of.get(digest)) is not None:
            if old in self._holders:
                return
            # An idle copy is older than the blocks after it, which its eviction would cut off.
            self.forget(old)
        self._block_of[digest], self._hash_of[block] = block, digest

    def forget(self, block: int) -> None:
        """Take a block out of the prefix cache. Its holders keep it."""
        del self._block_of[self._hash_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._transient.pop(block, None)
            self._empty.append(block)

    def _num_free(self, cached: Sequence[int]) -> int:
        num_idle = sum(map(self._idle.__contains__, cached))
        return self.num_blocks - len(self._holders) - num_idle

    def _take(self) -> int:
        if not self._empty:
            if self._transient:
                self.forget(next(iter(self._transient)))
            elif self._num_touched < self.num_blocks:
                self._empty.append(self._num_touched)
                self._num_touched += 1
            else:
                self.forget(self._victim())
        block = self._empty.pop()
        self._holders[block] = 1
        return block

    def _victim(self) -> int:
        return next(iter(self._idle))
