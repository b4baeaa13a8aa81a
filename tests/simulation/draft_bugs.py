"""Plausible bugs of speculation."""

from tests.simulation.bugs import CACHE, SCHEDULER, SEQUENCE, SNAPSHOTS, STEP, Bug

DRAFTS, LOOKAHEAD = "core/drafts.py", "core/lookahead.py"
SPECULATOR, MODEL = "core/speculation/speculator.py", "core/speculation/draft_model.py"

DRAFT_BUGS = [
    # Verification.
    Bug("tokens after a rejected one are kept", STEP, "token != draft[num_accepted]", "False"),
    Bug(
        "a draft goes on past a stop string",
        STEP,
        "is_over or num_accepted == len(draft) or token != draft[num_accepted]",
        "num_accepted == len(draft) or token != draft[num_accepted]",
    ),
    Bug(
        "accepted tokens get the first one's logprobs",
        STEP,
        "output.scores[num_accepted]",
        "output.scores[0]",
    ),
    Bug(
        "a drafted token that makes a step raise fails the request",
        STEP,
        "len(plan) == 1 and not plan[0][0].draft",
        "len(plan) == 1",
    ),
    Bug(
        "a drafted row that is NaN fails the request",
        STEP,
        "spoiled.append((sequence, count))",
        "_commit(scheduler, sequence, count, output)",
    ),
    Bug(
        "drafted positions are sampled with the first one's spec",
        LOOKAHEAD,
        "end.sample_spec()",
        "end.sample_spec() and spec",
    ),
    Bug("penalties see later drafted tokens", LOOKAHEAD, "end.tokens = end.tokens[:]", "pass"),
    Bug(
        "a draft advances the sample's own grammar",
        SEQUENCE,
        "self._matcher and self._matcher.fork()",
        "self._matcher",
    ),
    Bug(
        "a draft's rows are not counted",
        DRAFTS,
        "budget.take_chunk(len(sequence.tokens), count)",
        "pass",
    ),
    Bug(
        "a draft is verified before the prompt is scored",
        SEQUENCE,
        "self.group.is_scoring",
        "False",
    ),
    # The cache.
    Bug(
        "a rejected token counts as computed",
        CACHE,
        "len(sequence.tokens) - 1",
        "min(len(sequence.tokens), sequence.num_computed + len(sequence.draft) + 1)",
    ),
    Bug(
        "a draft's blocks are kept",
        CACHE,
        "count = math.ceil(length / self._block_size)",
        "return",
    ),
    Bug("a draft's blocks are lost", CACHE, "table.release(blocks[count:])", "pass"),
    Bug(
        "a draft is longer than its blocks",
        CACHE,
        "min(num_tokens, sequence.capacity - length)",
        "num_tokens",
    ),
    Bug(
        "a sequence goes on from a state that was not written",
        CACHE,
        "end = self.slots.cut_writes(sequence, end)",
        "end = end if self.slots.cut_writes(sequence, end) > sequence.num_computed else 0",
    ),
    Bug(
        "the states of rejected tokens keep their slots",
        SNAPSHOTS,
        "self.release([slot for position, slot in writes if position > end])",
        "pass",
    ),
    Bug(
        "a step without its draft still writes the draft's states",
        CACHE,
        "self.slots.withdraw_draft(sequence)",
        "pass",
    ),
    # Speculators.
    Bug(
        "a preempted sequence is not freed by the speculator",
        SCHEDULER,
        "self.drafts.free(sequence, finished)",
        "finished and self.drafts.free(sequence, finished)",
    ),
    Bug(
        "an aborted answer is kept for drafts",
        SPECULATOR,
        "finished and self._shares_answers and _fits(sequence)",
        "self._shares_answers and _fits(sequence)",
    ),
    Bug(
        "earlier answers are shared by all scopes",
        "core/speculation/scopes.py",
        "self._scopes.get(key)",
        "next(reversed(self._scopes.values()), None)",
    ),
    Bug(
        "a lookup outlives its sequence",
        SPECULATOR,
        "self._lookups.pop(sequence, None)",
        "self._lookups.get(sequence)",
    ),
    Bug(
        "the draft model counts a drafted token that it never computed",
        MODEL,
        "min(num_accepted, own.num_fed, own.num_pending - 1)",
        "min(num_accepted, own.num_pending - 1)",
    ),
    Bug("the draft model keeps a sequence's blocks", MODEL, "self.cache.free(own)", "pass"),
    Bug("the draft model keeps a draft's slots", MODEL, "slots.release(own.slots)", "pass"),
]
