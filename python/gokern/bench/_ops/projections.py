"""`multi_linear` and `gated_linear`, whose peers multiply by one weight that was dequantised and joined beforehand.

`multi_linear` has `linear`'s bound. `gated_linear` carries each factor's bound through their product, so it allows for
the routes that round both factors. A case's title gives rows x outputs x inputs, as in `matmul`.
"""

import dataclasses
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import gokern as gk

from ..._runtime import _dtypes
from .._contender import Arguments, Contender
from .._record.cases import Case, Random, ResultOf, Setup
from .._record.dice import Dice, exact
from .._record.formula import Formula, widened
from .._record.record import Record
from .._record.rounding import Expected, convert, within
from .._record.samples import Example, New, Refusal, Sample, call, floats, shaped
from .._record.values import HALVES, Shape, normal, whole
from . import matmul, quantized


def _multi(torch: Any, x: Any, weights: Sequence[Any], biases: Any = None, out: Any = None) -> Any:
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    products = [torch.nn.functional.linear(x, weight, bias) for weight, bias in pairs]
    return products[0] if len(products) == 1 else torch.cat(products, -1)


def _numpy_multi(np: Any, x: Any, weights: Sequence[Any], biases: Any = None) -> Any:
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    products = [matmul.numpy_linear(np, x, weight, bias) for weight, bias in pairs]
    return products[0] if len(products) == 1 else np.concatenate(products, -1)


def _gated(
    torch: Any,
    x: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    activation: str | None = "silu",
    out: Any = None,
) -> Any:
    """If `up` is None, `gate` is the two joined."""
    functional = torch.nn.functional
    first = functional.linear(x, gate, gate_bias)
    first, second = first.chunk(2, -1) if up is None else (first, functional.linear(x, up, up_bias))
    if activation in ("relu", "silu"):  # not in place, which would be slower on half of each row
        first = getattr(functional, activation)(first)
    elif activation is not None:
        first = matmul.ACTIVATIONS[activation](functional, first)
    return torch.mul(first, second, out=out)


def _numpy_gated(
    np: Any, x: Any, gate: Any, up: Any, gate_bias: Any = None, up_bias: Any = None, activation: str | None = "silu"
) -> Any:
    first = matmul.numpy_linear(np, x, gate, gate_bias)
    first, second = np.split(first, 2, -1) if up is None else (first, matmul.numpy_linear(np, x, up, up_bias))
    return (first if activation is None else matmul.NUMPY_ACTIVATIONS[activation](np, first)) * second


def _values(weight: Any, dtype: str) -> Any:
    return convert(weight.values, dtype) if isinstance(weight, quantized.Weight) else weight


def _multi_reference(formula: Formula, x: Any, weights: Sequence[Any], biases: Any = None) -> Expected:
    dense = [_values(weight, x.dtype.name) for weight in weights]
    pairs = zip(dense, biases or [None] * len(dense), strict=True)
    bias = np.concatenate([np.zeros(len(weight), x.dtype) if bias is None else bias for weight, bias in pairs])
    return matmul.LINEAR.reference(formula.of(matmul.LINEAR), x, np.concatenate(dense), bias)


def _gated_reference(
    formula: Formula,
    x: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    activation: str | None = "silu",
) -> Expected:
    dtype, linear = x.dtype.name, dataclasses.replace(formula.of(matmul.LINEAR), exact=False)
    first = matmul.LINEAR.reference(linear, x, _values(gate, dtype), gate_bias, activation=activation)
    second = matmul.LINEAR.reference(linear, x, _values(up, dtype), up_bias)
    a, b = widened(dtype, first.wide, second.wide)
    if formula.exact:  # only a route that rounds once
        return matmul.exactly(a * b, dtype)
    carried = first.bound * np.abs(b) + second.bound * (np.abs(a) + first.bound)
    return within(dtype, a * b, np.nan_to_num(carried, nan=0, posinf=0))


def _multi_sample(new: New, shape: tuple[int, ...]) -> Sample:
    """The result has the shape, and of its columns the second and third weight have about a sixth each."""
    few, k = (shape[-1] + 3) // 6, matmul.INNER
    first = shape[-1] - 2 * few
    return call(
        new((*shape[:-1], k)), (new((first, k)), new((few, k)), new((few, k))), (new((first,)), None, new((few,)))
    )


def _slight(shape: Shape, dtype: str, seed: Any) -> Any:
    """Return a gate whose products stay where an activation is neither zero nor the identity."""
    return np.array(normal(shape, "float64", seed) / 32, dtype)


def _gated_sample(new: New, shape: tuple[int, ...], k: int = matmul.INNER) -> Sample:
    x, gate, up = new((*shape[:-1], k)), new((shape[-1], k), _slight), new((shape[-1], k))
    return call(x, gate, up, new(shape[-1:], normal), new(shape[-1:]))


def _draw_layers(dice: Dice, count: int, alike: bool) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """Return x, weights and biases. Most have the sizes and layouts that one launch serves."""
    grain, bits = dice.choice((1, 8, 8, 8)), dice.choice((0, 0, 0, 4, 8))
    k, sizes = grain * dice.size(400 // grain), [grain * dice.size(300 // grain) for _ in range(count)]

    def array(*shape: int) -> Any:
        return (
            dice.array(shape, whole)
            if grain == 1
            else dice.hold(whole(shape, dice.dtype, dice.getrandbits(32)), "dense")
        )

    sizes = sizes[:1] * count if alike else sizes
    weights = tuple(quantized.weight((n, k), dice.dtype, bits, 64) if bits else array(n, k) for n in sizes)
    x = dice.spoiled(dice.array((*dice.choice(((), (dice.size(3),))), dice.size(300), k), whole))
    return x, weights, tuple(dice.choice((None, array(n))) for n in sizes)


def _draw_gated(dice: Dice) -> Sample:
    x, weights, biases = _draw_layers(dice, 2, True)
    if dice.dtype == "float16":  # which a product of two sums could overflow
        x = dice.laid(x / np.float16(64))
    return call(x, *weights, *biases, activation=dice.choice((None, *matmul.ACTIVATIONS)))


def _given(shared: Arguments, operation: str) -> tuple[Any, list[Any], list[Any], dict[str, Any]]:
    """Return a call's x, weights and biases, and its other keywords."""
    names = ("x", "gate", "up", "gate_bias", "up_bias") if operation == "gated_linear" else ("x", "weights", "biases")
    given = dict(zip(names, shared.args, strict=False)) | shared.keywords
    x, *rest = (given.pop(name, None) for name in names)
    if operation == "gated_linear":
        return x, rest[:2], rest[2:], given
    return x, list(rest[0]), list(rest[1] or [None] * len(rest[0])), given


def _joined(x: Any, arrays: Sequence[Any]) -> Any:
    """Return weights or biases as one array of x's type."""
    dtype = _dtypes.name_of(x.dtype)
    dense = [gk.astype(gk.dequantize(each), dtype) if isinstance(each, gk.QuantizedWeight) else each for each in arrays]
    return importlib.import_module("torch").cat(dense) if hasattr(dense[0], "is_cuda") else np.concatenate(dense)


@dataclasses.dataclass(frozen=True)
class _Joining(Contender):
    """Joins each copy of the weights ahead of the timing, so that its own rotate as gokern's do."""

    operation: str = ""

    def joined(self, shared: Arguments) -> tuple[Any, Any, Any, dict[str, Any]]:
        """Return x, the weight, the bias and the other keywords."""
        x, weights, biases, keywords = _given(shared, self.operation)
        weights, bias = [_joined(x, [weight]) for weight in weights], None
        if any(each is not None for each in biases):
            bias = _joined(x, [gk.mul(w[:, 0], 0) if b is None else b for w, b in zip(weights, biases, strict=True)])
        return x, _joined(x, weights), bias, keywords

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        x, weight, bias, keywords = self.joined(shared)
        args = (x, weight, None, bias) if self.operation == "gated_linear" else (x, [weight], [bias])
        return super().bind(Arguments(args, keywords, shared.out))


class _OneProduct(_Joining):
    """gokern's own product with the joined weight, quantised again if the weights were. It has no gate."""

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (x, weight, bias, _), first = self.joined(shared), _given(shared, self.operation)[1][0]
        if isinstance(first, gk.QuantizedWeight):
            weight = gk.quantize(weight, bits=4 if first.bits == "mxfp4" else first.bits, group_size=first.group_size)
        return (x, weight, bias), {}


def _beside_one_product(eager: Contender, shared: Arguments) -> list[Contender]:
    assert isinstance(eager, _Joining)
    x, weights, _, _ = _given(shared, eager.operation)
    if not getattr(x, "is_cuda", False):
        return [eager]
    fn = gk.quantized_linear if isinstance(weights[0], gk.QuantizedWeight) else gk.linear
    return [
        eager,
        _OneProduct(f"gk.{fn.__name__}, joined", fn, takes_out=False, checked=False, operation=eager.operation),
    ]


def _joining(operation: str) -> Any:
    return lambda peer: _Joining(f"{peer.name}, joined", peer.fn, convert=peer.convert, operation=operation)


# The hidden size, the outputs of Q, K and V, and the feed-forward layer's size and activation.
_MODELS = {
    "Llama 3.2 1B": (2048, (2048, 512, 512), 8192, "silu"),
    "Llama 3.1 8B": (4096, (4096, 1024, 1024), 14336, "silu"),
    "Gemma 3 4B": (2560, (2048, 1024, 1024), 10240, "gelu_tanh"),
}


def _cases(setup: Setup, gated: bool) -> Iterable[Case]:
    dtype, operation = setup.usual_type, "gated_linear" if gated else "multi_linear"
    models = _MODELS if setup.full_size else {"a small model": (1024, (1024, 256, 256), 2048, "silu")}
    allowed = matmul.TOLERANCES[dtype] * (1 + gated)  # torch rounds both factors, and one multiplies the other's error
    for model, (k, heads, inner, activation) in models.items():
        dense = tuple(Random((n, k), dtype, scale=k**-0.5) for n in ((inner, inner) if gated else heads))
        for kind, weights in (dtype, dense), ("int4", tuple(ResultOf("quantize", each) for each in dense)):
            for rows in (1, 32, 4096) if setup.full_size else (1,):
                title = f"{operation} {kind} {rows}x{inner if gated else sum(heads)}x{k} of {model}"
                args = Random((rows, k), dtype), *(weights if gated else [list(weights)])
                keywords = {"activation": activation} if gated else {}
                yield Case(title, operation, args, out=False, keywords=keywords, rtol=allowed, atol=allowed)


def _refused(name: str, error: type[Exception], words: tuple[str, ...], make: Any) -> Example:
    return Example(name, lambda new: call(new((3, 4)), *make(new)), refused=Refusal(error, words))


MULTI_LINEAR = Record(
    "multi_linear",
    torch=_multi,
    numpy=_numpy_multi,
    reference=_multi_reference,
    sample=_multi_sample,
    examples=[
        _refused("no weights", ValueError, ("0 weights", "1 to 3"), lambda new: [()]),
        _refused("four weights", ValueError, ("4 weights", "1 to 3"), lambda new: [(new((2, 4)),) * 4]),
        _refused("one array", TypeError, ("weights", "list or a tuple"), lambda new: [new((2, 2, 4))]),
        _refused("too few biases", ValueError, ("2 weights and 1 biases",), lambda new: [(new((2, 4)),) * 2, (None,)]),
        _refused("a weight of None", TypeError, ("weights[1] is None",), lambda new: [(new((2, 4)), None)]),
        _refused(
            "other inputs",
            ValueError,
            ("weights[1]", "(2, 5)", "(outputs, 4)"),
            lambda new: [(new((2, 4)), new((2, 5)))],
        ),
        _refused("a short bias", ValueError, ("biases[0]", "(1,)", "(2,)"), lambda new: [(new((2, 4)),), (new((1,)),)]),
        _refused("bytes", TypeError, ("weights[0]", "uint8"), lambda new: [(new((2, 4), dtype="uint8"),)]),
    ],
    draw=lambda dice: exact(call(*_draw_layers(dice, dice.choice((1, 2, 3, 3)), False))),
    serves={"wgmma": HALVES},
    traced=lambda new, shape: call(
        new(shape), tuple(new((n, shape[-1])) for n in (5, 3, 3)), (new((5,)), None, new((3,)))
    ),
    edge_cases=[
        call(floats(4), (floats(2, 4),)),
        call(floats(2, 0, 4), (floats(2, 4), floats(0, 4)), (None, floats(0))),
    ],
    cases={"projections": lambda setup: _cases(setup, False)},
    adapt=_joining("multi_linear"),
    torch_peers=_beside_one_product,
    tolerance=matmul.tolerance,
)
GATED_LINEAR = Record(
    "gated_linear",
    torch=_gated,
    numpy=_numpy_gated,
    reference=_gated_reference,
    sample=_gated_sample,
    examples=[
        _refused("unequal weights", ValueError, ("2 outputs", "up has 3"), lambda new: [new((2, 4)), new((3, 4))]),
        _refused("a batch of weights", ValueError, ("gate", "(1, 2, 4)"), lambda new: [new((1, 2, 4)), new((2, 4))]),
    ],
    draw=_draw_gated,
    serves={"wgmma": HALVES},
    derivatives=lambda sample: 1 if sample.keywords.get("activation", "silu") else 2,
    traced=lambda new, shape: _gated_sample(new, shape, shape[-1]),
    edge_cases=[
        *(shaped((3, 4), (2, 4), (2, 4), activation=name) for name in (None, "relu", "gelu", "gelu_tanh")),
        shaped((4,), (2, 4), (2, 4), (2,)),
    ],
    saves=lambda *tensors: tensors,  # where torch keeps the two products
    cases={"projections": lambda setup: _cases(setup, True)},
    fuses=True,
    adapt=_joining("gated_linear"),
    torch_peers=_beside_one_product,
    tolerance=matmul.tolerance,
)
