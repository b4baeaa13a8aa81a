"""How a model or an adapter turns hidden states into an embedding, or into scores for labels."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Kind = Literal["embed", "classify", "token_classify"]  # vLLM's names for these tasks
Method = Literal["LAST", "CLS", "MEAN", "MEAN_SQRT_LEN", "WEIGHTED_MEAN", "MAX", "ALL"]


def _softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True), np.float32)


def _normalize(x: Floats) -> Floats:
    norms = np.sqrt(np.square(x, dtype=np.float64).sum(-1, keepdims=True))
    return np.asarray(x / np.maximum(norms, 1e-12), np.float32)


ACTIVATIONS: Mapping[str, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "normalize": _normalize,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": _softmax,
    "tanh": np.tanh,
}


class Dense(NamedTuple):
    """One layer of a head. It stays on the host, so that one copy serves every back end."""

    weight: Floats  # (outputs, inputs), in C order
    bias: Floats | None = None
    activation: str = "identity"

    def __call__(self, rows: Floats) -> Floats:
        # A matrix product would order its sums by the number of rows, against rule 5.
        y: Floats = np.vecdot(rows[:, None], self.weight)
        return ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


Head = tuple[Dense, ...]
HEAD_NAMES = "score", "classifier"  # in transformers' classes


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """All but the head's weights. The defaults are those of a model that was trained to write."""

    kind: Kind = "embed"
    generates: bool = True
    method: Method = "LAST"
    width: int = 0  # of the head's output; 0 without a head
    activation: str = "normalize"  # the last step, unless a request turns it off
    labels: tuple[str, ...] = ()  # one for each output of a classifier
    pad_token_id: int | None = None  # A classifier reads the last token that is not this one.
    step_tag_id: int | None = None  # If set, only these tokens get a row of "ALL".
    use_activation: bool = True  # for a request that does not say
    dimensions: int | None = None  # likewise
    # A reranker's head is the LM head's row of one token, less the row of a second if there is one.
    answer_tokens: tuple[int, ...] = ()
    answer_words: tuple[str, ...] = ()  # those tokens as text, until a tokenizer is at hand
    refusal: str | None = None  # why it cannot pool, though it may write text
    # A query and a document are the tokenizer's pair, one text, or in Qwen3-Reranker's prompt.
    pair_format: Literal["tokenizer", "joined", "qwen3"] = "tokenizer"
    # These come from sentence-transformers' files.
    truncate_dim: int | None = None  # cuts the vector after it is normalized, unlike `dimensions`
    max_seq_length: int | None = None  # A longer text is cut to this many tokens.
    do_lower_case: bool = False
    # If set, texts go through the chat template, with this JSON object as its arguments.
    chat_template_kwargs: str | None = None
    prompts: tuple[tuple[str, str], ...] = ()  # each text that may go before a prompt, by its name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # whether that text's tokens count in a mean or a maximum

    @property
    def purpose(self) -> str:
        """The kind that users see. Any model that writes text can embed, so that is not shown."""
        return "generate" if self.generates and self.kind == "embed" else self.kind

    @property
    def reads_lm_head(self) -> bool:
        return bool(self.answer_tokens or self.answer_words)

    @property
    def predicts_labels(self) -> bool:
        """Whether a classifier's outputs are probabilities, unlike a regression's or logits."""
        return self.use_activation and self.activation in ("softmax", "sigmoid")

    def predicted(self, probabilities: Floats) -> NDArray[np.bool_]:
        """Which labels hold in each row: the likeliest, or any number under a sigmoid."""
        if self.activation == "sigmoid":
            return probabilities > 0.5
        flags: NDArray[np.bool_] = probabilities.argmax(axis=1)[:, None] == np.arange(self.width)
        return flags

    def digest(self, head: Head) -> str:
        """Fields at their defaults are left out, so that a new field changes no digest."""
        usual = asdict(Pooler(generates=self.generates))  # which changes no pooled value
        fields = {key: value for key, value in asdict(self).items() if value != usual[key]}
        layers = [(x.weight.shape, x.bias is None, x.activation) for x in head]
        digest = hashlib.sha256(json.dumps([fields, layers], sort_keys=True).encode())
        for layer in head:
            digest.update(layer.weight.tobytes())
            digest.update(b"" if layer.bias is None else layer.bias.tobytes())
        return digest.hexdigest()
