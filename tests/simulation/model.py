"""A back end whose token is a hash of the cache that it reads, and a request's solo output."""

import math
from typing import NamedTuple

import numpy as np

from multigraft.backends.interface import Scores, SequenceOutput
from multigraft.core.group import SequenceGroup
from multigraft.core.sequence import Sequence

NUM_SAMPLED, VOCAB = 50, 52
RAISES, NAN = 50, 51  # tokens that make a step raise, and a row turn to NaN
STOP_TEXT = 3  # a token that completes a stop string, which only the output processor sees
IMAGE, IMAGE_INPUT = 10, 11  # what a prompt has for an image's embedding, and what a step has
NAN_WEIGHTS = 0  # the content of an adapter that turns every row to NaN
_GARBAGE = -7


def attend(token, position, blend, seen):
    """None stands for NaN, and spreads like it. A hash of numbers is the same in every process."""
    if token == NAN or None in seen or any(content == NAN_WEIGHTS for content, _ in blend):
        return None
    return hash((token, position, blend, *seen))


def embedding(picture, crop, row, towers):
    """`towers` has the content and the strength of each change to the tower."""
    if any(content == NAN_WEIGHTS for content, _ in towers):
        return math.nan
    return float(score(hash((picture, crop, row, towers))))


def pick(value, spec):
    """The token depends on all of the spec that changes from one position to the next."""
    start = value + int(spec.uniform * NUM_SAMPLED) + sum(spec.history)
    allowed = int.from_bytes(spec.allowed, "little") or -1
    tokens = (each % NUM_SAMPLED for each in range(start, start + NUM_SAMPLED))
    return next(token for token in tokens if allowed >> token & 1 and token not in spec.banned)


class Hashes:
    """An adapter's weights are anything with a `content`, which is a number."""

    def __init__(self, config):
        self._config = config
        size = config.cache_size
        self._tables = [[_GARBAGE] * (count * config.block_size) for count in size.num_blocks]
        self._states = dict.fromkeys(range(size.num_slots), _GARBAGE)

    def run(self, batch):
        written = [slot for seq_input in batch for _, slot in seq_input.state_writes]
        # A real step runs its sequences in any order, so a slot that it writes cannot be read.
        self._states.update(dict.fromkeys(written, _GARBAGE))
        outputs = [self._compute(seq_input) for seq_input in batch]
        if any(RAISES in seq_input.tokens for seq_input in batch):
            self.spoil(batch, _GARBAGE)
            raise RuntimeError("a kernel failed")
        return outputs

    def spoil(self, batch, value):
        for seq_input in batch:
            for position in range(seq_input.start, seq_input.start + len(seq_input.tokens)):
                self._write(seq_input, position, value)
            self._states.update((slot, value) for _, slot in seq_input.state_writes)

    def block(self, table, block):
        size = self._config.block_size
        return self._tables[table][block * size : (block + 1) * size]

    def state(self, slot):
        return self._states[slot]

    def _write(self, seq_input, position, value):
        index, offset = divmod(position, self._config.block_size)
        for cache, blocks in zip(self._tables, seq_input.blocks, strict=True):
            cache[blocks[index] * self._config.block_size + offset] = value

    def _tokens(self, seq_input):
        """Each with any embeddings that it sees, and any rotary positions of its own."""
        tokens, rotary = seq_input.tokens, seq_input.rotary_positions
        if self._config.images.has_mrope:
            positions = np.arange(len(tokens)) + seq_input.start
            axes = rotary if seq_input.images else np.tile(positions + rotary, (3, 1))
            tokens = [*map(_placed, tokens, positions.tolist(), axes.T.tolist())]
        else:
            assert not rotary, "a model without M-RoPE got rotary positions"
        for first, embeddings in seq_input.images:
            tokens, values = [*tokens], embeddings[:, 0].tolist()
            for row in range(len(values)):
                tokens[first + row] = _with_image(tokens[first + row], values[row:], self._config)
        return tokens

    def _compute(self, seq_input):
        config, size = self._config, self._config.block_size
        blend = tuple([(weights.content, strength) for weights, strength in seq_input.adapters])
        tables = list(zip(config.windows, self._tables, seq_input.blocks, strict=True))
        rows, writes = [], dict(seq_input.state_writes)
        state = [self._states[seq_input.state]] if self._states and seq_input.start else []
        for position, token in enumerate(self._tokens(seq_input), seq_input.start):
            seen = [
                cache[blocks[each // size] * size + each % size]
                for window, cache, blocks in tables
                for each in range(first_seen(position, window), position)
            ]
            rows.append(value := attend(token, position, blend, seen + state))
            self._write(seq_input, position, value)
            if self._states:
                state = [value]
            if position + 1 in writes:
                self._states[writes[position + 1]] = value
        end = seq_input.start + len(rows)
        is_covered = all(end < len(blocks) * size for blocks in seq_input.blocks)
        specs = seq_input.sample_specs
        if config.runs_ahead and specs and is_covered:
            self._write(seq_input, end, _GARBAGE)
        if None in rows:
            return SequenceOutput(False, (), ())
        if seq_input.num_hidden:
            assert not (specs or seq_input.targets), "a row gives both logits and a hidden state"
            hidden = [[score(row)] for row in rows[-seq_input.num_hidden :]]
            return SequenceOutput(True, (), (), hidden=np.array(hidden, np.float32))
        scored = rows[len(rows) - len(seq_input.targets) - len(specs) :]
        scores = [
            _scores(row + target) for row, target in zip(scored, seq_input.targets, strict=False)
        ]
        sampled = list(zip(scored[len(scores) :], specs, strict=True))
        scores += [_scores(row) for row, spec in sampled if spec.num_logprobs >= 0]
        return SequenceOutput(True, [pick(row, spec) for row, spec in sampled], scores)


def _placed(token, position, axes):
    return token if token == NAN or axes == [position] * 3 else (token, *axes)


def _with_image(token, embeddings, config):
    """`embeddings` are those from its own to its crop's end."""
    return token, *(embeddings if config.images.is_bidirectional else embeddings[:1])


def _read_prompt(request, starts, towers, config):
    """The prompt's tokens as the model reads them, and the shift of later rotary positions."""
    tokens, shift, has_mrope = [], 0, config.images.has_mrope

    def read_text(stop):
        for at in range(len(tokens), stop):
            tokens.append(_placed(request.prompt[at], at, [at + shift] * 3))

    for span in request.images:
        read_text(span.start)
        active = (each for each, at in zip(towers, starts, strict=True) if at <= span.start)
        blend, rows = tuple(each for each in active if each[0] is not None), range(span.grid.size)
        values = [embedding(span.image.digest[0], span.crop, row, blend) for row in rows]
        if math.isnan(values[0]):
            return None, 0
        first = span.start + shift
        for row in rows:
            axes = [first, first + row // span.grid.width, first + row % span.grid.width]
            token = _placed(IMAGE_INPUT, len(tokens), axes) if has_mrope else IMAGE_INPUT
            tokens.append(_with_image(token, values[row:], config))
        shift = max(axes) + 1 - span.stop if has_mrope else 0
    read_text(len(request.prompt))
    return tokens, shift


def first_seen(position, window):
    return max(position + 1 - window, 0) if window else 0


def score(value):
    """As much of a hash as a float32 holds."""
    return value % 2**24


def _scores(value):
    return Scores(score(value), 1, (), ())


class Solo(NamedTuple):
    """One sample, from the start of its prompt."""

    tokens: list[int]
    values: list[int]  # what the model caches for each token, which is also the next one's score


def alone(request, blend, config, stop_text=STOP_TEXT, towers=()):
    """Each sample as it is with no scheduler, no blocks and no draft.

    None if the model fails on this request.
    """
    prompt, values, starts = request.prompt, [], request.activations or [0] * len(blend)
    for span in request.images if config.images.is_bidirectional else ():
        starts = [span.start if span.start < at < span.stop else at for at in starts]
    tokens, shift = _read_prompt(request, starts, towers, config)
    if tokens is None:
        return None

    def push(values, token):
        position = len(values)
        seen = [each for w in config.windows for each in values[first_seen(position, w) :]]
        state = values[-1:] if config.cache_size.num_slots else []
        active = tuple(each for each, at in zip(blend, starts, strict=False) if at <= position)
        values.append(attend(token, position, active, seen + state))

    for token in tokens:
        push(values, token)
    if RAISES in prompt or None in values:
        return None
    if request.first_hidden is not None or request.targets:
        return [Solo(list(prompt), values)]
    samples = []
    for sample in range(request.rules.num_samples):
        sequence = Sequence(SequenceGroup(request, None, 0, 0), sample, 1, True)  # for its specs
        own, is_over = list(values), False
        while not is_over:
            token = pick(own[-1], sequence.sample_spec())
            is_over = sequence.append(token) or token == stop_text
            push(own, _placed(token, len(own), [len(own) + shift] * 3))
        samples.append(Solo(list(sequence.tokens), own))
    return samples
