"""Drives a back end, and compares what it gives with the interpreter."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.interface import NO_SLOT, ImageRows, SequenceInput
from multigraft.model.cache import cache_layout
from multigraft.model.ops import Angles
from multigraft.model.vision.tower import stages
from tests.backends.interpreter import encode, forward
from tests.backends.programs import LLAMA, MAX_POSITIONS, random_weight


class Target(NamedTuple):
    """A back end at one precision."""

    build: Callable  # (program, read, config, max_model_len) -> Backend
    dtype: str
    rounds_activations: bool


@dataclass(frozen=True)
class Sequence:
    """The part of a sequence that one step runs: `sequence[start:stop]`."""

    tokens: list
    blocks: list  # a table for each window
    adapters: tuple = ()  # (deltas by module, strength)
    start: int = 0
    slots: dict = field(default_factory=dict)  # of recurrent state, by position
    images: tuple = ()  # (position, embeddings)
    rotary: np.ndarray | None = None  # (3, tokens) under M-RoPE

    def __getitem__(self, span):
        return replace(self, tokens=self.tokens[: span.stop], start=span.start or 0)

    def rotary_positions(self):
        """Tokens that were added go on from the last position."""
        later = self.rotary[:, -1:] + np.arange(1, len(self.tokens) + 1, dtype=np.int32)
        return np.hstack([self.rotary, later])[:, : len(self.tokens)]

    def image_rows(self, start):
        """Those from that position on."""
        cut = (
            (max(first - start, 0), rows[max(start - first, 0) : max(len(self.tokens) - first, 0)])
            for first, rows in self.images
        )
        return [ImageRows(first, rows) for first, rows in cut if len(rows)]


class Rig:
    def __init__(self, target, program, given=None, **options):
        """`given` holds weights by name. The others are random."""
        self.target, self.program, self.given = target, program, given or {}
        defaults = {
            "dtype": target.dtype,
            "num_threads": 2,
            "block_size": 16,
            "kv_cache_memory_bytes": 2**24,
            "max_num_batched_tokens": MAX_POSITIONS,
            "logprobs_mode": "raw_logits",
        }
        config = EngineConfig(**defaults | options)
        self.backend = target.build(program, self.read, config, MAX_POSITIONS)
        self.width = program[-1].dst.width
        self._rng = np.random.default_rng(0)
        rng, size = np.random.default_rng(1), self.backend.cache_size
        self._free_blocks = [rng.permutation(min(n, 400)).tolist() for n in size.num_blocks]
        self._free_slots = rng.permutation(min(size.num_slots, 400)).tolist()
        self._has_state = cache_layout(program).state_values > 0
        self._prepared = {}

    def sequence(self, tokens, *adapters):
        """A sequence in scattered blocks, from its tokens or from a length.

        An adapter is its deltas by module, or those and a strength.
        """
        if isinstance(tokens, int):
            # Token 0 is left for tests to poison.
            tokens = self._rng.integers(1, self.program[0].tokens.shape[0], tokens).tolist()
        starts = range(0, len(tokens), self.backend.block_size)
        blocks = [[free.pop() for _ in starts] for free in self._free_blocks]
        pairs = tuple((item, 1.0) if isinstance(item, dict) else item for item in adapters)
        return Sequence(tokens, blocks, pairs)

    def illustrated(self, parts, *adapters):
        """Each part is a number of text tokens, or the (height, width) of an image."""
        images, columns, position = [], [], 0
        for part in parts:
            if isinstance(part, int):
                columns.append(position + np.tile(np.arange(part), (3, 1)))
            else:
                rows = self._rng.standard_normal((np.prod(part), self.program[0].dst.width))
                images.append((sum(each.shape[1] for each in columns), np.float32(rows)))
                columns.append(position + np.indices((1, *part)).reshape(3, -1))
            position = columns[-1].max() + 1
        rotary = np.int32(np.hstack(columns))
        has_mrope = any(isinstance(op, Angles) and op.rotary.axes for op in self.program)
        sequence = self.sequence(rotary.shape[1], *adapters)
        return replace(sequence, images=tuple(images), rotary=rotary if has_mrope else None)

    def slot(self):
        """A state slot that nothing else uses."""
        return self._free_slots.pop()

    def seq_input(self, sequence, **fields):
        """It keeps the state at its start and at its end, and gives up the sequence's others."""
        for modules, _ in sequence.adapters:
            if id(modules) not in self._prepared:
                self._prepared[id(modules)] = modules, self.backend.prepare_adapter(modules)
        adapters = [(self._prepared[id(m)][1], strength) for m, strength in sequence.adapters]
        tokens = sequence.tokens[sequence.start :]
        result = SequenceInput(tokens, sequence.start, sequence.blocks, adapters)
        result = result._replace(images=sequence.image_rows(sequence.start))
        if sequence.rotary is not None:
            own = sequence.rotary_positions()[:, sequence.start :].copy()
            shift = int(own[0, 0]) - sequence.start
            result = result._replace(rotary_positions=own if result.images else shift)
        if self._has_state:
            slots, end = sequence.slots, len(sequence.tokens)
            self._free_slots += [slots.pop(at) for at in [*slots] if at != sequence.start]
            slots[end] = self.slot()
            state = slots[sequence.start] if sequence.start else NO_SLOT
            result = result._replace(state=state, state_writes=[(end, slots[end])])
        return result._replace(**fields)

    def scoring(self, sequence, num_rows=None):
        """An input that asks for all the logits of its last rows, by default of every row."""
        targets = [0] * len(sequence.tokens[sequence.start :][:num_rows])
        return self.seq_input(sequence, targets=targets, num_target_logprobs=self.width)

    def logits_of(self, output, width=0):
        assert output.finite
        logits = np.full((len(output.scores), width or self.width), np.nan)
        for row, scores in zip(logits, output.scores, strict=True):
            row[np.asarray(scores.top_tokens)] = scores.top_values
        return logits

    def logits(self, *sequences):
        outputs = self.backend.run([self.scoring(sequence) for sequence in sequences])
        return [self.logits_of(output) for output in outputs]

    def expected(self, sequence, vocab_size=0, hidden=False):
        read, adapters = self.as_stored(sequence.adapters)
        given = sequence.tokens, adapters, self._stored, vocab_size, hidden
        images = sequence.image_rows(0)
        rotary = 0 if sequence.rotary is None else sequence.rotary_positions()
        logits = forward(self.program, read, *given, images=images, rotary_positions=rotary)
        return logits[sequence.start :]

    def as_stored(self, adapters):
        """What reads the weights, and the adapters, as the back end rounds them."""

        def read(weight):
            values = self.read(weight)
            return self._stored(values) if values.ndim == 2 else values

        def stored(modules):
            return {name: stored_change(change) for name, change in modules.items()}

        def stored_change(change):
            if change.a is not None:
                change = change._replace(a=self._stored(change.a), b=self._stored(change.b))
            if change.rows is not None:
                rows = change.rows._replace(values=self._stored(change.rows.values))
                change = change._replace(rows=rows)
            return change

        return read, [(stored(modules), strength) for modules, strength in adapters]

    def check(self, *sequences, tolerance):
        """Run one step, and compare every logit of every row."""
        for sequence, logits in zip(sequences, self.logits(*sequences), strict=True):
            assert_close(logits, self.expected(sequence), tolerance)

    def check_hidden(self, output, sequence, count, tolerance):
        """Compare an output with the hidden states of the sequence's last rows."""
        assert output.finite and output.hidden.dtype == np.float32
        assert not (len(output.tokens) or len(output.scores))
        assert_close(output.hidden, self.expected(sequence, hidden=True)[-count:], tolerance)

    def read(self, weight):
        values = self.given[weight.name] if weight.name in self.given else random_weight(weight)
        return values[weight.rows] if weight.rows else values

    def _stored(self, values):
        if self.target.dtype == "float32":
            return values
        half = np.float16 if self.target.dtype == "float16" else bfloat16
        return values.astype(half).astype(np.float64)


class TowerRig:
    def __init__(self, target, tower, given=None, **options):
        self.tower, self.decoder = tower, Rig(target, LLAMA, **options)
        self.decoder.given |= given or {}  # only now, since the two have modules of one name
        self.backend = self.decoder.backend.load_tower(tower, self.decoder.read)

    def start(self, crop, adapters=()):
        """`adapters` are (deltas by module, strength)."""
        prepared = [(self.backend.prepare_adapter(each), strength) for each, strength in adapters]
        return self.backend.start(crop, prepared)

    def pieces(self, crop, sizes=()):
        """The sizes, in tokens, take turns. Without any, each stage is one piece."""
        count, unit = len(crop[self.tower.pixels]), self.tower.merge_size**2
        steps = cycle([size * unit for size in sizes] or [count])
        for stage in range(len(stages(self.tower.ops))):
            stop = 0
            while (start := stop) < count:
                yield stage, range(start, stop := min(start + next(steps), count))

    def encode(self, crop, adapters=(), sizes=()):
        encoding = self.start(crop, adapters)
        for piece in self.pieces(crop, sizes):
            encoding.run(*piece)
        result = encoding.result()
        assert result.dtype == np.float32 and result.flags.c_contiguous
        return result

    def expected(self, crop, adapters=()):
        read, adapters = self.decoder.as_stored(adapters)
        return encode(self.tower.ops, read, crop, adapters)

    def check(self, crop, adapters=(), sizes=(), *, tolerance):
        assert_close(self.encode(crop, adapters, sizes), self.expected(crop, adapters), tolerance)


def assert_close(found, expected, tolerance):
    """`tolerance` is a share of each value's size, or of its row's RMS if that is larger."""
    assert found.shape == expected.shape
    size = np.maximum(np.abs(expected), np.sqrt((expected**2).mean(-1, keepdims=True)))
    errors = np.abs(found - expected) / np.maximum(size, 1e-30)
    row, column = np.unravel_index(errors.argmax(), errors.shape)
    assert errors.max() <= tolerance, (
        f"row {row}, column {column} is {found[row, column]}, not {expected[row, column]}"
    )
