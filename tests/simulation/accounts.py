"""Blocks and bytes add up, and limits hold. Each figure is worked out afresh."""

from collections import Counter

from multigraft.core.waiting import refs_of
from tests.simulation.model import first_seen


def check_plan(plan, config):
    assert all(0 < count <= sequence.num_pending for sequence, count in plan), "a bad chunk"
    assert sum(count for _, count in plan) <= config.max_rows, "too many rows in a step"
    assert len({sequence for sequence, _ in plan}) == len(plan), "a sequence is in a step twice"
    assert len(plan) <= config.max_num_seqs, "too many sequences in a step"
    if config.max_loras:
        refs = refs_of(sequence.group for sequence, _ in plan)
        assert len(refs) <= config.max_loras, "a step exceeds max_loras"


def check_writes(plan, scheduler, seen):
    """A step's writes of state are as `SequenceInput` says, and spoil no snapshot."""
    if not (pool := scheduler.cache.slots):
        return
    read = Counter(sequence.state for sequence in scheduler.running if sequence.num_computed)
    written = [slot for sequence, _ in plan for _, slot in sequence.state_writes]
    assert len(set(written)) == len(written), "two states go into one slot"
    assert not set(written) & {*read, *pool._hash_of}, "a step writes a slot that is in use"
    for sequence, count in plan:
        positions = [sequence.num_computed, *(position for position, _ in sequence.state_writes)]
        assert positions == sorted(set(positions)), "a step's writes are out of order"
        assert positions[-1] == positions[0] + count, "a step's last state is not written"
        seen["snapshot inside a chunk"] += len(positions) > 2
    seen["snapshot shared"] += max(read.values(), default=0) > 1


def check_blocks(scheduler, config):
    cache, running, size = scheduler.cache, scheduler.running, config.block_size
    for index, window in enumerate(config.windows):
        held = []
        for sequence in running:
            blocks = sequence.blocks[index]
            assert (len(blocks) - 1) * size <= len(sequence.tokens), "blocks are hoarded"
            own = blocks[first_seen(sequence.num_computed, window) // size :]
            reach = window + config.max_rows
            assert not window or (len(own) - 2) * size < reach, "a window holds too many blocks"
            held += own
        _check_pool(cache.tables[index], held, config.cache_size.num_blocks[index])
    if pool := cache.slots:
        held = [sequence.state for sequence in running if sequence.num_computed]
        _check_pool(pool, held, config.cache_size.num_slots)
        assert pool._snapshots.keys() == pool._hash_of.keys(), "a snapshot is half forgotten"


def _check_pool(pool, held, num_blocks):
    holders = {block: held.count(block) for block in held}
    assert holders == pool._holders, "the blocks' counts differ from their holders"
    touched = sorted([*holders, *pool._idle, *pool._empty])
    assert touched == list(range(pool._num_touched)), "a block is lost, or in two places"
    assert len(touched) <= num_blocks, "there are more blocks than the cache has"
    assert len(pool._block_of) == len(pool._hash_of), "the prefix cache's two maps differ"


def check_adapters(store, setup, bytes_per_value, num_live_values):
    """`num_live_values` counts the weights that Python has not freed."""
    num_values = sum(ref.num_values for ref in store._entries)
    assert store.bytes_used == num_values * bytes_per_value, "adapter bytes do not add up"
    assert num_values <= setup.adapter_values, "adapters exceed their budget"
    assert len(store._entries) <= (setup.max_cpu_loras or num_values), "max_cpu_loras is exceeded"
    assert num_live_values <= num_values, "weights are in memory that the store does not count"


def check_at_rest(scheduler, stats):
    assert not (scheduler.running or scheduler.ready or scheduler.waiting), "a request is left"
    assert not (stats.num_running or stats.num_waiting or stats.kv_blocks_used), stats
