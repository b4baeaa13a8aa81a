"""How much memory the outputs of a pooling request take. That is known before it starts."""

from typing import cast

from multigraft.engine.engine import Engine
from multigraft.engine.inputs import ProcessedRequest
from multigraft.engine.pooling.rules import MAX_POOLED_VALUES, PoolingRules
from multigraft.errors import InvalidRequestError
from multigraft.server.capacity.footprint import WRITING_BYTES, Footprint
from multigraft.server.http.body_limits import Body
from multigraft.server.pooling.builders import PoolingBuilder

_OUTPUT_BYTES = 2 << 10
_VALUE_BYTES, _JSON_BYTES = 4, 24
_SUM_BYTES = 8  # for each hidden value of a running prompt


class PoolingFootprint(Footprint):
    _builder: PoolingBuilder

    def __init__(
        self, builder: PoolingBuilder, body: Body, engine: Engine, is_held_whole: bool
    ) -> None:
        """A replica and a batch job hold a response's JSON whole, and a server sends its pieces."""
        super().__init__(builder, body, engine)
        self._is_held_whole = is_held_whole
        self._num_values = 0
        self._sizes: dict[str, int] = {}  # A prompt comes again if its adapter is rewritten.

    def add_prompt(self, processed: ProcessedRequest) -> None:
        super().add_prompt(processed)
        rules = cast("PoolingRules", processed.pooling)
        size = rules.width * (len(processed.request.prompt) if rules.method == "ALL" else 1)
        self._num_values += size - self._sizes.get(processed.raw.request_id, 0)
        self._sizes[processed.raw.request_id] = size
        if self._num_values > MAX_POOLED_VALUES:
            raise InvalidRequestError(
                f"the prompts give over {MAX_POOLED_VALUES:,} values, the most that a request may "
                "have; split it"
            )

    def reserve_outputs(self) -> None:
        count, engine = len(self._builder.prompts), self._engine
        num_running = min(count, engine.config.max_num_seqs)
        held = count * _OUTPUT_BYTES + self._num_values * _VALUE_BYTES
        # A chunk's rows exist twice while they are stored, and a chunk may be a whole prompt.
        held += max(self._sizes.values()) * _VALUE_BYTES
        held += num_running * engine.model.spec.hidden_size * _SUM_BYTES
        written = count * _OUTPUT_BYTES
        written += self._num_values * _JSON_BYTES if self._builder.writes_outputs else 0
        held += written if self._is_held_whole else min(written, WRITING_BYTES)
        self._reserve(num_running, outputs=held)
