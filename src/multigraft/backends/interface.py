"""The interface between the scheduler and a back end."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from multigraft.backends.cache_size import CacheSize
from multigraft.model.operands import Buffer, Weight
from multigraft.model.vision.tower import Tower

NO_TOKEN = NO_SLOT = -1
MAX_ADDED_TOKENS = 2**16  # by which an adapter may grow the vocabulary


class Rows(NamedTuple):
    """A matrix that is zero but for some rows."""

    indices: NDArray[Any]  # int32, rising
    values: NDArray[Any]  # (indices, inputs)


class ModuleDelta(NamedTuple):
    """What an adapter does to one module. Matrices are float32, float16 or bfloat16.

    A linear layer gives gain * (x * input_gain) (W + rows + scale * B A)' + its own bias + bias.
    An embedding gives gain * ((W + rows)[token] + scale * B A[:, token]).
    A norm takes `gain` in place of its weight, and adds `bias`.

    A strength multiplies `rows`, `scale` and `bias`. An adapter with a gain of either kind comes
    alone and at strength 1. For added tokens, the head's `rows`, `b`, `gain` and `bias` and the
    embedding's `rows` and `a` may reach past the end of W, where W counts as zero.
    """

    a: NDArray[Any] | None = None  # (rank, inputs); an embedding's inputs are its tokens
    b: NDArray[Any] | None = None  # (outputs, rank)
    scale: float = 1.0
    rows: Rows | None = None  # never of an expert
    gain: NDArray[Any] | None = None  # float32 (outputs,)
    bias: NDArray[Any] | None = None  # float32 (outputs,)
    # float32 (inputs,), only if no other module reads x, and never of an expert
    input_gain: NDArray[Any] | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request turns logits into a token, in the order of the fields."""

    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    frequency_penalty: float = 0.0  # on tokens of the output
    presence_penalty: float = 0.0  # on tokens of the output
    temperature: float = 0.0  # 0 takes the first largest logit, and skips min_p, top_k, top_p
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps all. Ties at a cut are all kept.
    top_p: float = 1.0
    # The numbers above as float64, so that a batch's are joined without reading each.
    packed: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        numbers = *penalties, self.temperature, self.min_p, self.top_k, self.top_p
        object.__setattr__(self, "packed", struct.pack("7d", *numbers))

    @property
    def reads_history(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class SampleSpec(NamedTuple):
    """One token to sample: the first, by id, at which the running probability passes `uniform`."""

    sampling: Sampling
    vocab_size: int  # ids from here up are neither sampled nor counted in logprobs
    uniform: float = 0.0  # in [0, 1)
    # How many alternatives to report; -1 for no `Scores` at all. One input's specs agree in this.
    num_logprobs: int = -1
    history: Sequence[int] = ()  # the prompt, then the output, if `sampling.reads_history`
    num_prompt_tokens: int = 0
    banned: Sequence[int] = ()
    allowed: bytes = b""  # a bit a token, lowest bit first; empty allows all


class ImageRows(NamedTuple):
    """Neighbouring tokens of one crop. Under bidirectional attention they reach its end."""

    first: int  # an index in the input's tokens
    embeddings: NDArray[Any]  # float32 (rows, the model's hidden size), contiguous


class SequenceInput(NamedTuple):
    """One sequence's part of a step.

    Its last rows get logits: one for each of `targets`, then one for each of `sample_specs`.
    """

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; the cache holds all before it
    # A block table for each window of the `CacheLayout`. Each covers at least the positions up to
    # start + len(tokens). An entry that lies wholly behind its window may be any block.
    blocks: Sequence[Sequence[int]]
    adapters: Sequence[tuple[object, float]] = ()  # (what `prepare_adapter` gave, strength)
    # Several verify a draft. Each row is sampled, whatever the rows before it gave.
    sample_specs: Sequence[SampleSpec] = ()
    targets: Sequence[int] = ()  # known next tokens, to be scored on unprocessed logits
    num_target_logprobs: int = 0
    target_vocab_size: int = 0  # as in `SampleSpec`; 0 for the model's
    # The slot of the recurrent state after `start` tokens. It is not read if `start` is 0.
    state: int = NO_SLOT
    # (position, slot) pairs, by rising position from start + 1 to start + len(tokens): the state
    # after that many tokens goes into that slot. No input of the step reads a slot that one writes.
    state_writes: Sequence[tuple[int, int]] = ()
    # In place of logits, this many of its last rows give their hidden states after the final norm.
    num_hidden: int = 0
    images: Sequence[ImageRows] = ()  # in order
    # Rotary positions part from cache positions under M-RoPE. They are the cache positions plus
    # this number, or else int32 (3, tokens), for the axes of a `Rotary`, in an input with images.
    rotary_positions: int | NDArray[Any] = 0
    # The same in each step of a sequence, so that a back end finds what it has kept of it. What was
    # kept is checked against the input, so a wrong key costs only time.
    key: int = 0
    may_defer: bool = False  # whether the output may be `DEFERRED`


class Scores(NamedTuple):
    """One position's logprobs, or logits, as the back end's `logprobs_mode` says."""

    value: float
    rank: int  # 1 + the number of tokens that score higher
    top_tokens: Sequence[int]  # best first, and the lower id first among equals
    top_values: Sequence[float]


class SequenceOutput(NamedTuple):
    finite: bool  # if not, the other fields and all that the sequence cached mean nothing
    tokens: Sequence[int]  # for each of `sample_specs`; NO_TOKEN where its masks leave no token
    scores: Sequence[Scores]  # one for each target, then for each sampled token if requested
    deferred: bool = False
    hidden: NDArray[Any] | None = None  # float32 (num_hidden, the model's hidden size), if any


# The input has joined the step that is launched ahead. Nothing of it counts as computed, and if the
# next batch has it again, its output costs no forward pass. Only a back end that runs ahead defers.
DEFERRED = SequenceOutput(True, (), (), deferred=True)

Batch = Sequence[SequenceInput]
StepResult = Sequence[SequenceOutput]  # one for each input, in order


class DeviceLostError(Exception):
    """No step can run again. Any other exception from a step leaves the back end usable."""


class Encoding(Protocol):
    """One crop on its way through a tower. Dropping it frees its memory."""

    def run(self, stage: int, rows: range) -> None:
        """Take these patches through one of the tower's `stages`.

        Stages come in order, and a stage's rows in order, in multiples of the patches of a token.
        How they are divided changes no bit on a CPU. After an exception, it is dropped.
        """

    def result(self) -> NDArray[Any]:
        """The embeddings after the last stage, as float32 (tokens, the model's hidden size)."""


class TowerBackend(Protocol):
    """A tower's weights. The engine thread encodes with them between two steps."""

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> object:
        """As `Backend.prepare_adapter`, for the modules of the tower's ops."""

    def start(
        self, inputs: Mapping[Buffer, NDArray[Any]], adapters: Sequence[tuple[object, float]]
    ) -> Encoding:
        """`inputs` are what `Tower.inputs` gave. Several encodings may be under way at once."""


class Backend(Protocol):
    """Runs a program over a paged KV cache and state slots. Only the engine thread calls `run`."""

    block_size: int
    cache_size: CacheSize
    max_rows: int  # tokens in one batch
    adapter_budget_bytes: int
    bytes_per_value: int  # of LoRA A and B, once prepared
    # Whether a step may also write the KV of a token that it samples, if the blocks cover it.
    # A model with recurrent state never runs ahead.
    runs_ahead: bool

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> object:
        """Copy an adapter to where steps read it, and return once it is ready there.

        A loader thread calls this while steps run. Dropping the result frees the memory.
        """

    def load_tower(self, tower: Tower, read: Callable[[Weight], NDArray[Any]]) -> TowerBackend:
        """Another thread calls this while steps run. A tower is never quantized."""

    def run(self, batch: Batch) -> StepResult:
        """A step writes only its inputs' own positions and slots, so it can be repeated."""

    def after_fork(self) -> None:
        """Become usable in a child process. The cache's contents may be lost."""
