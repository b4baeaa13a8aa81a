"""The slots of recurrent state, and which states are kept as snapshots for the prefix cache."""

from collections.abc import Iterable
from dataclasses import dataclass

from multigraft.core.blocks import BlockPool
from multigraft.core.sequence import Sequence

INTERVAL = 512  # the most tokens from one snapshot to the next
# A chat template may rewrite the last few tokens of a prompt once the answer follows them.
PROMPT_TAIL = 8
_SHARED_USES = 2  # one use is a chat's next turn, and two show a prefix that requests share
_MAX_WEIGHT = 16  # of a much used snapshot, so that it does not stay long after its last use


@dataclass(slots=True)
class _Snapshot:
    saving: int  # the tokens that its loss would cost; 0 once a later one supersedes it
    num_uses: int
    priority: int = 0


class SlotPool(BlockPool):
    """A snapshot is a slot, published under the hash of the block that ends at its position.

    Slots are few, so eviction is GreedyDual: a snapshot outlasts newer ones that save fewer tokens,
    until enough of those have been evicted.
    """

    def __init__(self, num_slots: int, block_size: int, shares_cache: bool) -> None:
        super().__init__(num_slots)
        self._block_size, self._shares_cache = block_size, shares_cache
        self._interval = max(INTERVAL // block_size, 1) * block_size
        self._snapshots: dict[int, _Snapshot] = {}
        self._clock = 0  # the highest priority that has been evicted

    def resume(self, sequence: Sequence, slot: int, is_new: bool) -> None:
        """Start a sequence from a snapshot, which its first step reads in place."""
        [sequence.state] = self.acquire([slot], 0)
        snapshot = self._snapshots[slot]
        snapshot.num_uses += is_new
        self._value(snapshot, snapshot.saving or sequence.num_computed)

    def assign(self, plan: Iterable[tuple[Sequence, int]]) -> None:
        """Name the slots that a step writes: one for each sequence, and any others for snapshots.

        `CacheSize.max_running` keeps the batch small enough for each sequence to get its slot.
        """
        for sequence, count in plan:
            sequence.state_writes = [(sequence.num_computed + count, self._take())]
        # Many prompts in one step would evict every snapshot, the most used too, for their own.
        size, num_kept = self._block_size, (self.num_blocks - self.num_used) // 2
        for sequence, count in plan:
            start, writes = sequence.num_computed, []
            # The latest snapshot saves the most tokens, so it gets a slot first.
            for position in range((start + count - 1) // size * size, start, -size):
                if not (position in sequence.branches or self.has_room((), num_kept + 1)):
                    continue
                saving = self._saving(sequence, position)
                if saving is not None and self._can_keep(self._digest(sequence, position), saving):
                    writes.append((position, self._take()))
            if writes:
                sequence.state_writes = [*reversed(writes), *sequence.state_writes]

    def num_spare(self, most: int) -> int:
        """How many slots can be taken, up to `most`, without evicting a useful snapshot."""
        count = self.num_blocks - self.num_used - len(self._idle)
        if count < most:
            count += sum(not self._snapshots[slot].saving for slot in self._idle)
        return min(count, most)

    def hold_draft(self, sequence: Sequence, num_tokens: int) -> int:
        """Move a step's last write to the end of its draft, and return the draft's length.

        The states on the way are written too, as far as slots are spare. Without them, a rejection
        costs computing the accepted tokens again. The draft ends early at a state that has no slot
        and must not be lost: the end of a chunk, or of a block, which may become a snapshot.
        """
        *writes, (start, last) = sequence.state_writes
        end, num_spare = start + num_tokens, self.num_spare(num_tokens)
        kept = [
            position
            for position in range(start, end)
            if position % self._block_size == 0 or (position == start and sequence.num_pending > 1)
        ]
        if len(kept) > num_spare:
            end = kept[num_spare]
        kept += [position for position in range(start, end) if position not in kept]
        writes += [(position, self._take()) for position in sorted(kept[:num_spare])]
        sequence.state_writes = [*writes, (end, last)]
        return end - start

    def cut_writes(self, sequence: Sequence, end: int) -> int:
        """Drop the states after this position, and return the position of the last that is left."""
        writes = sequence.state_writes
        self.release([slot for position, slot in writes if position > end])
        sequence.state_writes = writes = [write for write in writes if write[0] <= end]
        return writes[-1][0] if writes else sequence.num_computed

    def withdraw_draft(self, sequence: Sequence) -> None:
        *sequence.state_writes, (_, last) = sequence.state_writes
        self.cut_writes(sequence, len(sequence.tokens) - 1)
        sequence.state_writes = [*sequence.state_writes, (len(sequence.tokens), last)]

    def commit(self, sequence: Sequence) -> None:
        """After a finite step, go on from the last state that it wrote, and publish snapshots."""
        slots = [slot for _, slot in sequence.state_writes]
        for position, slot in sequence.state_writes:
            if position % self._block_size == 0:
                self._publish(sequence, position, slot)
        if sequence.state >= 0:
            self.release([sequence.state])
        sequence.state, sequence.state_writes = slots.pop(), ()
        self.release(slots)

    def free(self, sequence: Sequence) -> None:
        slots = [sequence.state, *(slot for _, slot in sequence.state_writes)]
        self.release([slot for slot in slots if slot >= 0])

    def forget(self, block: int) -> None:
        super().forget(block)
        del self._snapshots[block]

    def _saving(self, sequence: Sequence, position: int) -> int | None:
        """The tokens that a snapshot here would save, or None if none is wanted."""
        prompt_end = self._prompt_end(sequence)
        if position in sequence.branches:
            return position - prompt_end if position > prompt_end else position
        if sequence.group.request.is_transient:
            return None
        if not self._shares_cache:
            has_samples = sequence.group.request.rules.num_samples > 1
            return position if position == prompt_end and has_samples else None
        if sequence.group.is_pooling:  # Few such texts have a next turn, so they evict nothing.
            return 0 if position == prompt_end or not position % self._interval else None
        if position == prompt_end:
            return position
        if position % self._interval:
            return None
        if position > prompt_end:
            return min(self._interval, position - prompt_end)
        return self._interval if position + self._interval > prompt_end else 0

    def _can_keep(self, digest: bytes, saving: int) -> bool:
        if self.find(digest) is not None:
            return False
        # A snapshot that its own prompt will supersede must not evict a useful one.
        return self.has_room((), 1) if saving else bool(self.num_spare(1))

    def _publish(self, sequence: Sequence, position: int, slot: int) -> None:
        digest, prompt_end = self._digest(sequence, position), self._prompt_end(sequence)
        if self.find(digest) is not None:
            return
        saving = self._saving(sequence, position)
        has_next_turn = not (sequence.group.is_pooling or sequence.group.request.is_transient)
        if position > prompt_end and has_next_turn:
            # An output's latest state at a block boundary is kept as it passes, with no copy.
            old = self.find(sequence.latest_snapshot)
            if old is not None and not self._snapshots[old].num_uses:
                self.forget(old)
            if saving is None:
                saving, sequence.latest_snapshot = position - prompt_end, digest
        elif saving is None:
            return
        elif saving and position <= prompt_end and position in (prompt_end, *sequence.branches):
            saving -= self._supersede(sequence, position)
        self.publish(slot, digest)
        self._snapshots[slot] = snapshot = _Snapshot(0, int(position in sequence.branches))
        self._value(snapshot, saving)

    def _supersede(self, sequence: Sequence, end: int) -> int:
        """Let a prompt's earlier snapshots go first. Returns where the last shared one is."""
        size = self._block_size
        # What follows an activation is of no use to the base, so it takes the place of none before.
        first = max((at // size for at in sequence.group.activations if at < end), default=0)
        shared = first * size
        kept = {*sequence.branches, end // self._interval * self._interval}
        for index, digest in enumerate(sequence.hashes()[first : end // size - 1], first + 1):
            if (slot := self.find(digest)) is None:
                continue
            snapshot, position = self._snapshots[slot], index * size
            if snapshot.num_uses >= _SHARED_USES:
                shared = position
            else:
                self._value(snapshot, min(snapshot.saving, position - shared) * (position in kept))
        return shared

    def _value(self, snapshot: _Snapshot, saving: int) -> None:
        weight = min(max(snapshot.num_uses, 1), _MAX_WEIGHT)
        snapshot.saving, snapshot.priority = saving, saving and self._clock + weight * saving

    def _victim(self) -> int:
        slot = min(self._idle, key=lambda slot: self._snapshots[slot].priority)
        self._clock = max(self._clock, self._snapshots[slot].priority)
        return slot

    def _prompt_end(self, sequence: Sequence) -> int:
        length = max(len(sequence.group.request.prompt) - PROMPT_TAIL, 0)
        return length - length % self._block_size

    def _digest(self, sequence: Sequence, position: int) -> bytes:
        return sequence.hashes()[position // self._block_size - 1]
