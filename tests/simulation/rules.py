"""Stand-ins for a grammar, bad words and a thinking budget, whose masks depend on the past."""

import copy

from tests.simulation.model import NAN, NUM_SAMPLED, RAISES, VOCAB

_MASK_BYTES = (VOCAB + 7) // 8


def _mask(tokens):
    return sum(1 << token for token in tokens).to_bytes(_MASK_BYTES, "little")


# Each allows the tokens on which a step fails, so that a draft with one gets as far as it can.
_MASKS = [_mask([*range(start, NUM_SAMPLED, 3), NAN, RAISES]) for start in range(3)]


class Grammar:
    """Its own matcher. Half of its states force a token."""

    def __init__(self):
        self._state = 0

    def matcher(self):
        return Grammar()

    def fork(self):
        return copy.copy(self)

    def prepare(self):
        return 0.0

    def token_filter(self, banned):
        forced = self.forced_token()
        return ((), _mask([forced])) if forced else (banned, _MASKS[self._state % 3])

    def advance(self, token):
        if token == RAISES:
            raise ValueError("the grammar is too complex")
        self._state = self._state + 1 if self._state % 4 > 1 else self._state + token
        return token == 0

    def forced_token(self):
        return 20 + self._state % 4 if self._state % 4 > 1 else None


class BadWords:
    def token_filter(self, state):
        return tuple(range(state[0] % 2, NUM_SAMPLED, 2)) if state else (), b""

    def advance(self, state, token):
        return (token,)


class ThinkingBudget:
    """The state counts tokens, and the third to the fifth are forced."""

    def start(self, prompt):
        return 0

    def forced_token(self, state):
        return 30 + state if state is not None and state >= 2 else None

    def advance(self, state, token):
        return None if state in (None, 4) else state + 1
