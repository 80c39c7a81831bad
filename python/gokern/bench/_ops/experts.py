"""`grouped_linear` and `moe`. Their peer is `torch._grouped_mm` where that serves, and else a loop over the experts.

`grouped_linear` has `linear`'s bound. `moe` carries that through the gate and the second product, and allows for the
roundings between them.
"""

import dataclasses
import functools
import importlib
import math
from typing import Any

import numpy as np

import gokern as gk

from .._contender import Arguments, Contender
from .._record import expert_cases
from .._record.dice import Dice, exact
from .._record.formula import Formula, widened
from .._record.mixtures import OAI, Gate, affine, groups
from .._record.record import Record
from .._record.rounding import Expected, eps, ulp, within
from .._record.samples import Example, New, Refusal, Sample, call, floats
from .._record.values import HALVES, Shape, normal, whole
from . import matmul, projections, quantized

_EXPERTS = 3


def _grouped(xp: Any, x: Any, weight: Any, offsets: Any, bias: Any = None, out: Any = None) -> Any:
    """For NumPy and torch."""
    shape = len(x), weight.shape[1]
    result = np.zeros(shape, x.dtype) if xp is np else x.new_zeros(shape)
    for expert, rows in groups(offsets, len(x)):
        result[rows] = affine(x[rows], weight, bias, expert)
    return result


def _activate(xp: Any, name: str, x: Any) -> Any:
    if xp is np:
        return 1 / (1 + np.exp(-x)) if name == "sigmoid" else matmul.NUMPY_ACTIVATIONS[name](np, x)
    functional = xp.nn.functional
    return functional.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(functional, name)(x)


def _moe(
    xp: Any,
    x: Any,
    gate_up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    residual: Any = None,
    out: Any = None,
    **gate: Any,
) -> Any:
    """For NumPy and torch."""
    shape = *experts.shape, x.shape[1]
    results = np.zeros(shape, x.dtype) if xp is np else x.new_zeros(shape)
    for expert in range(len(down)):
        chosen = xp.where(experts == expert)
        both = affine(x[chosen[0]], gate_up, gate_up_bias, expert)
        activated, up = Gate(**gate).factors(both, functools.partial(_activate, xp))
        weighted = affine(activated * up, down, down_bias, expert) * weights[chosen][:, None]
        results[chosen] = weighted if xp is np else weighted.to(x.dtype)
    return results.sum(1) if residual is None else results.sum(1) + residual


def _by_grouped_mm(torch: Any, x: Any, weight: Any, offsets: Any) -> Any:
    """Every row is in a group."""
    return torch._grouped_mm(x, weight.mT, offs=offsets[1:].int())


def _moe_by_grouped_mm(
    torch: Any, x: Any, gate_up: Any, down: Any, experts: Any, weights: Any, *biases: Any, **gate: Any
) -> Any:
    """As transformers arranges it. Every choice names an expert."""
    keys, order = experts.flatten().sort()
    ends = torch.histc(keys.int(), len(down), 0, len(down) - 1).cumsum(0, dtype=torch.int32)

    def layer(rows: Any, weight: Any, number: int) -> Any:
        product = torch._grouped_mm(rows, weight.mT, offs=ends)
        return product + biases[number][keys] if biases else product

    both = layer(x[order // experts.size(1)], gate_up, 0)
    activated, up = Gate(**gate).factors(both, functools.partial(_activate, torch))
    results = layer(activated * up, down, 1) * weights.flatten()[order, None]
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return results[positions].view(*experts.shape, -1).sum(1).to(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Dequantizing(Contender):
    """Dequantises each copy of the weights ahead of the timing."""

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        x = shared.args[0]
        args = [projections._joined(x, [arg]) if isinstance(arg, gk.QuantizedWeight) else arg for arg in shared.args]
        return super().bind(shared._replace(args=tuple(args)))


def _adapted(fast: Any, counts: tuple[int, ...], peer: Contender) -> Contender:
    """Let torch take `fast` where it serves, which includes having one of those numbers of arguments."""
    if peer.name != "torch":
        return _Dequantizing(peer.name, peer.fn, convert=peer.convert)
    torch, loop = importlib.import_module("torch"), peer.fn

    def best(x: Any, weight: Any, *others: Any, **keywords: Any) -> Any:
        plain = len(others) + 2 in counts and not any(torch.is_tensor(value) for value in keywords.values())
        if plain and x.is_cuda and x.dtype == torch.bfloat16 and weight.size(1) % 16 == 0 and weight.size(2) % 8 == 0:
            return fast(torch, x, weight, *others, **keywords)
        return loop(x, weight, *others, **keywords)

    return _Dequantizing(peer.name, best, convert=peer.convert, takes_out=False)


def _sizes(x: Any, weight: Any, bias: Any, expert: int) -> Any:
    """Return the sums of the sizes of a layer's terms."""
    return np.abs(x) @ np.abs(weight[expert]).T + (0 if bias is None else np.abs(bias[expert]))


def _grouped_reference(formula: Formula, x: Any, weight: Any, offsets: Any, bias: Any = None) -> Expected:
    dtype, valid = x.dtype.name, list(groups(offsets, len(x)))
    x, weight, bias = widened(dtype, x, projections._values(weight, dtype), bias)
    wide = np.full((len(x), weight.shape[1]), 0 if len(valid) == len(weight) else np.nan, x.dtype)
    sizes = np.zeros_like(wide)
    for expert, rows in valid:
        wide[rows], sizes[rows] = affine(x[rows], weight, bias, expert), _sizes(x[rows], weight, bias, expert)
    return matmul.exactly(wide, dtype) if formula.exact else matmul.bounded(dtype, wide, sizes, x.shape[1])


def _moe_reference(
    _: Formula,
    x: Any,
    gate_up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    residual: Any = None,
    **settings: Any,
) -> Expected:
    dtype, gate = x.dtype.name, Gate(**settings)
    layers = projections._values(gate_up, dtype), projections._values(down, dtype), gate_up_bias, down_bias
    x, weights, residual, gate_up, down, gate_up_bias, down_bias = widened(dtype, x, weights, residual, *layers)
    wide = _moe(np, x, gate_up, down, experts, weights, gate_up_bias, down_bias, residual, **settings)
    wide[((experts < 0) | (experts > len(down))).any(1)] = np.nan
    share = (8 + max(down.shape[1:]) ** 0.5 / 2) * eps(dtype)
    bound = share * np.abs(wide) + (0 if residual is None else share * np.abs(residual))
    for expert in range(len(down)):
        chosen = np.where(experts == expert)
        both = affine(x[chosen[0]], gate_up, gate_up_bias, expert)
        of_gate, of_up = gate.halves(share * _sizes(x[chosen[0]], gate_up, gate_up_bias, expert) + ulp(both, dtype) / 2)
        activated, up = gate.factors(both, functools.partial(_activate, np))
        hidden = activated * up
        of_hidden = 1.2 * of_gate * (np.abs(up) + of_up) + np.abs(activated) * of_up + ulp(hidden, dtype)
        of_result = of_hidden @ np.abs(down[expert]).T + share * _sizes(hidden, down, down_bias, expert)
        of_result += ulp(affine(hidden, down, down_bias, expert), dtype) / 2
        np.add.at(bound, chosen[0], of_result * np.abs(weights[chosen])[:, None])
    return within(dtype, wide, np.nan_to_num(bound, nan=0, posinf=0))


def _offsets(rows: int) -> Any:
    """The second expert has no rows."""
    return np.array([0, rows // 3, rows // 3, rows], "int32")


def _matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _grouped_sample(new: New, shape: tuple[int, ...], k: int = matmul.INNER) -> Sample:
    rows, n = _matrix(shape)
    return call(new((rows, k)), new((_EXPERTS, n, k)), _offsets(rows), new((_EXPERTS, n)))


def _unit(shape: Shape, dtype: str, seed: Any) -> Any:
    """Return a weight whose products with `random` values are near 1."""
    return np.array(normal(shape, "float64", seed) / (10 * max(shape[-1], 1) ** 0.5), dtype)


def _moe_sample(new: New, shape: tuple[int, ...], inner: int = 8, top_k: int = 2) -> Sample:
    tokens, width = _matrix(shape)
    x, gate_up = new((tokens, width)), new((_EXPERTS, 2 * inner, width), _unit)
    routing = new.indices((tokens, top_k), _EXPERTS + 1), new((tokens, top_k), normal)
    return call(x, gate_up, new((_EXPERTS, width, inner), normal), *routing)


def _oai_sample(new: New, shape: tuple[int, ...]) -> Sample:
    sample, width = _moe_sample(new, shape), _matrix(shape)[1]
    biases = new((_EXPERTS, 16), normal), new((_EXPERTS, width), normal)
    settings = {"activation": OAI, "interleaved": True, "limit": 1.5}
    return call(*sample.args, *biases, residual=new(sample.args[0].shape), **settings)


def _draw_grouped(dice: Dice) -> Sample:
    grain, experts, rows = dice.choice((1, 8, 8)), dice.size(9), dice.size(400)
    shape = experts, grain * dice.size(300 // grain), grain * dice.size(300 // grain)
    bits = dice.choice((0, 0, 0, 4, 8, "fp8"))
    weight = quantized.weight(shape, dice.dtype, bits, 64) if bits else dice.array(shape, whole)
    offsets = np.array(sorted(dice.randrange(rows + 1) for _ in range(experts + 1)), dice.choice(("int32", "int64")))
    x, bias = dice.spoiled(dice.array((rows, shape[2]), whole)), dice.choice((None, dice.array(shape[:2], whole)))
    return exact(call(x, weight, dice.laid(offsets), bias))


def _draw_moe(dice: Dice) -> Sample:
    grain = dice.choice((1, 8, 64))
    tokens, width, inner = dice.size(200), grain * dice.size(256 // grain), grain * dice.size(128 // grain)
    experts, top_k = dice.size(9), dice.size(4)
    choices = New(dice.dtype, seed=dice.getrandbits(32)).indices((tokens, top_k), experts + 1)
    layers = dice.array((experts, 2 * inner, width), _unit), dice.array((experts, width, inner), _unit)
    optional = dice.maybe(
        gate_up_bias=dice.array((experts, 2 * inner), normal),
        down_bias=dice.array((experts, width), normal),
        residual=dice.array((tokens, width), normal),
        activation=dice.choice((OAI, *matmul.ACTIVATIONS)),
        interleaved=True,
        limit=1.25,
    )
    x = dice.spoiled(dice.array((tokens, width)))
    return call(x, *layers, dice.laid(choices), dice.array((tokens, top_k), normal), **optional)


def _at_offsets(name: str, offsets: list[Any], dtype: str = "int64", **outcome: Any) -> Example:
    return Example(name, lambda new: call(new((9, 8)), new((4, 8, 8)), np.array(offsets, dtype)), **outcome)


def _routed(name: str, choices: list[list[int]], dtype: str = "int64", **outcome: Any) -> Example:
    def sample(new: New) -> Sample:
        x, gate_up, down, _, weights = _moe_sample(new, (len(choices), 8)).args
        return call(x, gate_up, down, np.array(choices, dtype), weights)

    return Example(name, sample, **outcome)


def _changed(name: str, place: int, shape: Shape, *words: str) -> Example:
    def sample(new: New) -> Sample:
        args = [*_oai_sample(new, (2, 4)).args]
        return call(*args[:place], new(shape), *args[place + 1 :])

    return Example(name, sample, refused=Refusal(ValueError, words))


_UNORDERED = Refusal(ValueError, ("offsets[", "must not decrease", "9 rows"))
_SERVES = {"mma": HALVES, "wgmma": HALVES}

GROUPED_LINEAR = Record(
    "grouped_linear",
    torch=_grouped,
    numpy=_grouped,
    reference=_grouped_reference,
    sample=_grouped_sample,
    examples=[
        _at_offsets("rows in no group", [2, 4, 4, 5, 7]),
        _at_offsets("one expert with every row", [0, 0, 9, 9, 9]),
        _at_offsets("an offset past the rows", [0, 3, 2**32 + 4, 6, 9], refused_on_cpu=_UNORDERED),
        _at_offsets("a negative offset", [-(2**31), 3, 4, 6, 9], "int32", refused_on_cpu=_UNORDERED),
        _at_offsets("offsets that decrease", [0, 2, 7, 4, 9], refused_on_cpu=_UNORDERED),
        _at_offsets("too few offsets", [0, 2, 4, 9], refused=Refusal(ValueError, ("offsets", "(5,)", "4 experts"))),
        _at_offsets("offsets of floats", [0] * 5, "float32", refused=Refusal(TypeError, ("offsets", "int32 or int64"))),
    ],
    draw=_draw_grouped,
    serves=_SERVES,
    traced=lambda new, shape: _grouped_sample(new, shape, shape[-1] + 4),
    edge_cases=[
        call(floats(5, 4), floats(2, 3, 4), np.array([1, 1, 4]), floats(2, 3)),
        call(floats(0, 4), floats(2, 3, 4), np.zeros(3, "int32"), floats(2, 3)),
    ],
    saves=lambda x, weight, offsets, *_: [offsets],  # which torch's loop has read
    cases={"experts": expert_cases.grouped_cases},
    adapt=functools.partial(_adapted, _by_grouped_mm, (3,)),
    tolerance=matmul.tolerance,
)
MOE = Record(
    "moe",
    torch=_moe,
    numpy=_moe,
    reference=_moe_reference,
    sample=_moe_sample,
    examples=[
        Example("the gate of gpt-oss", lambda new: _oai_sample(new, (5, 8))),
        _routed("one expert with every token", [[1, 1]] * 3),
        _routed("no expert at all", [[3, 3]] * 2),
        *(
            _routed(f"the {dtype} expert {key}", [[0, 2], [1, key], [2, 3]], dtype, refused_on_cpu=refusal)
            for dtype, key in (("int64", 4), ("int64", 2**32 + 1), ("int32", -1))
            for refusal in [Refusal(ValueError, (f"experts has {key}", "0 to 3"))]
        ),
        _changed("a wider gate", 1, (3, 16, 5), "(3, 16, 5)", "(E, 2I, H)"),
        _changed("fewer experts below", 2, (2, 4, 8), "down_bias", "(2, 4)"),
        _changed("one matrix", 2, (4, 8), "down", "(experts, outputs, inputs)"),
        _changed("too few weights", 4, (2, 1), "weights", "(2, top_k)"),
        _changed("a short bias", 5, (3, 8), "gate_up_bias", "(3, 16)"),
    ],
    draw=_draw_moe,
    serves=_SERVES,
    derivatives=1,
    edge_cases=[
        _oai_sample(New("float64"), (3, 4)),
        *(
            call(
                floats(3, 4), floats(3, 4, 4), floats(3, 4, 2), np.array([[0, 2], [2, 2], [3, 0]]), floats(3, 2), **gate
            )
            for gate in ({"activation": name, "limit": 0.75} for name in matmul.ACTIVATIONS)
        ),
        call(floats(0, 4), floats(2, 4, 4), floats(2, 4, 2), np.zeros((0, 2), "int32"), floats(0, 2)),
    ],
    saves=lambda *tensors: tensors,
    cases={"experts": expert_cases.moe_cases, "backward": expert_cases.backward_cases},
    fuses=True,
    adapt=functools.partial(_adapted, _moe_by_grouped_mm, (5, 7)),
    tolerance=matmul.tolerance,
)
