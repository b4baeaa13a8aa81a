"""The token budget of one step, for chunked prefill."""

import math

_LEAST_PROMPT_SHARE = 0.25  # however many sequences decode, so that prompts always advance
# A step reads all the weights that it needs however few its rows, so a prompt's short rest is slow.
_FINISHING_SLACK = 1.125


class TokenBudget:
    """Counts work in tokens at position zero. A later token costs more, for its attention."""

    def __init__(self, max_rows: int, break_even_context: float) -> None:
        self._rows_left = self._max_rows = max_rows
        self._work_left = float(max_rows)
        self._reserve = _LEAST_PROMPT_SHARE * max_rows
        self._context = break_even_context

    @property
    def has_room(self) -> bool:
        return self._rows_left > 0 and self._work_left > 0

    @property
    def num_rows(self) -> int:
        return self._max_rows - self._rows_left

    @property
    def spare_rows(self) -> int:
        return min(self._rows_left, int(self._work_left))

    def take_token(self, position: int) -> None:
        """Count one decode token. A decode never waits for the budget."""
        self._rows_left -= 1
        self._work_left = max(self._work_left - 1 - position / self._context, self._reserve)

    def affordable(self, position: int, num_tokens: int) -> int:
        """How many of these tokens fit, which is at least one while `has_room`."""
        # n tokens cost n * (1 + (position + n / 2) / context).
        reach = self._context + position
        affordable = math.sqrt(reach**2 + 2 * self._context * self._work_left) - reach
        if num_tokens <= min(_FINISHING_SLACK * affordable, self._rows_left):
            affordable = num_tokens
        return min(num_tokens, self._rows_left, math.ceil(affordable) or 1)

    def take_chunk(self, position: int, num_tokens: int) -> int:
        """Count the tokens that are `affordable`, and return their number."""
        count = self.affordable(position, num_tokens)
        self._rows_left -= count
        self._work_left -= count * (self._context + position + count / 2) / self._context
        return count
