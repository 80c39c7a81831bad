"""Tiny random models for the decoder's engine, and their logits in float64."""

import dataclasses
import math

import numpy as np

import gokern as gk
from gokern._decoder._description import Block, Description, Linear, Norm, Rotary

VOCABULARY = 203

STYLES = {
    "plain": {},
    # Biases, merged weights and a partial rotation
    "merged": {"merged": True, "bias": True, "rotated": 48},
    # Every norm and cap, and a window on one layer
    "normed": {"normed": True, "activation": "gelu_tanh"},
    "int4": {"bits": 4},
    "merged_int8": {"merged": True, "bits": 8, "activation": "gelu"},
}


def model(style="plain", dtype="float32", put=np.asarray, layers=2, positions=1200):
    """Return the same model on any device. `put` takes a NumPy array there."""
    options, rng = STYLES[style], np.random.default_rng(0)
    hidden, inner, heads, kv_heads, dim = 128, 192, 4, 2, 64
    normed = options.get("normed", False)

    def array(*shape, scale=1.0, mean=0.0):
        return put((mean + scale * rng.standard_normal(shape)).astype(dtype))

    def linear(outputs, inputs, gain=1.0):
        weight = (gain * rng.standard_normal((outputs, inputs)) / math.sqrt(inputs)).astype(dtype)
        bias = array(outputs, scale=0.1) if options.get("bias") else None
        if "bits" not in options:
            return Linear(put(weight), bias)
        weight = gk.quantize(weight, bits=options["bits"], group_size=64, device="cpu")
        return Linear(gk.QuantizedWeight(_packed=put(weight._packed), _format=weight._format), bias)

    def linears(*outputs):
        return tuple(linear(n, hidden) for n in ([sum(outputs)] if options.get("merged") else outputs))

    def norm(width=hidden):
        return Norm(array(width, scale=0.1, mean=float(not normed)), 1e-5, float(normed))

    def block(i):
        half = options.get("rotated", dim) // 2
        angles = np.arange(positions)[:, None] * (1000.0 * (i + 1)) ** -(np.arange(half) / half)
        extras = {}
        if normed:
            extras = {"q_norm": norm(dim), "k_norm": norm(dim), "post_attention_norm": norm(), "post_mlp_norm": norm()}
            extras |= {"softcap": 3.0, "window": None if i else 5}
        return Block(
            input_norm=norm(),
            qkv=linears(heads * dim, kv_heads * dim, kv_heads * dim),
            rotary=Rotary(*(put(f(angles).astype(np.float32)) for f in (np.cos, np.sin))),
            scale=0.2,
            output=linear(hidden, heads * dim),
            mlp_norm=norm(),
            gate_up=linears(inner, inner),
            activation=options.get("activation", "silu"),
            down=linear(hidden, inner),
            **extras,
        )

    return Description(
        embedding=array(VOCABULARY, hidden),
        embedding_scale=1.337 if normed else 1.0,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        blocks=tuple(map(block, range(layers))),
        final_norm=norm(),
        head=linear(VOCABULARY, hidden, gain=2.0),
        softcap=4.0 if normed else None,
    )


def with_block(description, **changes):
    first, *others = description.blocks
    return dataclasses.replace(description, blocks=(dataclasses.replace(first, **changes), *others))


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCABULARY, size=length).tolist()


ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def _wide(array):
    if isinstance(array, gk.QuantizedWeight):
        array = gk.dequantize(array, device="cpu")
    return np.asarray(array, np.float64)


def _linears(x, *layers):
    return np.hstack([x @ _wide(each.weight).T + (0 if each.bias is None else _wide(each.bias)) for each in layers])


def _norm(x, norm):
    if norm is None:
        return x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * (_wide(norm.weight) + norm.offset)


def _rotated(x, rotary):
    cos, sin = (_wide(table)[: len(x), None] for table in (rotary.cos, rotary.sin))
    first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _capped(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)


def reference(description, tokens, cache=None):
    """Return every position's logits, for a model of NumPy arrays. `cache` gets each layer's keys and values."""
    d, count = description, len(tokens)
    x = _wide(d.embedding)[tokens] * float(d.embedding.dtype.type(d.embedding_scale))
    behind = np.arange(count)[:, None] - np.arange(count)
    for b in d.blocks:
        heads = _linears(_norm(x, b.input_norm), *b.qkv).reshape(count, -1, d.head_dim)
        q, k, v = np.split(heads, [d.heads, d.heads + d.kv_heads], 1)
        q, k = _rotated(_norm(q, b.q_norm), b.rotary), _rotated(_norm(k, b.k_norm), b.rotary)
        if cache is not None:
            cache.append([k, v])
        k, v = (each.repeat(d.heads // d.kv_heads, 1).swapaxes(0, 1) for each in (k, v))
        scores = _capped(b.scale * q.swapaxes(0, 1) @ k.swapaxes(1, 2), b.softcap)
        weights = np.exp(scores) * ((behind >= 0) & (behind < (b.window or count)))
        attended = (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(count, -1)
        x = x + _norm(_linears(attended, b.output), b.post_attention_norm)
        gate, up = np.split(_linears(_norm(x, b.mlp_norm), *b.gate_up), 2, -1)
        x = x + _norm(_linears(ACTIVATIONS[b.activation](gate) * up, b.down), b.post_mlp_norm)
    return _capped(_linears(_norm(x, d.final_norm), d.head), d.softcap)


def scores_of(description, request, new):
    """Return the scores from which each of a request's new tokens had to be drawn."""
    scores = reference(description, [*request.prompt, *new[:-1]])[len(request.prompt) - 1 :]
    for i, row in enumerate(scores):
        seen = list({*request.prompt, *request.seen, *new[:i]})
        row[seen] *= request.repetition_penalty ** -np.sign(row[seen])
        if i < request.min_new_tokens:
            row[list(request.stop)] = -np.inf
    return scores


def assert_greedy(description, requests, results, slack=1e-4):
    """Each token must be the best to within rounding, and each sequence must end where it should."""
    for request, new in zip(requests, results, strict=True):
        scores = scores_of(description, request, new)
        assert (scores.max(-1) - scores[range(len(new)), new]).max() <= slack
        assert not set(new[:-1]) & set(request.stop)
        assert len(new) == request.max_new_tokens or (len(new) < request.max_new_tokens and new[-1] in request.stop)


def generate(engine, description, requests, **options):
    with engine.start(description, requests, **options) as job:
        while not job.done:
            job.poll()
        return job.tokens
