"""Follow a draft through a sample's rules, and leave the sample as it is."""

from multigraft.backends.interface import SampleSpec
from multigraft.core.sequence import Sequence


class Lookahead:
    """A copy of the sequence takes the draft, so each spec comes from the code of a plain step.

    If the sample's own next token has no spec, making one raises what its step will raise.
    """

    def __init__(self, sequence: Sequence) -> None:
        self.tokens: list[int] = []
        self.specs = [sequence.sample_spec()]  # for the next token, and after each of `tokens`
        self._end: Sequence | None = sequence  # from the first token on, a copy

    def take(self, token: int) -> bool:
        """Add a token, unless the masks forbid it. One that ends the sample also ends the draft."""
        end, spec = self._end, self.specs[-1]
        if end is None or token == end.never_drafted or not _allows(spec, token):
            return False
        try:
            if not self.tokens:
                self._end = end = end.fork()
            elif spec.history:  # The last spec keeps the old array.
                end.tokens = end.tokens[:]
            if end.append(token) is None:
                self.specs.append(end.sample_spec())
                self.tokens.append(token)
                return True
        except Exception:  # The sample may never come this way, and fails then if it does.
            pass
        self._end = None
        return False

    def forced_token(self) -> int | None:
        """What a grammar or a thinking budget leaves no choice about, after `tokens`."""
        return self._end.forced_token() if self._end else None


def _allows(spec: SampleSpec, token: int) -> bool:
    if not 0 <= token < spec.vocab_size or token in spec.banned:
        return False
    return not spec.allowed or bool(spec.allowed[token // 8] >> token % 8 & 1)
