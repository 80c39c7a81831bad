"""`cross_entropy` and `linear_cross_entropy`.

A row's loss may be off by 8 · eps · (its largest |logit| + log(classes) + 1), where eps is that of the loss's type,
plus twice the largest error that `linear` may leave in its logits. A sum or mean has that of those bounds.

A case's title gives tokens x classes, and then the inputs of a linear layer.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._record.cases import Case, Random, Setup, backward_of, both_passes_of
from .._record.dice import Dice, usual
from .._record.formula import Formula, widened
from .._record.record import Record
from .._record.rounding import Expected, compute_type, eps, within
from .._record.samples import Example, New, Refusal, Sample, call, floats
from .._record.values import gentle
from . import matmul

_INPUTS = 24


def _cross_entropy(torch: Any, logits: Any, target: Any, *, out: Any = None, **settings: Any) -> Any:
    rows = logits.reshape(target.numel(), logits.size(-1)).to(torch.promote_types(logits.dtype, torch.float32))
    loss = torch.nn.functional.cross_entropy(rows, target.reshape(-1).long(), **settings)
    return loss.view(target.shape) if loss.dim() else loss


def _linear_cross_entropy(
    torch: Any, x: Any, weight: Any, target: Any, bias: Any = None, *, softcap: float | None = None, **settings: Any
) -> Any:
    logits = torch.nn.functional.linear(x, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits.to(torch.promote_types(x.dtype, torch.float32)) / softcap)
    return _cross_entropy(torch, logits, target, **settings)


def _reduced(np: Any, losses: Any, target: Any, ignore_index: int = -100, reduction: str = "mean", **_: Any) -> Any:
    losses = np.where(target == ignore_index, 0, losses)
    if reduction == "none":
        return losses
    return np.asarray(losses.sum() / losses.dtype.type((target != ignore_index).sum() if reduction == "mean" else 1))


def _numpy_cross_entropy(np: Any, logits: Any, target: Any, *, label_smoothing: float = 0.0, **settings: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    wanted = np.take_along_axis(shifted, np.clip(target, 0, logits.shape[-1] - 1)[..., None], -1)[..., 0]
    if label_smoothing:
        wanted = (1 - label_smoothing) * wanted + label_smoothing * shifted.mean(-1)
    return _reduced(np, np.log(np.exp(shifted).sum(-1)) - wanted, target, **settings)


def _numpy_linear_cross_entropy(
    np: Any, x: Any, weight: Any, target: Any, bias: Any = None, *, softcap: float | None = None, **settings: Any
) -> Any:
    logits = x @ weight.T if bias is None else x @ weight.T + bias
    return _numpy_cross_entropy(np, softcap * np.tanh(logits / softcap) if softcap else logits, target, **settings)


def _bounded(dtype: str, wide: Any, logits: Any, errors: Any, target: Any, settings: dict[str, Any]) -> Expected:
    sizes = np.max(np.abs(logits), -1, where=np.isfinite(logits), initial=0) + math.log(logits.shape[-1]) + 1
    return within(compute_type(dtype), wide, _reduced(np, 8 * eps(dtype) * sizes + 2 * errors, target, **settings))


def _reference(formula: Formula, logits: Any, target: Any, **settings: Any) -> Expected:
    dtype = logits.dtype.name
    return _bounded(
        dtype, formula.wide(dtype, logits, target, **settings), widened(dtype, logits)[0], 0, target, settings
    )


def _linear_reference(
    formula: Formula, x: Any, weight: Any, target: Any, bias: Any = None, **settings: Any
) -> Expected:
    dtype = x.dtype.name
    wide = formula.wide(dtype, x, weight, target, bias, **settings)
    x, weight, bias = widened(dtype, x, weight, bias)
    logits = x @ weight.T if bias is None else x @ weight.T + bias
    errors = matmul.bounded(dtype, logits, np.abs(x) @ np.abs(weight).T, x.shape[-1], bias).bound
    return _bounded(dtype, wide, logits, np.max(errors, -1, where=np.isfinite(errors), initial=0), target, settings)


def _classes(shape: tuple[int, ...]) -> int:
    return max(shape[-1], 1) if shape else 1


def _sample(new: New, shape: tuple[int, ...]) -> Sample:
    return call(new((*shape[:-1], _classes(shape))), new.indices(shape[:-1], _classes(shape)), reduction="none")


def _linear_sample(new: New, shape: tuple[int, ...], inputs: int = _INPUTS) -> Sample:
    x, weight = new((*shape[:-1], inputs), gentle), new((_classes(shape), inputs), gentle)
    return call(x, weight, new.indices(shape[:-1], len(weight)), new((len(weight),), gentle), reduction="none")


def _vary(dice: Dice, sample: Sample, _: Any) -> Sample:
    more = {"softcap": 5.0, "bias": None} if len(sample.args) > 2 else {}
    target = sample.args[1 + bool(more)].astype("int32")
    changes = dice.maybe(ignore_index=int(target.flat[0]), label_smoothing=0.25, **more)
    changes |= dice.maybe(target=dice.laid(target))
    return sample.but(reduction=dice.choice(("mean", "sum", "none")), **changes)


def _examples(layer: bool) -> list[Example]:
    def example(name: str, target: Any, outcome: dict[str, Any] | None = None, **settings: Any) -> Example:
        def sample(new: New) -> Sample:
            arrays = (new((3, 8), gentle), new((5, 8), gentle)) if layer else (new((3, 5)),)
            return call(*arrays, np.array(target), **settings)

        return Example(name, sample, **outcome or {})

    def refused(error: type[Exception], *words: str) -> dict[str, Any]:
        return {"refused": Refusal(error, words)}

    def invalid(target: int) -> Example:
        outcome = {
            "gives": lambda *_, **__: np.array([0, np.nan, 0], "float32"),
            "refused_on_cpu": Refusal(ValueError, ("target", str(target), "0 to 4")),
        }
        return example(f"the target {target}", [-100, target, -100], outcome, reduction="none")

    return [
        example("a mean of some", [4, -100, 0]),
        example("a mean of none", [-100] * 3),
        example("a sum of none", [2] * 3, ignore_index=2, reduction="sum"),
        *map(invalid, (5, -1, 2**32 + 1)),
        example("targets of floats", [0.0] * 3, refused(TypeError, "target", "int32 or int64")),
        example("too few targets", [0, 1], refused(ValueError, "target has shape (2,)", "(3,)")),
        example("another reduction", [0] * 3, refused(ValueError, "reduction", "batchmean"), reduction="batchmean"),
        example("too much smoothing", [0] * 3, refused(ValueError, "label_smoothing", "1.5"), label_smoothing=1.5),
        *[example("a softcap of zero", [0] * 3, refused(ValueError, "softcap", "positive"), softcap=0)] * layer,
    ]


def _case(tokens: int, classes: int, dtype: str) -> Case:
    args = Random((tokens, classes), dtype), Random((tokens,), "int64", below=classes)
    return Case(f"cross_entropy {dtype} {tokens}x{classes}", "cross_entropy", args, out=False)


def _cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        return [_case(256, 4096, "float32")]
    return [_case(4096, 128256, "bfloat16"), _case(8192, 50257, "bfloat16"), _case(65536, 1000, "float32")]


def _backward_cases(setup: Setup) -> Iterable[Case]:
    tokens, classes, dtype, size = (4096, 128256, "bfloat16", 2) if setup.full_size else (256, 4096, "float32", 4)
    return [backward_of(_case(tokens, classes, dtype), 2 * size * tokens * classes)]


def _linear_case(tokens: int, classes: int, inputs: int, dtype: str = "bfloat16", **keywords: Any) -> Case:
    x, weight = Random((tokens, inputs), dtype), Random((classes, inputs), dtype, scale=inputs**-0.5)
    title = f"linear_cross_entropy {dtype} {tokens}x{classes}x{inputs}" + "".join(f" {name}" for name in keywords)
    args = x, weight, Random((tokens,), "int64", below=classes)
    return Case(title, "linear_cross_entropy", args, out=False, keywords=keywords, rtol=1e-3, atol=0)


def _linear_cases(setup: Setup) -> Iterable[Case]:
    if not (setup.with_torch and setup.full_size):
        return [_linear_case(256, 2048, 128, "float32")]
    return [_linear_case(8192, 128256, 2048)]


def _both_passes(setup: Setup) -> Iterable[Case]:
    cases = [_linear_case(256, 2048, 128, "float32")]
    if setup.full_size:
        cases = [_linear_case(8192, 128256, 2048), _linear_case(8192, 50257, 768)]
        cases.append(_linear_case(4096, 256000, 2304, softcap=30.0))
    for case in cases:
        (tokens, inputs), classes = case.args[0].shape, case.args[1].shape[0]
        size = 4 if case.args[0].dtype == "float32" else 2
        yield both_passes_of(case, 2 * size * (tokens + classes) * inputs, 6 * tokens * classes * inputs)


_TARGETS = np.array([[2, -100, 0], [1, 1, 3]])

CROSS_ENTROPY = Record(
    "cross_entropy",
    torch=_cross_entropy,
    numpy=_numpy_cross_entropy,
    reference=_reference,
    sample=_sample,
    examples=_examples(layer=False),
    draw=usual(_vary),
    derivatives=1,
    edge_cases=[
        call(floats(2, 3, 4), _TARGETS, label_smoothing=0.2),
        call(floats(4), np.array(1), reduction="sum"),
        call(floats(0, 4), np.zeros(0, "int64"), reduction="sum"),
    ],
    cases={"loss": _cases, "backward": _backward_cases},
    fuses=True,
)

LINEAR_CROSS_ENTROPY = dataclasses.replace(
    CROSS_ENTROPY,
    name="linear_cross_entropy",
    torch=_linear_cross_entropy,
    numpy=_numpy_linear_cross_entropy,
    reference=_linear_reference,
    sample=_linear_sample,
    traced=lambda new, shape: call(*_linear_sample(new, shape, 6).args),
    examples=_examples(layer=True),
    saves=lambda *tensors: tensors,  # their gradients, in place of the logits
    edge_cases=[
        call(floats(2, 3, 5), floats(4, 5), _TARGETS, floats(4), softcap=2.0, label_smoothing=0.2, reduction="none"),
        call(floats(2, 3, 5), floats(4, 5), _TARGETS, reduction="sum"),
        call(floats(0, 5), floats(4, 5), np.zeros(0, "int64"), floats(4), reduction="sum"),
    ],
    cases={"loss": _linear_cases, "backward": _both_passes},
)
