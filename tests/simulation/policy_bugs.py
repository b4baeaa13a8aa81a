"""Plausible bugs of the scheduling policy."""

from tests.simulation.bugs import BUDGET, PREFIX, SCHEDULER, WAITING, Bug

POLICY = "core/policy.py"
_SCOPE = "(group.request.cache_salt, group.request.tenant.name, private)"

POLICY_BUGS = [
    # Newcomers.
    Bug(
        "a newcomer waits for a running call to end",
        POLICY,
        "self._num_seats + (0 if is_crowded else MAX_UNSEATED)",
        "self._num_seats",
    ),
    Bug("newcomers never go first", POLICY, "last_steps[0] < step.number - 1", "False"),
    Bug(
        "the latest newcomer goes first",
        POLICY,
        "islice(self.new, MAX_UNSEATED)",
        "reversed([*islice(self.new, MAX_UNSEATED)])",
    ),
    Bug(
        "a newcomer waits for a less urgent request's prefix",
        "core/admission.py",
        "theirs.priority <= call.priority",
        "True",
    ),
    Bug("newcomers always go first", POLICY, "last_steps[0] < step.number - 1", "True"),
    Bug(
        "the lanes have a fixed order",
        POLICY,
        "sorted(range(len(lanes)), key=last_steps.__getitem__)",
        "range(len(lanes))",
    ),
    Bug(
        "a victim's shared blocks count as freed",
        "core/blocks.py",
        "released[e] == self._holders[e] and e not in kept",
        "e not in kept",
    ),
    # Shares.
    Bug("weights are ignored", POLICY, "work / self.weight", "work"),
    Bug("a tenant pays by the chunk", POLICY, "work / self.weight", "bool(work) / self.weight"),
    Bug(
        "a tenant that is ahead gets nothing", POLICY, "share.last_step < step.number - 1", "False"
    ),
    Bug("a call's work is not counted", POLICY, "call.work += work", "pass"),
    Bug(
        "each prompt counts as a call",
        POLICY,
        "(caller, name, request.priority)",
        "(caller, name, request.priority, number)",
    ),
    Bug(
        "a late call is ahead of the others",
        POLICY,
        "(None, self._clock)",
        "(None, 2 * self._clock)",
    ),
    Bug("the clock passes calls without a seat", POLICY, "unseated.append(turn)", "pass"),
    Bug(
        "a lane's turn counts when it only adds to a newcomer's chunk",
        POLICY,
        "step.seats.num_free < num_free",
        "True",
    ),
    Bug("a call without a seat loses its place", POLICY, "self._served.clear()", "pass"),
    # Priority.
    Bug("priority is reversed", POLICY, "sorted(self.queues)", "sorted(self.queues, reverse=True)"),
    Bug(
        "priority counts across tenants",
        POLICY,
        "self.work += work / self.weight",
        "self.work += work / self.weight * 2.0**priority",
    ),
    # Seats.
    Bug("max_num_seqs is not a limit on a step", BUDGET, "self.num_free -= 1", "pass"),
    Bug("max_loras is not a limit on a step", BUDGET, "self._refs = refs", "pass"),
    Bug(
        "a blend counts as one adapter in a step of decodes",
        SCHEDULER,
        "refs_of(e.group for e in running)",
        "{e.group.refs for e in running}",
    ),
    Bug("max_chunk is ignored", SCHEDULER, "config.max_chunk or _UNLIMITED", "_UNLIMITED"),
    Bug(
        "a sequence that yields its seat is preempted",
        SCHEDULER,
        "self._admission.begin_step()",
        "[*map(self._preempt, self.running[self.num_seats :]), self._admission.begin_step()]",
    ),
    Bug("the oldest is preempted", POLICY, "running[1:]", "running"),
    Bug(
        "a preempted call never starts again",
        SCHEDULER,
        "self._admission.losers.clear()",
        "pass",
    ),
    # Overtaking.
    Bug("overtaking has no bound", WAITING, "deadline > self._num_taken", "True"),
    Bug(
        "a refusal renews the bound on overtaking",
        WAITING,
        "self._deadlines.setdefault(group, self._num_taken + MAX_OVERTAKES)",
        "self._deadlines.update({group: self._num_taken + MAX_OVERTAKES})",
    ),
    Bug(
        "an overdue request holds back earlier ones, which have its memory",
        WAITING,
        "number < group.number",
        "number != group.number",
    ),
    Bug(
        "other tenants overtake without bound",
        WAITING,
        "all(each.group.call.tenant != name for each in running)",
        "False",
    ),
    Bug(
        "a busy tenant's overdue request holds up other tenants",
        WAITING,
        "all(each.group.call.tenant != name for each in running)",
        "True",
    ),
    # What tenants share.
    Bug(
        "the prefix hash leaves out the tenant",
        PREFIX,
        _SCOPE,
        "(group.request.cache_salt, private)",
    ),
    Bug(
        "the prefix hash leaves out the tenant of a short prompt, whose answer is then a draft",
        PREFIX,
        "group.request.tenant.name",
        "group.request.tenant.name * (len(group.request.prompt) > block_size)",
    ),
]
