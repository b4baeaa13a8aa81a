"""Plausible bugs of images."""

from tests.simulation.bugs import GROUP, LOOP, PREFIX, SCHEDULER, STEP, Bug
from tests.simulation.draft_bugs import LOOKAHEAD, SPECULATOR

KEYS, SEQUENCE = "core/images/keys.py", "core/images/sequence.py"
ENCODER, SEATS, TASK = "core/images/encoder.py", "core/images/seats.py", "core/images/task.py"
CACHE, QUEUE = "core/images/cache.py", "core/images/queue.py"

IMAGE_BUGS = [
    # What is shared.
    Bug("image: the prefix hash leaves it out", PREFIX, "span_digest(group, span)", "b''"),
    Bug(
        "image: it enters the prefix hash at its last block",
        PREFIX,
        "span.start - span.start % block_size",
        "(span.stop - 1) // block_size * block_size",
    ),
    Bug("image: its key leaves out the tower's deltas", KEYS, "deltas.digest", "0"),
    Bug("image: its key leaves out the strengths", KEYS, "float(strength)", "0"),
    Bug("image: tenants share embeddings", KEYS, "group.request.tenant.name", "0"),
    Bug("image: salts share embeddings", KEYS, "group.request.cache_salt", "0"),
    Bug("image: the cache is not asked", ENCODER, "self.cache.get(key)", "None"),
    Bug("image: NaN is cached", ENCODER, "not np.isfinite(embeddings).all()", "False"),
    Bug(
        "image: a later activation changes it",
        KEYS,
        "group.adapters_at(span.start)",
        "group.adapters",
    ),
    # A step's input.
    Bug("image: a step gets its placeholder", SEQUENCE, "self._config.input_token", "10"),
    Bug(
        "image: a chunk inside it takes its first rows",
        SEQUENCE,
        "embeddings[own]",
        "embeddings[: stop - first]",
    ),
    Bug(
        "image: later tokens keep their cache positions",
        SEQUENCE,
        "shift = self._shifts[passed]",
        "shift = 0",
    ),
    Bug("image: it takes its height in positions", SEQUENCE, "max(span.grid)", "span.grid.height"),
    Bug("image: a last row of it passes for a decode", SCHEDULER, "self.encoder.tasks", "False"),
    # Bidirectional spans.
    Bug("image: the budget splits a span", SEATS, "sequence.num_unsplit(given)", "given"),
    Bug("image: an activation splits a span", GROUP, "self.is_bidirectional", "False"),
    Bug(
        "image: a span joins a chunk that is full",
        SEQUENCE,
        "span.start if span.start > start else span.stop",
        "span.stop",
    ),
    Bug(
        "image: a step past the budget runs in one call",
        STEP,
        "scheduler.num_rows <= scheduler.max_rows",
        "True",
    ),
    # Pieces.
    Bug("image: pieces take nothing from a step", SEATS, "budget.take_work(work)", "pass"),
    Bug(
        "image: its attention is free",
        TASK,
        "config.stages[self.stage].of_patch(self.num_patches)",
        "config.stages[self.stage].fixed",
    ),
    Bug("image: pieces are not joined", TASK, "self.pieces[-1][0] == self.stage", "False"),
    Bug("image: the loop sleeps between pieces", LOOP, "return True", "return bool(plan)"),
    # Memory.
    Bug("image: a sequence that leaves keeps it", SCHEDULER, "self.encoder.free(sequence)", "pass"),
    Bug("image: computed crops are kept", SCHEDULER, "self.encoder.release_computed()", "pass"),
    Bug("image: an abort leaves its read", ENCODER, "task.cancel_read()", "pass"),
    Bug("image: an ended task opens no other", QUEUE, "self._changed[task.tenant] = None", "pass"),
    Bug("image: open tasks have no bound", QUEUE, "len(tasks) < MAX_OPEN", "True"),
    Bug("image: the cache has no bound", CACHE, "self.num_bytes > self._max_bytes", "False"),
    # Drafts.
    Bug("image: its token is drafted", LOOKAHEAD, "token == end.never_drafted", "False"),
    Bug("image: a draft model gets it", SPECULATOR, "not has_images", "True"),
    Bug("image: answers are drafts for another", SEQUENCE, "b''.join(self.image_keys)", "b''"),
]
