"""Drafts under a grammar or a thinking budget: forced tokens, with lookups between them."""

from collections import abc

from multigraft.core.lookahead import Lookahead
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.lookup import Draft, Lookup

_MAX_SURPLUS = 2  # tokens past the best length, each of which wastes a mask


def constrained_draft(
    sequence: Sequence,
    lookup: Lookup,
    search: abc.Callable[[Lookup], object],
    least_chance: float,
    costs: abc.Sequence[float],
) -> Draft:
    """`costs` has the step's cost for each allowed length. `lookup` has searched, and is kept."""
    try:
        ahead = Lookahead(sequence)
    except Exception:  # The step meets this error too, and ends the request.
        return [], []
    chances: list[float] = []
    chance = expected = best_speed = 1.0
    best_length = 0
    while (length := len(chances) + 1) < len(costs) and length <= best_length + _MAX_SURPLUS:
        if (token := ahead.forced_token()) is not None:
            chance *= lookup.expect(token)
        else:
            if chances:
                search(lookup)
            tokens, found = lookup.draft(1, 0.0)
            if not tokens:
                break
            token, chance = tokens[0], chance * found[0]
        if chance < least_chance or not ahead.take(token):
            break
        lookup = lookup if chances else lookup.fork()
        lookup.extend([token])
        chances.append(chance)
        expected += chance
        if expected > best_speed * costs[length]:
            best_speed, best_length = expected / costs[length], length
    return ahead.tokens, chances
