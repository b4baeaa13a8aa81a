"""Blocks and bytes add up, and limits hold. Each figure is worked out afresh."""

from collections import Counter

from multigraft.core.waiting import refs_of
from tests.simulation.model import first_seen


def check_plan(plan, config):
    assert all(0 < count <= sequence.num_pending for sequence, count in plan), "a bad chunk"
    num_rows = sum(count + len(sequence.draft) for sequence, count in plan)
    spans = {each: _unsplit_rows(each, count, config) for each, count in plan}
    assert num_rows - max(spans.values(), default=0) <= config.max_rows, "too many rows in a step"
    for sequence, count in plan:
        end, request = sequence.num_computed + count + len(sequence.draft), sequence.group.request
        assert end < len(request.prompt) + (request.max_tokens or 1), "a draft passes max_tokens"
        assert end <= sequence.capacity, "a step passes its blocks"
    assert len({sequence for sequence, _ in plan}) == len(plan), "a sequence is in a step twice"
    most = config.max_chunk or config.max_rows
    assert all(count <= max(most, spans[each]) for each, count in plan), "max_chunk is exceeded"
    assert len(plan) <= config.max_num_seqs, "too many sequences in a step"
    if config.max_loras:
        refs = refs_of(sequence.group for sequence, _ in plan)
        assert len(refs) <= config.max_loras, "a step exceeds max_loras"


def _unsplit_rows(sequence, count, config):
    """Those of a bidirectional span that ends a chunk, which may pass the limits."""
    spans = sequence.group.request.images if config.images.is_bidirectional else ()
    return sum(span.grid.size for span in spans if span.stop == sequence.num_computed + count)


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
        end = positions[0] + count + len(sequence.draft)
        assert positions[-1] == end, "a step's last state is not written"
        seen["snapshot inside a chunk"] += len(positions) > 2 and not sequence.draft
    seen["snapshot shared"] += max(read.values(), default=0) > 1


def check_published(sequence, values, cache, device):
    """What the prefix cache offers under a sequence's hashes is what its solo run computes."""
    size = cache._block_size
    for index, digest in enumerate(sequence.hashes()):
        right = values[index * size : (index + 1) * size]
        for number, table in enumerate(cache.tables):
            if (block := table.find(digest)) is not None:
                assert device.block(number, block) == right, "a wrong block is published"
        if cache.slots and (slot := cache.slots.find(digest)) is not None:
            assert device.state(slot) == right[-1], "a wrong state is published"


def check_blocks(scheduler, config):
    for sequence in scheduler.running:
        assert not (sequence.draft or sequence.draft_specs), "a draft outlives its step"
        request = sequence.group.request
        # Only a request that samples may have a place for a next token.
        most = (len(sequence.tokens) - (not request.max_tokens)) // config.block_size + 1
        assert all(len(blocks) <= most for blocks in sequence.blocks), "blocks are hoarded"
    check_pools(scheduler.cache, scheduler.running, config)


def check_owners(plan, owners, config):
    """No sequence reads a block or a slot that another tenant wrote. `owners` has the writers."""
    size = config.block_size
    for sequence, count in plan:
        tenant, start = sequence.group.request.tenant.name, sequence.num_computed
        assert not start or owners.get(sequence.state, tenant) == tenant, "tenants share a state"
        for index, blocks in enumerate(sequence.blocks):
            for block in blocks[first_seen(start, config.windows[index]) // size : start // size]:
                assert owners[index, block] == tenant, "tenants share a block"
            stop = (start + count + len(sequence.draft) - 1) // size + 1
            owners.update(((index, block), tenant) for block in blocks[start // size : stop])
        owners.update((slot, tenant) for _, slot in sequence.state_writes)


def check_pools(cache, running, config):
    size = config.block_size
    for index, window in enumerate(config.windows):
        held = []
        for sequence in running:
            own = sequence.blocks[index][first_seen(sequence.num_computed, window) // size :]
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
    assert pool._transient.keys() <= pool._idle.keys(), "a block in use would be evicted"
    assert len(pool._block_of) == len(pool._hash_of), "the prefix cache's two maps differ"


def check_adapters(store, setup, devices):
    """Each device has a copy of each adapter, and counts the weights that Python has not freed."""
    bytes_per_value = sum(device.bytes_per_value for device in devices)
    num_live_values = max(device.num_live_values for device in devices)
    num_values = sum(ref.num_values for ref in store._entries)
    assert store.bytes_used == num_values * bytes_per_value, "adapter bytes do not add up"
    assert num_values <= setup.adapter_values, "adapters exceed their budget"
    assert len(store._entries) <= (setup.max_cpu_loras or num_values), "max_cpu_loras is exceeded"
    assert num_live_values <= num_values, "weights are in memory that the store does not count"


def check_at_rest(scheduler, stats):
    assert not (scheduler.running or scheduler.num_waiting or scheduler.policy.calls), (
        "a request is left"
    )
    assert not (stats.num_running or stats.num_waiting or stats.kv_blocks_used), stats


def check_speculator_at_rest(speculator):
    assert not (speculator._lookups or speculator._drafted), "the speculator keeps a sequence"
    assert not (speculator.planner and speculator.planner._progress), "the planner keeps one"
    scopes = speculator.scopes
    num_bytes = sum(scope.num_bytes for scope in scopes._scopes.values())
    assert scopes.num_bytes == num_bytes, "the bytes of earlier answers do not add up"
