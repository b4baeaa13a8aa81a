"""Plausible bugs of hidden states, of targets and of activated LoRA."""

from tests.simulation.bugs import BLOCKS, BUDGET, GROUP, PREFIX, SCHEDULER, SEQUENCE, STEP, Bug
from tests.simulation.draft_bugs import DRAFTS, MODEL

PROMPT_BUGS = [
    # Hidden states.
    Bug(
        "pooling: a preempted request gives its rows again",
        STEP,
        "group.next_hidden = sequence.num_computed",
        "pass",
    ),
    Bug(
        "pooling: a cache hit skips rows that are wanted",
        SEQUENCE,
        "return group.next_hidden",
        "return len(self.tokens) - 1",
    ),
    Bug(
        "pooling: a chunk gives the rows before the first that is wanted",
        SEQUENCE,
        "max(end - max(start, group.next_hidden), 0)",
        "num_tokens * (end > group.next_hidden)",
    ),
    Bug(
        "pooling: a request takes a block for a next token",
        SCHEDULER,
        "sequence.group.request.max_tokens",
        "True",
    ),
    Bug(
        "pooling: a text is kept as an answer", DRAFTS, "sequence.group.request.max_tokens", "True"
    ),
    # Targets and transient blocks.
    Bug(
        "targets: a chunk before the first takes some",
        GROUP,
        "max(end - first, 0)",
        "end - first",
    ),
    Bug(
        "targets: a preempted request scores them again",
        SCHEDULER,
        "self.num_preemptions += 1",
        "self.num_preemptions += 1; (g := sequence.group).request.targets and g.__post_init__()",
    ),
    Bug(
        "transient: a block that is not cached waits to be evicted",
        BLOCKS,
        "del self._holders[block]",
        "del self._holders[block]; is_transient and self._transient.setdefault(block)",
    ),
    # Activated LoRA.
    Bug("activation: a chunk passes it", BUDGET, "sequence.num_ready", "num_pending"),
    Bug("activation: it comes a token late", GROUP, "start <= position", "start < position"),
    Bug("activation: a block's hash leaves it out", PREFIX, "data += changes[start]", "pass"),
    Bug("activation: the hash leaves out its position", PREFIX, "at.to_bytes(4)", "b''"),
    Bug(
        "activation: the hash leaves out its adapter",
        PREFIX,
        "self._scoped(group.adapters_at(at))",
        "b''",
    ),
    Bug(
        "activation: earlier blocks have the adapter's hashes",
        PREFIX,
        "self._first = self._scoped(group.adapters_at(0))",
        "pass",
    ),
    Bug("activation: the draft model's chunk passes it", MODEL, "own.num_ready", "own.num_pending"),
]
