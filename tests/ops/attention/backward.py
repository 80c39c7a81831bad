"""Calls of attention's two passes, checked element by element against float64.

A gradient may be off by one unit in the last place, plus what follows from these: ROUNDINGS roundings of each term in
the type computed in, grown by the size of its score as in the forward pass; and in 16 bits, about seven standard
deviations of the rounding of P, of dS, and of the result from which delta is computed.
"""

import dataclasses
import math

import numpy as np
import torch

import gokern as gk
from gokern._call import _entry
from gokern.bench._ops.attention.dense import mask_values
from gokern.bench._ops.attention.formulas import torch_attention, visible
from gokern.bench._record.formula import ROUNDINGS
from gokern.bench._record.rounding import eps, ulp
from gokern.bench._record.values import HALVES, normal
from gokern.torch._ops._attention_formula import kept
from support.backends import TORCH
from support.layouts import holding
from support.sanitizer import tma_stores

SEED = 0x1234_5678_9ABC_DEF1


@dataclasses.dataclass(frozen=True)
class Passes:
    """Where the passes run, and by which kernels."""

    backend: object
    variant: str
    dtype: str
    dim: int = 64
    value_dim: int | None = None
    knobs: tuple = ()
    deterministic: bool = False
    forward: str = "default"

    def __str__(self):
        words = self.backend, self.variant, self.dtype, self.dim, self.value_dim, *(f"{k}={v}" for k, v in self.knobs)
        return "-".join(str(word) for word in (*words, self.deterministic and "ordered") if word)

    @property
    def marks(self):
        return self.backend.marks

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def tuned(self, **knobs):
        return self.but(knobs=tuple(knobs.items()))

    def call(self, name, variant, args):
        self.backend.require(variant)
        knobs = dict(self.knobs) if name.endswith("backward") else {}
        args = [
            self.backend.put(holding(x, guard=0) if isinstance(x, np.ndarray) and x.base is None else x) for x in args
        ]
        with tma_stores(self.backend is TORCH):
            found = _entry.call(name, None, self.backend.options.get("device"), gk.variant(variant, **knobs), *args)
            return [np.array(self.backend.to_numpy(x)) for x in found]

    def run(
        self,
        name,
        arrays,
        grad,
        grad_lse=None,
        *,
        causal=False,
        window=None,
        scale=None,
        softcap=None,
        sinks=None,
        dropout=None,
    ):
        """Return the result, the gradients of q, k and v, and any terms of the sinks'."""
        causal = "bottom_right" if causal is True else causal or None
        args = *arrays, causal, window, scale, softcap, sinks, 1, dropout, dropout and np.int64([SEED])
        out, lse = self.call(name, self.forward, (*args, None))
        return out, *self.call(
            f"{name}_backward", self.variant, (*args, out, lse, grad, grad_lse, int(self.deterministic))
        )

    def operands(self, rows, key_rows):
        """Return q, k, v and the result's gradient."""
        value_dim = self.value_dim or self.dim
        shapes = (*rows, self.dim), (*key_rows, self.dim), (*key_rows, value_dim), (*rows, value_dim)
        return [normal(shape, self.dtype, seed) for seed, shape in enumerate(shapes)]

    def check(
        self, queries, keys, *, batch=1, heads=(2, 1), lengths=None, mask=None, with_lse=False, layout=None, **options
    ):
        """Keys that no query sees hold NaN. `mask` is an array or its type."""
        q, k, v, grad = self.operands((batch, heads[0], queries), (batch, heads[1], keys))
        seen = visible(torch.empty(q.shape), torch.empty(k.shape), kv_lengths=lengths, **_visibility(options))
        origins = seen.any(2, keepdim=True).int().argmax(3, keepdim=True) if keys else 0
        mask = mask_values((batch, 1, queries, keys), mask) if isinstance(mask, str) else mask
        grad_lse = normal(q.shape[:3], "float32", 5) if with_lse else None
        want = self.expected(q, k, v, grad, grad_lse, seen, torch.arange(keys) - origins, mask, **options)
        for x in k, v:
            x[np.broadcast_to(~seen.any(2).numpy(), x.shape[:3])] = np.nan
        if layout:
            q, k, v, grad = (holding(x, layout) for x in (q, k, v, grad))
        arrays = q, k, v, mask, None if lengths is None else np.int32(lengths)
        self.judge(self.run("attention", arrays, grad, grad_lse, **options), want)

    def check_packed(self, offsets, key_offsets=None, *, heads=(2, 1), poisoned=None, with_lse=False, **options):
        """Tokens in no sequence hold NaN, and so does the sequence `poisoned`, whose own gradients are not judged."""
        ends = key_offsets or offsets
        q, k, v, grad = self.operands((offsets[-1] + 3, heads[0]), (ends[-1] + 3, heads[1]))
        seen, places = (
            torch.zeros(1, 1, len(q), len(k), dtype=torch.bool),
            torch.zeros(len(q), len(k), dtype=torch.int64),
        )
        for i in range(len(offsets) - 1):
            rows, columns = slice(*offsets[i : i + 2]), slice(*ends[i : i + 2])
            own = visible(
                torch.empty(1, 1, len(q[rows]), 1), torch.empty(1, 1, len(k[columns]), 1), **_visibility(options)
            )
            seen[:, :, rows, columns] = own
            places[rows] = torch.arange(len(k)) - ends[i] - (own.any(2).int().argmax() if own.numel() else 0)
        grad_lse = normal((heads[0], len(q)), "float32", 5) if with_lse else None
        used, keys_used = np.zeros(len(q), bool), seen.any(2)[0, 0].numpy()
        used[offsets[0] : offsets[-1]] = True
        grad[~used] = 0
        if with_lse:
            grad_lse[:, ~used] = 0
        dense = [x.swapaxes(0, 1)[None] for x in (q, k, v, grad)]
        want = self.expected(*dense, None if grad_lse is None else grad_lse[None], seen, places, None, **options)
        rows, columns = (slice(0) if poisoned is None else slice(*x[poisoned : poisoned + 2]) for x in (offsets, ends))
        q[~used] = grad[~used] = k[~keys_used] = v[~keys_used] = q[rows] = grad[rows] = k[columns] = v[columns] = np.nan
        arrays = q, k, v, np.int32(offsets), key_offsets and np.int64(key_offsets)
        found = [x.copy() for x in self.run("attention_varlen", arrays, grad, grad_lse, **options)]
        found = [x.swapaxes(0, 1)[None] for x in found[:4]] + [x[None] for x in found[4:]]
        for got, (exact, _), spoiled in zip(found, want, (rows, rows, columns, columns), strict=False):
            got[:, :, spoiled] = exact[:, :, spoiled].numpy()
        self.judge(found, want)

    def expected(
        self, q, k, v, grad, grad_lse, seen, places, mask, *, scale=None, softcap=None, sinks=None, dropout=None, **_
    ):
        """Return what `run` does, in float64 and each with its bound. autograd gives the values."""
        q, k, v, grad, grad_lse, sinks = (
            None if x is None else torch.from_numpy(x.astype(np.float64)).requires_grad_()
            for x in (q, k, v, grad, grad_lse, sinks)
        )
        addend = torch.zeros(seen.shape, dtype=torch.float64)
        if mask is not None:
            addend = addend + torch.from_numpy(
                np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
            )
        addend, scale = addend.masked_fill(~seen, -math.inf), max(self.dim, 1) ** -0.5 if scale is None else scale
        identity = torch.eye(k.size(2), dtype=torch.float64).expand(*k.shape[:3], -1)
        p, lse = torch_attention(
            torch, q, k, identity, mask=addend, scale=scale, softcap=softcap, sinks=sinks, return_lse=True
        )
        gains = kept(q, places, dropout, torch.tensor([SEED])).double() / max(1 - dropout, 1e-300) if dropout else 1
        group = q.size(1) // k.size(1)
        keys, values = (x.repeat_interleave(group, 1) for x in (k, v))
        out = p * gains @ values
        total = (out * grad).sum() + (0 if grad_lse is None else (lse.nan_to_num(0, 0, 0) * grad_lse).sum())
        exact = out, *torch.autograd.grad(total, [x for x in (q, k, v, sinks) if x is not None], materialize_grads=True)

        with torch.no_grad():
            spread = 1.5 * torch.finfo(getattr(torch, self.dtype)).eps * (self.dtype in HALVES)
            sizes = (q.abs() @ keys.abs().mT * abs(scale) + addend.abs()).masked_fill(addend.abs() > 1e30, 0)
            errors = ROUNDINGS * eps(self.dtype) * (1 + sizes + (p * sizes).sum(3, keepdim=True))
            weights, tiny = p * gains, torch.finfo(getattr(torch, self.dtype)).tiny * (p > 0)

            def bound(terms, errors, x):
                return errors @ x.abs() + spread * (terms.square() @ x.square()).sqrt()

            out_bound = bound(weights + tiny, weights * errors, values)
            beyond = 0 if grad_lse is None else grad_lse[..., None]
            delta, delta_size = (
                (grad * out).sum(3, True) - beyond,
                (grad.abs() * (weights @ values.abs())).sum(3, True) + abs(beyond),
            )
            delta_error = (grad * (out_bound + spread * out.abs())).norm(dim=3, keepdim=True)
            ds = (p * (gains * (grad @ values.mT) - delta)).abs() + tiny
            ds_error = p * (errors * (gains * (grad.abs() @ values.abs().mT) + delta_size) + delta_error)
            dk_bound, dv_bound = (
                abs(scale) * bound(ds.mT, ds_error.mT, q),
                bound((weights + tiny).mT, (weights * errors).mT, grad),
            )
            bounds = [
                out_bound,
                abs(scale) * bound(ds, ds_error, keys),
                *(x.unflatten(1, (-1, group)).sum(2) for x in (dk_bound, dv_bound)),
            ]
            if sinks is not None:
                share = (sinks[:, None] - lse).exp().nan_to_num(0)[..., None]
                slack = (
                    ROUNDINGS * eps(self.dtype) * (1 + lse.abs().nan_to_num(0, 0)[..., None] + (p * sizes).sum(3, True))
                )
                bounds.append((share * (delta_error + slack * delta_size)).sum((0, 2, 3)))
        return [(x.detach(), limit) for x, limit in zip(exact, bounds, strict=True)]

    def judge(self, found, want):
        for name, got, (exact, bound) in zip(("out", "dq", "dk", "dv", "dsinks"), found, want, strict=False):
            wide = got.astype(np.float64).sum((0, 2)) if name == "dsinks" else got.astype(np.float64)
            limit = bound.numpy() + ulp(exact.numpy(), got.dtype.name) * (exact.numpy() != 0)
            wrong = np.argwhere(~(np.abs(wide - exact.numpy()) <= limit))
            at = tuple(wrong[0]) if len(wrong) else None
            assert at is None, f"{name} has {len(wrong)} wrong, as at {at}: {wide[at]}, not {exact[at]} ± {limit[at]}"


def _visibility(options):
    return {name: options[name] for name in ("causal", "window") if name in options}


def check_shapes(passes):
    """All that one set of kernels serves."""
    passes.check(150, 270, causal=True)
    passes.check(70, 135, heads=(2, 2), scale=-0.2, with_lse=True, sinks=np.float32([1, -np.inf]).astype(passes.dtype))
    passes.check(140, 290, batch=3, heads=(1, 1), causal=True, window=37, lengths=[283, 0, 5])
    passes.check(133, 20, causal="top_left", window=3)


def check_huge_scores(passes):
    """Each softmax is one key's. Its log-sum-exp is far too coarse to give that a probability of 1."""
    q, k, v, grad = passes.operands((1, 1, 20), (1, 1, 30))
    *_, dv = passes.run("attention", (q, k, v, None, None), grad, scale=1e9)
    chosen = np.eye(30)[(q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3)).argmax(3)]
    want = chosen.swapaxes(2, 3) @ grad.astype(np.float64)
    assert (np.abs(dv.astype(np.float64) - want) <= ulp(want, passes.dtype) + 32 * eps(passes.dtype)).all()


def check_options(passes):
    """A second set, with a mask, a softcap and dropout. One row of the mask is all but the lowest number."""
    mask = mask_values((2, 2, 70, 150), "float32")
    mask[0, :, 3], mask[1, 0, 5] = -1e38, -np.inf
    options = {"softcap": 1.5, "dropout": 0.3, "sinks": np.array([0.5, -np.inf], passes.dtype), "with_lse": True}
    passes.check(70, 150, batch=2, mask=mask, causal=True, window=45, lengths=[150, 61], **options)


def check_packed(passes, **options):
    """A third."""
    passes.check_packed([2, 72, 72, 73, 210, 215], causal=True, poisoned=2, **options)
    passes.check_packed(
        [0, 5, 5, 80, 90],
        [1, 150, 160, 200, 200],
        causal=True,
        window=21,
        with_lse=True,
        sinks=np.array([0.5, 2], passes.dtype),
        **options,
    )


def check_invalid_offsets(passes, **options):
    q, k, v, grad = passes.operands((40, 2), (40, 1))
    for offsets in ([0, 30, 20, 40], None), ([0, 10, 20, 40], [0, 40, 0, 40]), ([0, 2**31 - 1], None):
        _, *gradients = passes.run(
            "attention_varlen", (q, k, v, *(x and np.int32(x) for x in offsets)), grad, **options
        )
        assert all(np.isnan(x.astype(np.float32)).all() for x in gradients)
