"""Plausible bugs, each as a replacement of one expression or statement in one source file."""

import ast
from typing import NamedTuple


class Bug(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str

    def plant(self, source):
        """Return `source` with this bug. Syntax trees are compared, so layout has no effect."""
        [right], wrong = ast.parse(self.right).body, ast.parse(self.wrong).body
        if all(isinstance(each, ast.Expr) for each in (right, *wrong)):
            right, [wrong] = right.value, [each.value for each in wrong]
        replacer = _Replacer(right, wrong)
        tree = replacer.visit(ast.parse(source))
        if replacer.count != 1:
            raise LookupError(f"{self.path} has {self.right!r} {replacer.count} times, not once")
        return ast.unparse(tree)


class _Replacer(ast.NodeTransformer):
    def __init__(self, old, new):
        self._kind, self._old, self._new, self.count = type(old), ast.dump(old), new, 0

    def visit(self, node):
        if isinstance(node, self._kind) and ast.dump(node) == self._old:
            self.count += 1
            return self._new
        return self.generic_visit(node)


BLOCKS, SCHEDULER, SEQUENCE = "core/blocks.py", "core/scheduler.py", "core/sequence.py"
CACHE, SNAPSHOTS, SIZE = "core/cache.py", "core/snapshots.py", "backends/cache_size.py"
STEP, WAITING, BUDGET = "core/step.py", "core/waiting.py", "core/budget.py"
GROUP, PREFIX = "core/group.py", "core/prefix.py"
LOOP, STORE = "engine/loop.py", "lora/store.py"

BUGS = [
    # The five faults that the engine was built against.
    Bug(
        "preempted adapter: a preempted request loses its adapter",
        SCHEDULER,
        "self.num_preemptions += 1",
        "self.num_preemptions += 1; sequence.group.adapters = ()",
    ),
    Bug(
        "adapter released twice: a finished sample frees the adapter of a running sample",
        WAITING,
        "refs_of(self.admitted)",
        "refs_of(each for each in self.admitted if not each.num_samples_finished)",
    ),
    Bug(
        "LangChain: output is handled for a request that has been forgotten",
        LOOP,
        "self._requests.pop(processor) if processor.ended else self._requests[processor]",
        "self._requests.pop(processor) if processor.is_urgent else self._requests[processor]",
    ),
    Bug(
        "threads: an output goes to the caller who asked last",
        LOOP,
        "active.output_queue.put",
        "[active, *self._requests.values()][-1].output_queue.put",
    ),
    Bug(
        "unloadable adapter: a failed load stops the engine",
        LOOP,
        "self.store.drop(ref)",
        "raise result",
    ),
    Bug(
        "unloadable adapter: the callers that wait for it are not told",
        LOOP,
        "self._scheduler.end(group, type(result)(*result.args))",
        "setattr(group.listener, 'on_end', lambda _: None) or self._scheduler.end(group)",
    ),
    # The cache.
    Bug(
        "the prefix hash leaves out the adapter",
        PREFIX,
        "(blend_digest(adapters), *self._scope)",
        "self._scope",
    ),
    Bug(
        "the prefix hash leaves out a blend's strengths",
        GROUP,
        "repr(parts)",
        "repr([digest for digest, _ in parts])",
    ),
    Bug(
        "a block's hash leaves out the blocks before it",
        PREFIX,
        "hashes[-1] if hashes else self._first",
        "self._first",
    ),
    Bug(
        "an evicted block keeps its hash",
        BLOCKS,
        "del self._block_of[self._hash_of.pop(block)]",
        "pass",
    ),
    Bug(
        "a shared block is freed by the first to leave",
        BLOCKS,
        "self._holders.get(block, 0) + 1",
        "1",
    ),
    Bug(
        "a NaN row's blocks enter the prefix cache",
        STEP,
        "not output.finite",
        "not (output.finite or scheduler.cache.advance(sequence, count))",
    ),
    Bug(
        "the block for running ahead comes with several more",
        SCHEDULER,
        "self.cache.grow(sequence, sequence.capacity + 1)",
        "self.cache.grow(sequence, sequence.capacity + 9)",
    ),
    Bug(
        "a recomputed block displaces a copy and leaves its hash",
        BLOCKS,
        "self.forget(old)",
        "pass",
    ),
    # Windows.
    Bug(
        "the window lets a block go one token early",
        CACHE,
        "position + 1 - self.window",
        "position + 2 - self.window",
    ),
    Bug(
        "blocks behind the window are released twice",
        CACHE,
        "table.release(self._held(index, sequence), is_transient)",
        "table.release(sequence.blocks[index], is_transient)",
    ),
    Bug(
        "blocks behind the window are kept",
        CACHE,
        "table.release(unseen, sequence.group.request.is_transient)",
        "pass",
    ),
    Bug(
        "a windowed table takes the whole prompt at once",
        CACHE,
        "min(whole, self.first(position) + self._max_held)",
        "whole",
    ),
    Bug(
        "a window that straddles blocks lacks one",
        SIZE,
        "math.ceil((window + num_rows - 2) / block_size) + 1",
        "math.ceil((window + num_rows - 1) / block_size)",
    ),
    Bug(
        "a hit ignores the windowed tables",
        CACHE,
        "count = first + len(table.cached_prefix(hashes[first:count]))",
        "pass",
    ),
    Bug(
        "a hit that one table shortens is not checked again",
        CACHE,
        "count = usable",
        "count = usable; break",
    ),
    Bug(
        "a sequence grows only when every table is full",
        CACHE,
        "min(map(len, sequence.blocks), default=sys.maxsize)",
        "max(map(len, sequence.blocks), default=sys.maxsize)",
    ),
    # Recurrent state.
    Bug(
        "a hit needs no snapshot",
        CACHE,
        "self.slots and self.slots.find(hashes[count - 1]) is None",
        "False",
    ),
    Bug(
        "a snapshot has the hash of the block before",
        SNAPSHOTS,
        "position // self._block_size - 1",
        "max(position // self._block_size - 2, 0)",
    ),
    Bug(
        "a state inside a block becomes a snapshot",
        SNAPSHOTS,
        "if position % self._block_size == 0: self._publish(sequence, position, slot)",
        "if position >= self._block_size: self._publish(sequence, position, slot)",
    ),
    Bug("a snapshot is read without being held", SNAPSHOTS, "self.acquire([slot], 0)", "[slot]"),
    Bug(
        "a step updates the state in place",
        SNAPSHOTS,
        "(sequence.num_computed + count, self._take())",
        "(sequence.num_computed + count, self.acquire([sequence.state], 0)[0] "
        "if sequence.num_computed else self._take())",
    ),
    Bug(
        "a sequence goes on from the first state that its step wrote",
        SNAPSHOTS,
        "slots.pop()",
        "slots.pop(0)",
    ),
    Bug("a step's snapshots come in falling order", SNAPSHOTS, "reversed(writes)", "writes"),
    Bug(
        "a failed step keeps the slots that it wrote",
        SNAPSHOTS,
        "[sequence.state, *(slot for _, slot in sequence.state_writes)]",
        "[sequence.state]",
    ),
    Bug(
        "a preempted sequence keeps the number of its slot",
        CACHE,
        "sequence.state, sequence.state_writes = NO_SLOT, ()",
        "sequence.state_writes = ()",
    ),
    Bug("a snapshot is taken when no slot is free", SNAPSHOTS, "self.has_room((), 1)", "True"),
    Bug(
        "each running sequence counts one slot",
        SCHEDULER,
        "self._max_running = config.cache_size.max_running(_UNLIMITED)",
        "self._max_running = config.cache_size.num_slots or _UNLIMITED",
    ),
    # Steps.
    Bug(
        "a request ends twice",
        SCHEDULER,
        "group.ended, call = True, group.call",
        "call = group.call",
    ),
    Bug("a failed step fails a bystander", STEP, "len(plan) == 1", "len(plan) <= 2"),
    Bug(
        "a random number depends on the order of arrival",
        SEQUENCE,
        "self.group.request.seed",
        "self.group.request.seed + self.group.number",
    ),
    Bug("decoding rows are not counted", SCHEDULER, "budget.take_decodes(running)", "True"),
    Bug(
        "an abort leaves a preempted sequence behind",
        SCHEDULER,
        "call.preempted = others",
        "pass",
    ),
    Bug("a caller is not woken", LOOP, "wake(output_queues)", "wake(list(output_queues)[:1])"),
    Bug(
        "a stream's tokens are held to its end",
        LOOP,
        "self._is_read(each)",
        "False",
    ),
    Bug("a lost device leaves callers waiting", LOOP, "not processor.ended", "False"),
    # Adapters.
    Bug("an adapter in use is evicted", STORE, "ref not in pinned", "True"),
    Bug(
        "an adapter is evicted while it loads",
        STORE,
        "resident and ref not in pinned and ref not in refs",
        "ref not in pinned and ref not in refs",
    ),
    Bug("an unload drops an adapter in use", STORE, "self.retired - wanted", "set(self.retired)"),
    Bug("a retired adapter outlives its last user", LOOP, "del users[ref]", "pass"),
    Bug(
        "a failed load keeps its bytes",
        LOOP,
        "self.store.drop(ref)",
        "del self.store._entries[ref]",
    ),
    Bug("an ended request keeps its weights", SCHEDULER, "self.adapters.discard(group)", "pass"),
]
