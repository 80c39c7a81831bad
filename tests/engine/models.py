"""Tiny random models for the decoder's engine, and their logits in float64."""

import dataclasses
import math

import numpy as np

import gokern as gk
from gokern._decoder._description import Block, Description, Linear, Mixture, Norm, Rotary

VOCABULARY = 203

STYLES = {
    "plain": {},
    # Biases, merged weights and a partial rotation
    "merged": {"merged": True, "bias": True, "rotated": 48},
    # Every norm and cap, and a window on one layer
    "normed": {"normed": True, "activation": "gelu_tanh"},
    "int4": {"bits": 4},
    "merged_int8": {"merged": True, "bits": 8, "activation": "gelu"},
    # So many experts that a lane has two, and a width that ends within a warp
    "experts": {"hidden": 320, "inner": 64, "experts": 37, "top_k": 3, "normalized": False},
    "gpt_oss": {"inner": 64, "experts": 4, "top_k": 2, "bias": True, "bits": 8, "activation": "swiglu_oai"},
    "normed_experts": {"inner": 64, "experts": 4, "top_k": 2, "normed": True},
}


def model(style="plain", dtype="float32", put=np.asarray, layers=2, positions=1200, **changes):
    """Return the same model on any device. `put` takes a NumPy array there.

    Rounding must not change which experts a token gets. So its embedding starts with a mark for each that it is to get,
    which no layer writes to, and which outweighs the rest in the router's logits.
    """
    options, rng = STYLES[style] | changes, np.random.default_rng(0)
    hidden, inner, heads, kv_heads, dim = options.get("hidden", 128), options.get("inner", 192), 4, 2, 64
    normed, experts = options.get("normed", False), options.get("experts", 0)

    def array(*shape, scale=1.0, mean=0.0):
        return put((mean + scale * rng.standard_normal(shape)).astype(dtype))

    def linear(outputs, inputs, gain=1.0, stack=(), marks=0):
        weight = (gain * rng.standard_normal((*stack, outputs, inputs)) / math.sqrt(inputs)).astype(dtype)
        weight[..., :marks, :] = 0
        bias = array(*stack, outputs, scale=0.1) if options.get("bias") else None
        if "bits" not in options:
            return Linear(put(weight), bias)
        weight = gk.quantize(weight, bits=options["bits"], group_size=64, device="cpu")
        return Linear(gk.QuantizedWeight(_packed=put(weight._packed), _format=weight._format), bias)

    def linears(*outputs):
        return tuple(linear(n, hidden) for n in ([sum(outputs)] if options.get("merged") else outputs))

    def norm(width=hidden):
        return Norm(array(width, scale=0.1, mean=float(not normed)), 1e-5, float(normed))

    def mlp():
        if not experts:
            return {"gate_up": linears(inner, inner), "down": linear(hidden, inner)}
        weight = 0.7 * rng.standard_normal((experts, hidden)) / math.sqrt(hidden)
        weight[:, :experts] = np.eye(experts)
        router = Linear(put(weight.astype(dtype)), array(experts, scale=0.3) if options.get("bias") else None)
        gate = {"interleaved": True, "alpha": 1.702, "limit": 1.5} if style == "gpt_oss" else {}
        return {
            "gate_up": (linear(2 * inner, hidden, stack=[experts]),),
            "down": linear(hidden, inner, 2.0, [experts], experts),
            "mixture": Mixture(
                router=router, top_k=options["top_k"], normalized=options.get("normalized", True), **gate
            ),
        }

    def block(i):
        half = options.get("rotated", dim) // 2
        angles = np.arange(positions)[:, None] * (1000.0 * (i + 1)) ** -(np.arange(half) / half)
        extras = {}
        if normed:
            extras = {"q_norm": norm(dim), "k_norm": norm(dim), "post_attention_norm": norm(), "post_mlp_norm": norm()}
            extras |= {"softcap": 3.0, "window": None if i else 5}
        if style == "gpt_oss":
            extras = {"sinks": array(heads), "window": None if i else 5}
        return Block(
            input_norm=norm(),
            qkv=linears(heads * dim, kv_heads * dim, kv_heads * dim),
            rotary=Rotary(*(put(f(angles).astype(np.float32)) for f in (np.cos, np.sin))),
            scale=0.2,
            output=linear(hidden, heads * dim, marks=experts),
            mlp_norm=norm(),
            activation=options.get("activation", "silu"),
            **mlp(),
            **extras,
        )

    embedding = rng.standard_normal((VOCABULARY, hidden))
    if experts:
        embedding[:, :experts] = 8 * (rng.random((VOCABULARY, experts)).argsort() < options["top_k"])
    return Description(
        embedding=put(embedding.astype(dtype)),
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


def _mlp(x, b):
    if (mixture := b.mixture) is None:
        gate, up = np.split(_linears(x, *b.gate_up), 2, -1)
        return _linears(ACTIVATIONS[b.activation](gate) * up, b.down)

    def of_each(x, layer):
        return x @ _wide(layer.weight).swapaxes(1, 2) + (0 if layer.bias is None else _wide(layer.bias)[:, None])

    odds = np.exp(_linears(x, mixture.router))
    chosen = odds * (odds >= np.sort(odds)[:, [-mixture.top_k]])
    shares = chosen / (chosen if mixture.normalized else odds).sum(1, keepdims=True)
    both, limit = of_each(x, *b.gate_up), mixture.limit or np.inf
    gate, up = (both[..., ::2], both[..., 1::2]) if mixture.interleaved else np.split(both, 2, -1)
    gate, up = gate.clip(None, limit), up.clip(-limit, limit)
    if b.activation == "swiglu_oai":
        inner = gate / (1 + np.exp(-mixture.alpha * gate)) * (up + 1)
    else:
        inner = ACTIVATIONS[b.activation](gate) * up
    return np.einsum("te,eth->th", shares, of_each(inner, b.down))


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
        sinks = 0 if b.sinks is None else np.exp(_wide(b.sinks))[:, None, None]
        attended = (weights @ v / (weights.sum(-1, keepdims=True) + sinks)).swapaxes(0, 1).reshape(count, -1)
        x = x + _norm(_linears(attended, b.output), b.post_attention_norm)
        x = x + _norm(_mlp(_norm(x, b.mlp_norm), b), b.post_mlp_norm)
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
