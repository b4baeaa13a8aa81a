"""The op list and sampling in float64 NumPy: the oracle for every back end and kernel."""

import math

import numpy as np

from multigraft.backends.interface import NO_TOKEN, Scores
from multigraft.model import ops

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "identity": lambda x: x,
}


def forward(
    program,
    read,
    tokens,
    adapters=(),
    cached=lambda x: x,
    vocab_size=0,
    hidden=False,
    images=(),
    rotary_positions=0,
):
    """The logits, or the final hidden states, at every position of one whole sequence.

    `adapters` holds (changes by module, strength) pairs. `cached` rounds keys and values.
    `images` and `rotary_positions` are as in a `SequenceInput`.
    """
    sequence = tokens, images, rotary_positions
    buffers = _run(program, _Modules(read, adapters), {}, *sequence, cached, vocab_size)
    return buffers[program[-1].src if hidden else program[-1].dst]


def encode(tower_ops, read, inputs, adapters=()):
    """One crop's embeddings. `inputs` are what `Tower.inputs` gave."""
    buffers = {buffer: values.astype(np.float64) for buffer, values in inputs.items()}
    return _run(tower_ops, _Modules(read, adapters), buffers)[tower_ops[-1].dst]


def _run(program, modules, buffers, tokens=(), images=(), rotary=0, cached=None, vocab_size=0):
    positions, kv, value = np.arange(len(tokens)), {}, modules.value
    by_axis = np.tile(positions + rotary, (3, 1)) if np.ndim(rotary) == 0 else rotary
    spans = [slice(first, first + len(embeddings)) for first, embeddings in images]

    def part(columns):
        return buffers[columns.buffer][:, columns.start : columns.start + columns.width]

    def put(op, y):
        buffers[op.dst] = buffers[op.dst] + y if op.accumulate else y

    for op in program:
        match op:
            case ops.Embed():
                buffers[op.dst] = op.scale * modules.embed(op.tokens, list(tokens))
                if op.positions:
                    buffers[op.dst] += modules.embed(op.positions, positions)
                for span, (_, embeddings) in zip(spans, images, strict=True):
                    if op.takes_images:
                        buffers[op.dst][span] = embeddings
            case ops.Angles():
                angles = by_axis[list(op.rotary.axes) or [0]].T * np.array(op.rotary.frequencies)
                buffers[op.dst] = op.rotary.magnitude * np.hstack([np.cos(angles), np.sin(angles)])
            case ops.Norm():
                put(op, modules.norm(op, buffers[op.src], op.num_groups))
            case ops.NormHeads():
                end = op.column + op.num_heads * op.weight.shape[0]
                before, x, after = np.hsplit(buffers[op.qkv], [op.column, end])
                buffers[op.qkv] = np.hstack([before, modules.norm(op, x, op.num_heads), after])
            case ops.Linear():
                outputs = vocab_size if op is program[-1] else 0
                y = np.hstack([modules.project(buffers[op.src], p, outputs) for p in op.parts])
                y = op.scale * y
                put(op, _soft_cap(y.clip(-op.clip, op.clip) if op.clip else y, op.soft_cap))
            case ops.Gather():
                buffers[op.dst] = np.hstack([part(each) for each in op.parts])
            case ops.Gate():
                gate = ACTIVATIONS[op.function](part(op.gate))
                put(op, part(op.src) * gate.repeat(op.src.width // op.gate.width, axis=1))
            case ops.Scale():
                buffers[op.buffer] = buffers[op.buffer] * value(op.weight)
            case ops.ScaleByPosition():
                part(op.columns)[:] *= 1 + op.beta * np.log1p(positions // op.period)[:, None]
            case ops.Convolve():
                buffers[op.dst] = _convolve(op, part(op.src), value)
            case ops.DeltaRule():
                buffers[op.dst] = _delta_rule(op, buffers[op.qkv], part(op.b), part(op.a), value)
            case ops.SelectiveScan():
                buffers[op.dst] = _selective_scan(op, buffers[op.xbc], part(op.dt), value)
            case ops.Rope():
                buffers[op.qkv] = _rope(op, buffers[op.qkv], buffers[op.angles])
            case ops.Attend():
                queries, new = np.hsplit(buffers[op.qkv], [op.dst.width])
                kv[op.layer] = cached(new) if new.size else kv[op.layer]
                buffers[op.dst] = _attend(op, queries, kv[op.layer], value, spans)
            case ops.AttendAll():
                q, k, v = _heads(op, *np.hsplit(buffers[op.qkv], [op.dst.width]))
                shares = np.exp(log_softmax(op.scale * q @ k.swapaxes(1, 2)))
                buffers[op.dst] = np.hstack(shares @ v)
            case ops.Clamp():
                buffers[op.dst] = buffers[op.src].clip(value(op.low), value(op.high))
            case ops.Standardize():
                centred = buffers[op.buffer] * op.factor - value(op.mean)
                buffers[op.buffer] = centred * value(op.scale)
            case ops.Merge():
                x = buffers[op.src].reshape(-1, op.count, op.src.width)
                buffers[op.dst] = (
                    x.mean(1) if op.dst.width == op.src.width else x.reshape(len(x), -1)
                )
            case ops.Activate():
                x, up = np.hsplit(buffers[op.src], [op.dst.width])
                buffers[op.dst] = ACTIVATIONS[op.function](x) * (up if up.size else 1)
            case ops.Experts():
                shares = route(op.routing, buffers[op.router], value)
                put(op, _mix(op, buffers[op.src], shares, modules.project))
            case ops.Select():
                buffers = {buffer: buffers[buffer] for buffer in op.buffers}
            case _:
                raise TypeError(op)
    return buffers


class _Modules:
    """The model's modules, as the adapters change them."""

    def __init__(self, read, adapters):
        self._read, self._adapters = read, adapters

    def project(self, x, part, outputs=0):
        outputs = outputs or part.weight.shape[0]
        weight = _sized(self.value(part.weight), outputs)
        bias = _sized(self.value(part.bias), outputs) if part.bias else 0
        for delta, strength in self._changes(part.module):
            weight = weight + strength * _delta(delta, weight.shape, transposed=False)
            if delta.gain is not None:
                weight = weight * _sized(delta.gain, outputs)[:, None]
            if delta.input_gain is not None:
                weight = weight * delta.input_gain
            if delta.bias is not None:
                bias = bias + strength * _sized(delta.bias, outputs)
        return x @ weight.T + bias

    def embed(self, table, ids):
        weight = _sized(self.value(table), max(ids) + 1)
        for delta, strength in self._changes(table.module):
            weight = weight + strength * _delta(delta, weight.shape, transposed=True)
            weight = weight if delta.gain is None else weight * delta.gain
        return weight[ids]

    def norm(self, op, x, num_groups):
        weight, bias = self.value(op.weight), self.value(op.bias)
        for delta, strength in self._changes(op.weight.module):
            weight = weight if delta.gain is None else delta.gain
            bias = bias if delta.bias is None else bias + strength * delta.bias
        groups = x.reshape(len(x), num_groups, -1)
        groups = groups - groups.mean(2, keepdims=True) if op.centred else groups
        groups = groups / np.sqrt((groups**2).mean(2, keepdims=True) + op.eps)
        return (groups.reshape(-1, len(weight)) * weight + bias).reshape(x.shape)

    def value(self, weight):
        return 0.0 if weight is None else self._read(weight).astype(np.float64)

    def _changes(self, module):
        return [(each[module], strength) for each, strength in self._adapters if module in each]


def _sized(array, length):
    """Cut along the first axis, or filled up with zeros."""
    result = np.zeros((length, *array.shape[1:]))
    result[: len(array)] = array[:length]
    return result


def _delta(delta, shape, transposed):
    matrix = np.zeros(shape)
    if delta.a is not None:
        product = delta.scale * delta.b.astype(np.float64) @ delta.a.astype(np.float64)
        matrix += _sized(product.T if transposed else product, shape[0])
    if delta.rows is not None:
        inside = delta.rows.indices < shape[0]
        matrix[delta.rows.indices[inside]] += delta.rows.values[inside].astype(np.float64)
    return matrix


def _soft_cap(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def route(routing, logits, value):
    """Each expert's share in each row, which is zero where it is not chosen."""
    scores = ACTIVATIONS["sigmoid"](logits) if routing.sigmoid else np.exp(log_softmax(logits))
    merits = (scores + value(routing.choice_bias)).reshape(len(logits), routing.num_groups, -1)
    best_two = np.sort(merits)[:, :, -2:].sum(2)
    merits[~_is_among_best(best_two, routing.top_groups)] = -np.inf
    shares = scores * _is_among_best(merits.reshape(logits.shape), routing.top_k)
    if routing.normalize:
        shares = shares / (shares.sum(1, keepdims=True) + routing.eps)
    return shares * routing.scale * (value(routing.expert_scales) if routing.expert_scales else 1)


def _is_among_best(values, count):
    return np.argsort(np.argsort(-values, kind="stable")) < count


def _mix(op, x, shares, project):
    def activated(gate, up=1):
        if not isinstance(op.function, ops.ClampedSwiglu):
            return ACTIVATIONS[op.function](gate) * up
        alpha, limit = op.function
        gate = np.minimum(gate, limit)
        return gate * ACTIVATIONS["sigmoid"](alpha * gate) * (1 + up.clip(-limit, limit))

    return sum(
        share[:, None] * project(activated(*(project(x, up) for up in ups)), down)
        for share, (*ups, down) in zip(shares.T, op.experts, strict=True)
    )


def _convolve(op, x, value):
    taps = value(op.weight)[:, 0].T
    padded = np.vstack([np.zeros((len(taps) - 1, x.shape[1])), x])
    total = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps))
    return ACTIVATIONS[op.function](total + value(op.bias))


def _per_head(x, num_groups, num_heads):
    """(rows, heads, size), from one vector for each group of heads."""
    return x.reshape(len(x), num_groups, -1).repeat(num_heads // num_groups, axis=1)


def _delta_rule(op, qkv, b, a, value):
    heads, width = op.num_value_heads, op.num_key_heads * op.key_size
    q, k, v = np.hsplit(qkv, [width, 2 * width])
    q, k = (_per_head(x, op.num_key_heads, heads) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    v, beta = _per_head(v, heads, heads), ACTIVATIONS["sigmoid"](b)
    decay = np.exp(-np.exp(value(op.a_log)) * np.logaddexp(0, a + value(op.dt_bias)))
    state, rows = np.zeros((heads, op.key_size, op.value_size)), []
    for t in range(len(qkv)):
        state = state * decay[t, :, None, None]
        change = beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * change[:, None]
        rows.append(np.einsum("hk,hkv->hv", q[t], state).ravel() / math.sqrt(op.key_size))
    return np.array(rows)


def _selective_scan(op, xbc, dt, value):
    heads = op.num_heads
    x, b, c = np.hsplit(xbc, [op.dst.width, op.dst.width + op.num_groups * op.state_size])
    x, b, c = _per_head(x, heads, heads), *(_per_head(y, op.num_groups, heads) for y in (b, c))
    step = np.logaddexp(0, dt + value(op.dt_bias)).clip(*op.dt_limit)
    decay = np.exp(-np.exp(value(op.a_log)) * step)
    state, rows = np.zeros((heads, op.state_size, op.head_size)), []
    for t in range(len(xbc)):
        added = b[t, :, :, None] * (step[t, :, None] * x[t])[:, None]
        state = state * decay[t, :, None, None] + added
        rows.append((np.einsum("hn,hnp->hp", c[t], state) + value(op.skip)[:, None] * x[t]).ravel())
    return np.array(rows)


def _rope(op, qkv, angles):
    count, size = op.num_heads * op.num_sections, op.head_size // op.num_sections
    heads = np.hsplit(qkv, [size * (i + 1) for i in range(count)])
    shares = np.hsplit(angles, 2 * op.num_sections)
    for i in range(count):
        cos, sin = shares[i % op.num_sections :: op.num_sections]
        x, y, rest = np.hsplit(heads[i], [cos.shape[1], 2 * cos.shape[1]])
        heads[i] = np.hstack([x * cos - y * sin, y * cos + x * sin, rest])
    return np.hstack(heads)


def _heads(op, queries, kv):
    """Queries, keys and values, each as (heads, rows, head size)."""
    q = _per_head(queries, op.num_heads, op.num_heads).swapaxes(0, 1)
    k, v = (_per_head(x, op.num_kv_heads, op.num_heads).swapaxes(0, 1) for x in np.hsplit(kv, 2))
    return q, k, v


def _attend(op, queries, kv, value, spans):
    count, (q, k, v) = len(queries), _heads(op, queries, kv)
    distances = np.subtract.outer(np.arange(count), np.arange(count))
    seen = distances >= 0
    for span in spans if op.is_bidirectional else ():
        seen[span, span] = True
    scores = _soft_cap(op.scale * q @ k.swapaxes(1, 2), op.soft_cap)
    scores = scores - np.multiply.outer(op.slopes or [0.0], distances)
    scores = np.where(seen & (distances < (op.window or count)), scores, -np.inf)
    sinks = value(op.sinks)[:, None, None] if op.sinks else -np.inf
    scores = np.concatenate([scores, np.full((op.num_heads, count, 1), sinks)], axis=2)
    return np.hstack(np.exp(log_softmax(scores))[:, :, :-1] @ v)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def process(logits, sample_spec):
    """The logits that a `SampleSpec` samples from, with -inf for each token that it rules out."""
    x, sampling = logits.astype(np.float64), sample_spec.sampling
    if sample_spec.allowed:
        bits = np.unpackbits(
            np.frombuffer(sample_spec.allowed, np.uint8), count=len(x), bitorder="little"
        )
        x[bits == 0] = -np.inf
    x[list(sample_spec.banned)] = -np.inf
    for token, bias in sampling.logit_bias:
        x[token] += bias
    for token in set(sample_spec.history):
        x[token] *= sampling.repetition_penalty ** (-1 if x[token] > 0 else 1)
    output = list(sample_spec.history[sample_spec.num_prompt_tokens :])
    for token in set(output):
        x[token] -= sampling.frequency_penalty * output.count(token) + sampling.presence_penalty
    x = x[: sample_spec.vocab_size]
    if sampling.temperature == 0 or x.max() == -np.inf:
        return x

    x /= sampling.temperature
    x[np.exp(x - x.max()) < sampling.min_p] = -np.inf
    if 0 < sampling.top_k < len(x):
        x[x < np.sort(x)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        rising = np.sort(x)
        mass_from = np.append(np.exp(log_softmax(rising))[::-1].cumsum()[::-1], 0)
        mass_above = mass_from[np.searchsorted(rising, x, side="right")]
        x[mass_above >= sampling.top_p] = -np.inf
    return x


def sample(logits, sample_spec, mode):
    """The token that a `SampleSpec` gives, and its scores under the `logprobs_mode`."""
    x = process(logits, sample_spec)
    if x.max() == -np.inf:
        return NO_TOKEN, None
    if sample_spec.sampling.temperature == 0:
        token = int(x.argmax())
    else:
        running = np.exp(x - x.max()).cumsum()
        token = int(np.argmax(running > sample_spec.uniform * running[-1]))
    scored = x if mode.startswith("processed") else logits[: sample_spec.vocab_size]
    return token, score(
        scored, token, sample_spec.num_logprobs, mode
    ) if sample_spec.num_logprobs >= 0 else None


def score(logits, token, num_top, mode):
    x = logits.astype(np.float64)
    x = log_softmax(x) if mode.endswith("logprobs") else x
    top = np.argsort(-x, kind="stable")[:num_top]
    return Scores(x[token], 1 + int((x > x[token]).sum()), top.tolist(), x[top].tolist())
