"""The op list and sampling in float64 NumPy: the oracle for every back end and kernel."""

import math

import numpy as np

from multigraft.batch import NO_TOKEN, Scores
from multigraft.model.ops import Activate, Angles, Attend, Embed, Linear, Norm, Rope, Select

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def forward(program, read, tokens, adapters=(), cached=lambda values: values):
    """The logits at every position of one whole sequence.

    `adapters` holds (factors by module, strength) pairs. `cached` rounds keys and values.
    """

    def value(weight):
        return 0.0 if weight is None else read(weight).astype(np.float64)

    def project(x, part):
        y = x @ value(part.weight).T + value(part.bias)
        for modules, strength in adapters:
            if part.module in modules:
                a, b, scale = modules[part.module]
                y = y + strength * scale * (x @ a.astype(np.float64).T @ b.astype(np.float64).T)
        return y

    positions, buffers = np.arange(len(tokens)), {}
    for op in program:
        match op:
            case Embed():
                buffers[op.dst] = value(op.tokens)[list(tokens)]
                if op.positions:
                    buffers[op.dst] += value(op.positions)[positions]
            case Angles():
                angles = np.outer(positions, op.rotary.frequencies)
                buffers[op.dst] = op.rotary.magnitude * np.hstack([np.cos(angles), np.sin(angles)])
            case Norm():
                x = buffers[op.src]
                x = x - x.mean(1, keepdims=True) if op.centred else x
                x = x / np.sqrt((x**2).mean(1, keepdims=True) + op.eps)
                buffers[op.dst] = x * value(op.weight) + value(op.bias)
            case Linear():
                y = np.hstack([project(buffers[op.src], part) for part in op.parts])
                buffers[op.dst] = buffers[op.dst] + y if op.accumulate else y
            case Rope():
                buffers[op.qkv] = _rope(op, buffers[op.qkv], buffers[op.angles])
            case Attend():
                buffers[op.dst] = _attend(op, buffers[op.qkv], cached)
            case Activate():
                x, up = np.hsplit(buffers[op.src], [op.dst.width])
                buffers[op.dst] = ACTIVATIONS[op.function](x) * (up if up.size else 1)
            case Select():
                buffers = {buffer: buffers[buffer] for buffer in op.buffers}
    return buffers[program[-1].dst]


def _rope(op, qkv, angles):
    heads = np.hsplit(qkv, [op.head_size * (i + 1) for i in range(op.num_heads)])
    cos, sin = np.hsplit(angles, 2)
    for i in range(op.num_heads):
        x, y, rest = np.hsplit(heads[i], [cos.shape[1], angles.shape[1]])
        heads[i] = np.hstack([x * cos - y * sin, y * cos + x * sin, rest])
    return np.hstack(heads)


def _attend(op, qkv, cached):
    heads = qkv.reshape(len(qkv), -1, op.head_size).swapaxes(0, 1)  # (heads, rows, head size)
    q, k, v = np.split(heads, [op.num_heads, op.num_heads + op.num_kv_heads])
    k, v = (cached(x).repeat(op.num_heads // op.num_kv_heads, axis=0) for x in (k, v))
    scores = np.where(np.tri(len(qkv), dtype=bool), op.scale * q @ k.swapaxes(1, 2), -np.inf)
    return np.hstack(np.exp(log_softmax(scores)) @ v)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def process(logits, draw):
    """The logits that a draw samples from, with -inf for each token that it rules out."""
    x, sampling = logits.astype(np.float64), draw.sampling
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(x), bitorder="little")
        x[bits == 0] = -np.inf
    x[list(draw.banned)] = -np.inf
    for token, bias in sampling.logit_bias:
        x[token] += bias
    for token in set(draw.history):
        x[token] *= sampling.repetition_penalty ** (-1 if x[token] > 0 else 1)
    output = list(draw.history[draw.num_prompt_tokens :])
    for token in set(output):
        x[token] -= sampling.frequency_penalty * output.count(token) + sampling.presence_penalty
    x = x[: draw.vocab_size]
    if sampling.temperature == 0 or x.max() == -np.inf:
        return x

    x /= sampling.temperature
    x[np.exp(x - x.max()) < sampling.min_p] = -np.inf
    if 0 < sampling.top_k < len(x):
        x[x < np.sort(x)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        probabilities = np.exp(log_softmax(x))
        mass_above = np.array([probabilities[x > logit].sum() for logit in x])
        x[mass_above >= sampling.top_p] = -np.inf
    return x


def sample(logits, draw, mode):
    """The token that a draw gives, and its scores under the `logprobs_mode`."""
    x = process(logits, draw)
    if x.max() == -np.inf:
        return NO_TOKEN, None
    if draw.sampling.temperature == 0:
        token = int(x.argmax())
    else:
        running = np.exp(x - x.max()).cumsum()
        token = int(np.argmax(running > draw.uniform * running[-1]))
    scored = x if mode.startswith("processed") else logits[: draw.vocab_size]
    return token, score(scored, token, draw.num_logprobs, mode) if draw.num_logprobs >= 0 else None


def score(logits, token, num_top, mode):
    x = logits.astype(np.float64)
    x = log_softmax(x) if mode.endswith("logprobs") else x
    top = np.argsort(-x, kind="stable")[:num_top]
    return Scores(x[token], 1 + int((x > x[token]).sum()), top.tolist(), x[top].tolist())
