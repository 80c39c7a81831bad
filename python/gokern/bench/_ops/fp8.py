"""Quantising to FP8, and products of FP8 operands, whose peer on a GPU is `torch._scaled_mm`.

A product's title gives rows x outputs x inputs, as in `matmul`.
"""

import dataclasses
import functools
import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._runtime import _dtypes
from .._contender import Arguments, Contender
from .._record.cases import Case, Random, ResultOf, Setup
from .._record.dice import Dice, exact
from .._record.formula import Formula
from .._record.record import Record, Topic
from .._record.rounding import Expected, compute_type, convert, eps, joined, ulp, within
from .._record.samples import Example, New, Refusal, Sample, call
from .._record.values import Shape, normal, whole
from . import matmul, quantized

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SIDE = 128
BLOCKS = [(rows, columns) for rows in (1, SIDE, None) for columns in (1, SIDE, None)]

_LARGEST = {E4M3: 448, E5M2: 57344}
_TRACED_APART: Mapping[Topic, str] = {"tracing": "FP8 has no float64 twin; tests/ops/fp8 traces it"}

Block = tuple[int | None, int | None]


def _sides(shape: Shape, block: Block) -> list[tuple[int, int]]:
    """Return each axis that blocks cut, with their side along it."""
    return [(axis, block[axis] or max(shape[axis], 1)) for axis in range(-min(len(shape), 2), 0)]


def spread(scales: Any, shape: Shape) -> Any:
    """Return scales that broadcast to an operand."""
    for axis in range(-min(scales.ndim, 2), 0) if math.prod(scales.shape) != 1 else ():
        if scales.shape[axis] not in (1, shape[axis]):
            scales = scales[(..., np.arange(shape[axis]) // SIDE, *[slice(None)] * (-1 - axis))]
    return scales.reshape(()) if math.prod(scales.shape) == 1 else scales


def _scales(x: Any, block: Block, dtype: str) -> Any:
    largest = np.abs(x)
    for axis, side in _sides(x.shape, block):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], side), axis)
    return np.where(np.isfinite(largest), np.maximum(largest / _LARGEST[dtype], 2.0**-126), np.nan).astype(x.dtype)


def _quantized(_: Formula, x: Any, *, block: Block = (1, None), dtype: str = E4M3) -> Expected:
    x = convert(x, "float32")
    scales = _scales(x, block, dtype)
    return joined(Expected((x / spread(scales, x.shape)).astype(dtype)), Expected(scales))


def _nearly_quantized(wide: Any, stored: str, block: Block = (1, None), dtype: str = E4M3) -> tuple[Expected, ...]:
    """The values may each be off by a unit of their own type and a few of float32, and so may a block's largest."""
    stored = "float32" if stored == "float64" else stored
    wide = np.where(np.isfinite(convert(wide, stored)), wide, np.nan)
    scales, largest = _scales(wide, block, dtype), _LARGEST[dtype]
    of_scales = ulp(scales * largest, stored) / largest + 32 * eps(stored) * scales
    each, of_each = spread(scales, wide.shape), spread(of_scales, wide.shape)
    codes = wide / each
    moved = (ulp(wide, stored) + np.abs(codes) * of_each) / np.maximum(each - of_each, 0)
    bound = np.nan_to_num(ulp(np.abs(codes) + moved, dtype) / 2 + moved + 32 * eps(stored) * largest, posinf=largest)
    return Expected(codes.astype(dtype), codes, bound), within("float32", scales, of_scales)


def _normed(
    _: Formula, x: Any, weight: Any = None, eps: float = 1e-6, *, residual: Any = None, offset: float = 0, **format: Any
) -> Expected:
    total = x if residual is None else convert(x.astype(compute_type(x.dtype.name)) + residual, residual.dtype.name)
    wide = total.astype(np.float64)
    wide = wide / np.sqrt(np.sum(wide * wide, -1, keepdims=True) / max(x.shape[-1], 1) + eps)
    wide = wide if weight is None else wide * (weight.astype(np.float64) + offset)
    return joined(*_nearly_quantized(wide, x.dtype.name, **format), *[Expected(total)] * (residual is not None))


def _activated(activation: str | None, wide: Any) -> Any:
    if activation is None:
        return wide
    torch = importlib.import_module("torch")
    return matmul.ACTIVATIONS[activation](torch.nn.functional, torch.tensor(wide)).numpy()


def _gated_values(_: Formula, gate: Any, up: Any, *, activation: str = "silu", **format: Any) -> Expected:
    wide = _activated(activation, gate.astype(np.float64)) * up.astype(np.float64)
    return joined(*_nearly_quantized(wide, gate.dtype.name, **format))


def _torch_quantize(torch: Any, x: Any, block: Block = (1, None), dtype: str = E4M3, out: Any = None) -> Any:
    """It serves matrices whose blocks are whole."""
    (_, rows), (_, columns) = _sides(x.shape, block)
    blocks = x.float().unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = (blocks.abs().amax((-3, -1), keepdim=True) / _LARGEST[dtype]).clamp_min(2.0**-126)
    return (blocks / scales).to(getattr(torch, dtype)).reshape(x.shape), scales.squeeze((-3, -1))


def _torch_norm(torch: Any, x: Any, weight: Any = None, eps: float = 1e-6, residual: Any = None, **rest: Any) -> Any:
    total = x if residual is None else x + residual
    found = _torch_quantize(torch, torch.nn.functional.rms_norm(total, x.shape[-1:], weight, eps), **rest)
    return found if residual is None else (*found, total)


def _torch_gate(torch: Any, gate: Any, up: Any, activation: str = "silu", **rest: Any) -> Any:
    activated = matmul.ACTIVATIONS[activation](torch.nn.functional, gate.to(torch.float32, copy=True))
    return _torch_quantize(torch, (activated * up).to(gate.dtype), **rest)


def _draw_quantizing(dice: Dice) -> Sample:
    sample = dice.usual(New(dice.dtype, seed=dice.getrandbits(32)), dice.shape())
    sample = sample.but(**{name: dice.spoiled(dice.laid(x)) for name, x in sample.arrays.items()})
    return sample.but(**dice.maybe(dtype=E5M2), block=dice.choice(BLOCKS + BLOCKS[1:3] * 3))


def _special_blocks(new: New) -> Sample:
    x = new((3, 300))
    x[0, :SIDE], x[1, 200], x[2, 299], x[2, 0] = 0, np.inf, np.nan, -0.0
    return call(x, block=(1, SIDE))


def _refused(name: str, error: type[Exception], words: tuple[str, ...], make: Any) -> Example:
    return Example(name, make, refused=Refusal(error, words))


def _quantizing_cases(operation: str, width: int, blocks: Sequence[Block], setup: Setup) -> Iterable[Case]:
    x = Random((8192 if setup.full_size else 256, width), "bfloat16")
    args = {"quantize_fp8": (x,), "rms_norm_fp8": (x, Random((width,), x.dtype)), "gate_fp8": (x, x)}[operation]
    for block in blocks[: None if setup.full_size else 1]:
        title = f"{operation} {x.shape[0]}x{width} in blocks of {block}"
        yield Case(title, operation, args, out=False, keywords={"block": block}, rtol=0.13, atol=2**-9)  # a code's step


def _quantizer(name: str, width: int, blocks: Sequence[Block], **fields: Any) -> Record:
    cases = {"fp8": functools.partial(_quantizing_cases, name, width, blocks)}
    return Record(name, draw=_draw_quantizing, skips=_TRACED_APART, derivatives=0, cases=cases, fuses=True, **fields)


QUANTIZE_FP8 = _quantizer(
    "quantize_fp8",
    4096,
    [(1, None), (1, SIDE), (SIDE, SIDE), (None, None)],
    torch=_torch_quantize,
    reference=_quantized,
    sample=lambda new, shape: call(new(shape or (1,))),
    examples=[
        Example("zeros, an infinity and NaN", _special_blocks),
        _refused("a side of 64", ValueError, ("block[1] is 64",), lambda new: call(new((2, 3)), block=(1, 64))),
        _refused("a side of 0", ValueError, ("block[0] is 0",), lambda new: call(new((2, 3)), block=(0, 1))),
        _refused("one side", TypeError, ("block is 128", "pair"), lambda new: call(new((2, 3)), block=SIDE)),
        _refused("wider codes", TypeError, ("dtype is float16",), lambda new: call(new((2, 3)), dtype="float16")),
        _refused("no axis", ValueError, ("needs an axis",), lambda new: call(new(()))),
    ],
)
RMS_NORM_FP8 = _quantizer(
    "rms_norm_fp8",
    4096,
    [(1, None), (1, SIDE)],
    like="quantize_fp8",
    torch=_torch_norm,
    reference=_normed,
    sample=lambda new, shape: call(new(shape or (1,)), new(shape[-1:] or (1,))),
    forms={"residual": lambda new, shape: call(new(shape or (1,)), residual=new(shape or (1,)))},
    examples=[_refused("a short weight", ValueError, ("weight", "(3,)"), lambda new: call(new((2, 3)), new((2,))))],
)
GATE_FP8 = _quantizer(
    "gate_fp8",
    14336,
    [(1, None), (1, SIDE)],
    like="quantize_fp8",
    torch=_torch_gate,
    reference=_gated_values,
    sample=lambda new, shape: call(new(shape or (1,), normal), new(shape or (1,))),
    examples=[_refused("unequal shapes", ValueError, ("up", "(3,)"), lambda new: call(new((2, 3)), new((3,))))],
)


def _values(codes: Any, scales: Any = None) -> Any:
    if isinstance(codes, quantized.Weight):
        return codes.codes.view(E4M3).astype(np.float64) * codes.spread(codes.scales)
    return codes.astype(np.float64) * spread(scales, codes.shape)


def _product(
    formula: Formula,
    x: Any,
    x_scales: Any,
    weight: Any,
    weight_scales: Any = None,
    bias: Any = None,
    *,
    residual: Any = None,
    dtype: str = "bfloat16",
) -> Expected:
    """Tensor cores cut each of an instruction's 32 products and its accumulator to 13 bits below the largest."""
    a, b = _values(x, x_scales), _values(weight, weight_scales).T
    wide, products = a @ b + (0 if bias is None else bias.astype(np.float64)), np.abs(a) @ np.abs(b)
    found = matmul.bounded(dtype, wide, products, len(b), bias, residual=residual)
    if formula.exact:
        return matmul.exactly(found.wide, dtype)
    return found._replace(bound=found.bound + formula.on_gpu * 2.0**-8 * np.nan_to_num(products, nan=0, posinf=0))


def _multi(formula: Formula, x: Any, x_scales: Any, weights: Any, biases: Any = None, **dtype: Any) -> Expected:
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    each = [_product(formula, x, x_scales, weight, None, bias, **dtype) for weight, bias in pairs]
    values, wide = (np.concatenate([part[i] for part in each], -1) for i in (0, 1))
    return Expected(values, wide, 0 if formula.exact else np.concatenate([part.bound for part in each], -1))


def _gated(
    formula: Formula,
    x: Any,
    x_scales: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    *,
    activation: str | None = "silu",
    dtype: str = "bfloat16",
) -> Expected:
    first, second = (
        _product(
            formula, x, x_scales, weight, None, None if bias is None else convert(bias, "float32"), dtype="float32"
        )
        for weight, bias in ((gate, gate_bias), (up, up_bias))
    )
    a, b = _activated(activation, first.wide), second.wide
    if formula.exact:
        return matmul.exactly(convert(a * b, "float32"), dtype)
    of_a = 1.2 * first.bound + ulp(a, dtype)
    return within(dtype, a * b, np.nan_to_num(of_a * np.abs(b) + second.bound * (np.abs(a) + of_a), nan=0, posinf=0))


def _torch_values(torch: Any, codes: Any, scales: Any = None) -> Any:
    codes, scales = (codes, scales) if scales is not None else codes.to_parts()[:2]
    return codes.to(scales.dtype) * spread(scales, codes.shape)


def _torch_product(
    torch: Any,
    x: Any,
    x_scales: Any,
    weight: Any,
    weight_scales: Any = None,
    bias: Any = None,
    residual: Any = None,
    dtype: Any = "bfloat16",
    out: Any = None,
) -> Any:
    y = _torch_values(torch, x, x_scales) @ _torch_values(torch, weight, weight_scales).T
    for added in bias, residual:
        y = y if added is None else y + added
    return y.to(getattr(torch, _dtypes.name_of(dtype)))


def _torch_multi(torch: Any, x: Any, x_scales: Any, weights: Any, biases: Any = None, **rest: Any) -> Any:
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    return torch.cat([_torch_product(torch, x, x_scales, each, None, bias, **rest) for each, bias in pairs], -1)


def _torch_gate_of(torch: Any, both: Any, activation: str | None) -> Any:
    gate, up = both.chunk(2, -1)
    if activation == "silu":  # not in place, which would be slower on half of each row
        return torch.nn.functional.silu(gate) * up
    return (gate if activation is None else matmul.ACTIVATIONS[activation](torch.nn.functional, gate.clone())) * up


def _torch_gated(
    torch: Any,
    x: Any,
    x_scales: Any,
    gate: Any,
    up: Any,
    gate_bias: Any = None,
    up_bias: Any = None,
    activation: str | None = "silu",
    **rest: Any,
) -> Any:
    return _torch_gate_of(torch, _torch_multi(torch, x, x_scales, (gate, up), (gate_bias, up_bias), **rest), activation)


def _scaled_mm(*operands: Any, gated: bool) -> Any:
    torch = importlib.import_module("torch")
    y = torch._scaled_mm(*operands, out_dtype=torch.bfloat16)
    return _torch_gate_of(torch, y, "silu") if gated else y


class _ScaledMm(Contender):
    """Unpacks and joins any prepacked weights ahead of the timing, so that its own rotate as gokern's do."""

    def bind(self, shared: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        torch, (x, x_scales, *rest) = importlib.import_module("torch"), shared.args
        if not torch.is_tensor(rest[0]):
            parts = [each.to_parts() for each in (rest[0] if isinstance(rest[0], (list, tuple)) else rest)]
            codes = torch.cat([each[0].view(torch.uint8) for each in parts]).view(parts[0][0].dtype)
            rest = [codes, torch.cat([each[1] for each in parts])]
        return (x, rest[0].T, x_scales, rest[1].T), self.keywords


def _beside_scaled_mm(gated: bool, eager: Contender, shared: Arguments) -> list[Contender]:
    """torch's kernel takes only some calls, and the formula stands in for the others."""
    peer = _ScaledMm("torch._scaled_mm", _scaled_mm, {"gated": gated}, takes_out=False)
    if shared.keywords or len(shared.args) > 4:
        return [eager]
    try:
        args, keywords = peer.bind(shared)
        peer.fn(*args, **keywords)
    except (RuntimeError, ValueError, TypeError):
        return [eager]
    return [peer]


def codes(shape: Shape, seed: Any = 0, dtype: str = E4M3) -> Any:
    """Return small whole numbers, whose sums of 128 products even FP8 tensor cores hold exactly."""
    return whole(shape, "float32", seed).astype(dtype)


def scales_for(shape: Shape, block: Block, seed: Any = 0) -> Any:
    lengths = list(shape)
    for axis, side in _sides(shape, block):
        lengths[axis] = -(-shape[axis] // side)
    return quantized.powers(lengths, "float32", seed) * np.float32(8)


def prepacked(shape: Shape, group_size: int | None = None, seed: Any = 0) -> quantized.Weight:
    scales = scales_for((shape[0], shape[1] if group_size else 1), (1, group_size), seed)
    return quantized.Weight(codes(shape, seed).view(np.uint8), scales, None, "fp8", group_size, dtype="float32")


def _x(new: New, shape: tuple[int, ...]) -> tuple[Any, Any]:
    shape = (*shape[:-1], matmul.INNER)
    return new(shape, dtype=E4M3), new((*shape[:-1], 1), quantized.uneven, "float32")


def _linear_sample(new: New, shape: tuple[int, ...]) -> Sample:
    n = shape[-1] if shape else 1
    weight = new((n, matmul.INNER), dtype=E4M3), new((n, 1), quantized.uneven, "float32")
    return call(*_x(new, shape), *weight, new((n,)), dtype=new.dtype)


def _multi_sample(new: New, shape: tuple[int, ...]) -> Sample:
    n = shape[-1] if shape else 1
    weights = tuple(prepacked((each, matmul.INNER), seed=each) for each in (n - n // 3, n // 3))
    return call(*_x(new, shape), weights, (None, new((n // 3,))), dtype=new.dtype)


def _gated_sample(new: New, shape: tuple[int, ...]) -> Sample:
    n = shape[-1] if shape else 1
    gate, up = (prepacked((n, matmul.INNER), seed=seed) for seed in (1, 2))
    return call(*_x(new, shape), gate, up, new((n,), normal), dtype=new.dtype)


def _draw_operand(dice: Dice, shape: Shape) -> tuple[Any, Any]:
    block = dice.choice([each for each in BLOCKS if each[1] != 1])
    found = codes(shape, dice.getrandbits(32), dice.choice((E4M3, E4M3, E5M2)))
    return dice.laid(found), dice.laid(scales_for(shape, block, dice.getrandbits(32)))


def _draw_layers(dice: Dice, count: int, alike: bool = False) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """Return x with its scales, prepacked weights and biases."""
    grain, group_size = dice.choice((1, 16, 16)), dice.choice((None, SIDE))
    k, sizes = grain * dice.size(700 // grain), [grain * dice.size(400 // grain) for _ in range(count)]
    sizes = sizes[:1] * count if alike else sizes
    x = _draw_operand(dice, (*dice.choice(((), (), (dice.size(3),))), dice.size(300), k))
    weights = tuple(prepacked((n, k), group_size, dice.getrandbits(32)) for n in sizes)
    return x, weights, tuple(dice.choice((None, dice.array((n,), whole))) for n in sizes)


def _draw_linear(dice: Dice) -> Sample:
    x, (weight,), biases = _draw_layers(dice, 1)
    residual = dice.maybe(residual=dice.array((*x[0].shape[:-1], len(weight.codes)), whole))
    operand = dice.choice(((weight, None), _draw_operand(dice, weight.codes.shape)))
    return exact(call(*x, *operand, *biases, **residual, dtype=dice.dtype))


def _draw_multi(dice: Dice) -> Sample:
    x, weights, biases = _draw_layers(dice, dice.choice((1, 2, 3, 3)))
    return exact(call(*x, weights, biases, dtype=dice.dtype))


def _draw_gated(dice: Dice) -> Sample:
    x, weights, biases = _draw_layers(dice, 2, True)
    return call(*x, *weights, *biases, activation=dice.choice((None, *matmul.ACTIVATIONS)), dtype=dice.dtype)


def _random_operand(rows: int, k: int, block: Block) -> tuple[ResultOf, Random]:
    """Its scales lie as `quantize_fp8` leaves them, which is also what torch asks for."""
    shape, by_columns = (-(-rows // (block[0] or rows)), k // (block[1] or k)), block == (1, SIDE)
    scales = Random(shape[::-1] if by_columns else shape, transposed=by_columns, fractions=True)
    return ResultOf("astype", Random((rows, k), "bfloat16"), {"dtype": E4M3}), scales


_SCALINGS: Mapping[str, tuple[Block, Block]] = {
    "by tensor": ((None, None), (None, None)),
    "by rows": ((1, None), (1, None)),
    "by blocks": ((1, SIDE), (SIDE, SIDE)),
}


def _linear_cases(setup: Setup) -> Iterable[Case]:
    sizes = (8192, 8192, 8192), *((rows, 14336, 4096) for rows in (4096, 64, 16))
    allowed = matmul.TOLERANCES["bfloat16"]
    for m, n, k in sizes if setup.full_size else [(16, 2048, 1024)]:
        for name, (of_x, of_weight) in _SCALINGS.items():
            args = *_random_operand(m, k, of_x), *_random_operand(n, k, of_weight)
            title = f"scaled_linear {m}x{n}x{k} {name}"
            yield Case(title, "scaled_linear", args, out=False, rtol=allowed, atol=allowed * k**0.5 / 3)
    yield from _prepacked_cases("scaled_linear", (4096,), 14336, setup)


def _prepacked_cases(operation: str, outputs: Sequence[int], k: int, setup: Setup) -> Iterable[Case]:
    """The layers are those of Llama 3.1 8B."""
    gated, format = operation == "scaled_gated_linear", {"bits": "fp8", "group_size": None}
    weights = [ResultOf("quantize", Random((n, k), "bfloat16", scale=k**-0.5), format) for n in outputs]
    allowed = matmul.TOLERANCES["bfloat16"] * (1 + gated)
    for m in (16, 1024, 4096) if setup.full_size else ():
        args = *_random_operand(m, k, (1, None)), *([weights] if operation == "scaled_multi_linear" else weights)
        title = f"{operation} {m}x{sum(outputs) >> gated}x{k} prepacked"
        yield Case(title, operation, args, out=False, rtol=allowed, atol=allowed)


def _changed(name: str, error: type[Exception], words: tuple[str, ...], make: Any, **changes: Any) -> Example:
    """Return the refusal of a sample with other arguments."""
    names = (
        "x",
        "x_scales",
        *{_linear_sample: ("weight", "weight_scales", "bias"), _gated_sample: ("gate", "up")}[make],
    )

    def sample(new: New) -> Sample:
        usual: Sample = make(new, (3, 2))
        return dataclasses.replace(usual, args=usual.args[: len(names)], names=names).but(**changes)

    return _refused(name, error, words, sample)


def _ones(*shape: int, dtype: str = "float32") -> Any:
    return np.ones(shape, dtype)


_linear_with = functools.partial(_changed, make=_linear_sample)
_gated_with = functools.partial(_changed, make=_gated_sample)

SCALED_LINEAR = Record(
    "scaled_linear",
    torch=_torch_product,
    reference=_product,
    sample=_linear_sample,
    examples=[
        _linear_with("floats for codes", TypeError, ("x is float32", E4M3), x=_ones(3, matmul.INNER)),
        _linear_with("bytes for codes", TypeError, ("weight is uint8",), weight=_ones(2, matmul.INNER, dtype="uint8")),
        _linear_with("transposed scales", ValueError, ("weight_scales", "(1, 2)"), weight_scales=_ones(1, 2)),
        _linear_with("flat scales", ValueError, ("x_scales", "(3,)", "1, 1 or 3"), x_scales=_ones(3)),
        _linear_with("no scales", TypeError, ("weight_scales is None",), weight_scales=None),
        _linear_with("a bias of another type", TypeError, ("bias", "dtype"), bias=_ones(2), dtype="float16"),
        _linear_with("a short residual", ValueError, ("(3, 2)",), bias=None, residual=_ones(2), dtype="float32"),
    ],
    draw=_draw_linear,
    skips=_TRACED_APART,
    cases={"fp8": _linear_cases},
    torch_peers=functools.partial(_beside_scaled_mm, False),
)
SCALED_MULTI_LINEAR = Record(
    "scaled_multi_linear",
    torch=_torch_multi,
    reference=_multi,
    sample=_multi_sample,
    draw=_draw_multi,
    like="scaled_linear",
    skips=_TRACED_APART,
    cases={"fp8": functools.partial(_prepacked_cases, "scaled_multi_linear", (4096, 1024, 1024), 4096)},
    torch_peers=functools.partial(_beside_scaled_mm, False),
)
SCALED_GATED_LINEAR = Record(
    "scaled_gated_linear",
    torch=_torch_gated,
    reference=_gated,
    sample=_gated_sample,
    examples=[
        _gated_with("integer weights", ValueError, ("up", "one FP8 matrix"), up=quantized.weight((2, matmul.INNER))),
        _gated_with("other inputs", ValueError, ("up", "(2, 5)"), up=quantized.weight((2, 5), bits="fp8")),
        _gated_with("unequal weights", ValueError, ("up has 3",), up=quantized.weight((3, matmul.INNER), bits="fp8")),
    ],
    draw=_draw_gated,
    like="scaled_linear",
    skips=_TRACED_APART,
    cases={"fp8": functools.partial(_prepacked_cases, "scaled_gated_linear", (14336, 14336), 4096)},
    torch_peers=functools.partial(_beside_scaled_mm, True),
)
