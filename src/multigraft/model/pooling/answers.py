"""Make a head from a few rows of the LM head, for a reranker that answers yes or no."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from multigraft.errors import ModelError
from multigraft.model.model import Model
from multigraft.model.pooling.pooler import Dense, Head


def answer_head(model: Model, tokens: Sequence[int], width: int = 1) -> Head:
    """Gives each token's logit, or if `width` is one for two, the first's less the second's."""
    spec, [lm_head] = model.spec, model.program[-1].projections
    if max(tokens) >= spec.vocab_size:
        raise ModelError(f"the token {max(tokens)} is not among the model's {spec.vocab_size}")
    parts = (replace(lm_head.weight, rows=range(token, token + 1)) for token in tokens)
    rows = np.concatenate([*map(model.read, parts)]).astype(np.float32) * spec.logit_scale
    signs = np.array([[1, -1]] if width < len(tokens) else np.eye(width), np.float32)
    if cap := spec.logit_cap:
        return Dense(rows / cap, None, "tanh"), Dense(signs * cap)
    return Dense(rows), Dense(signs)


def with_answer_head(model: Model, get_vocab: Callable[[], Mapping[str, int]]) -> Model:
    """Finish a model whose pooler names tokens, once its tokenizer is open."""
    pooler = model.pooler
    if not pooler.reads_lm_head:
        return model
    tokens, vocab = [*pooler.answer_tokens], get_vocab() if pooler.answer_words else {}
    for word in pooler.answer_words:
        if (token := vocab.get(word)) is None:
            raise ModelError(f"classifier_from_token has {word!r}, which is not one of the tokens")
        tokens.append(token)
    width = model.head[0].weight.shape[1] if model.head else pooler.width
    head = *answer_head(model, tokens, width), *model.head
    pooler = replace(pooler, answer_tokens=tuple(tokens), answer_words=())
    return replace(model, pooler=pooler, head=head)
