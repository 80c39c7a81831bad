"""Finds what a layer or a rotary function computes.

Its trace must hold only smooth operations, and gokern's must then give its results on random inputs and weights.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from ..._ops.matmul import linear
from . import layers
from .formulas import Activation, Convolution, Layer, Norm, Product, Rotary
from .records import Premises
from .source import is_own_forward
from .tracing import StandIn, Tracer, globals_of, is_smooth, name_of

_TYPES = torch.float32, torch.bfloat16, torch.float16
_ACTIVATIONS = "gelu", "gelu_tanh", "silu", "relu"
_BATCHES = (3,), (2, 3), (2, 4, 3)  # in each of which an axis counted from the front is another
_WIDTH = 16

# By class and parameters: the premises, with settings as `_comparable` gives them, and the formula.
_known: dict[Any, list[tuple[Premises, Layer | None]]] = {}


class Dice:
    """Random tensors that leave torch's own generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Keep the caller's modes from changing an answer, which is cached."""
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def trying() -> contextlib.suppress:
    """Run someone else's function on inputs that it may not take. Any error only means that it is not a match."""
    return contextlib.suppress(Exception)


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return type(theirs) is tuple and len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    tolerance = 2e-5 if ours.dtype == torch.float32 else 0.1
    return torch.allclose(ours, theirs, tolerance, tolerance)


class Subject:
    """A layer, to be run with any weights."""

    def __init__(self, module: nn.Module, kind: type[nn.Module]) -> None:
        self.module, self.kind, self.forward = module, kind, kind.forward
        self.shapes = {name: tuple(value.shape) for name, value in module._parameters.items() if value is not None}
        self.read: dict[str, Any] = {}

    def call(self, x: Any, weights: dict[str, Any], training: bool = False) -> Any:
        return self.forward(StandIn(self.module, weights | {"training": training}, self.read), x)

    def trace(self, dtype: torch.dtype, training: bool) -> list[fx.Node]:
        tracer = Tracer()
        weights = {name: tracer.symbol(name, dtype) for name in self.shapes}
        return tracer.run(self.call, tracer.symbol("input", dtype), weights, training)

    def computes(self, ours: Callable[..., Any], inputs: list[Tensor], weights: dict[str, Tensor]) -> bool:
        """Return whether it gives what `ours` gives for an input and the weights, and leaves the input as it was."""
        for x, dtype in [*((x, _TYPES[0]) for x in inputs), *((inputs[-1], dtype) for dtype in _TYPES[1:])]:
            cast, given = {name: weight.to(dtype) for name, weight in weights.items()}, x.to(dtype, copy=True)
            wanted, agrees = ours(given, cast), False
            with trying():
                agrees = _agree(wanted, self.call(given, cast)) and torch.equal(given, x.to(dtype))
            if not agrees:
                return False
        return True


def _comparable(value: Any) -> Any:
    """Return a setting in a form that is equal for two layers that were made alike."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value.__func__ if isinstance(value, MethodType) else value


def _is_set_alike(module: nn.Module, kind: type, premises: Premises) -> bool:
    methods = all(getattr(owner, name) is method for owner, name, method in premises.methods)
    own = any(name in vars(module) for _, name, _ in premises.methods)
    found = [(_comparable(getattr(module, name, ...)), value) for name, value in premises.settings]
    settings = all(type(now) is type(value) and now == value for now, value in found)
    return methods and not own and settings and all(read() is value for read, value in premises.functions)


def recognise(module: nn.Module, kind: type[nn.Module]) -> tuple[Layer, Premises] | None:
    """Return what a module computes with the `forward` of the class `kind`, and what that rests on."""
    if module._modules or module._buffers or not is_own_forward(kind) or hasattr(kind.forward, "__wrapped__"):
        return None
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return None
    subject = Subject(module, kind)
    # A product is the same at any size.
    sizes = [len(shape) if 2 in map(len, subject.shapes.values()) else shape for shape in subject.shapes.values()]
    return remembered(subject, (*subject.shapes, *sizes), _formula)


def remembered(subject: Subject, key: Any, find: Callable[[Subject], Layer | None]) -> tuple[Layer, Premises] | None:
    """Return what `find` says of a module, or has said of one with the same class, key and settings."""
    module, kind = subject.module, subject.kind
    known = _known.setdefault((kind, key), [])
    entry = next((entry for entry in known if _is_set_alike(module, kind, entry[0])), None)
    if entry is None:
        with _plainly():
            formula = find(subject)
        entry = _premises(subject, kind), formula
        if formula is not None or all(isinstance(value, int | float | str | None) for value in subject.read.values()):
            known.append(entry)
    premises, formula = entry
    settings = tuple((name, getattr(module, name, ...)) for name, _ in premises.settings)
    return None if formula is None else (formula, Premises(premises.methods, settings, premises.functions))


def _premises(subject: Subject, kind: type[nn.Module]) -> Premises:
    """A `forward` may call that of any base."""
    bases = [base for base in kind.__mro__[1:] if "forward" in vars(base) and base is not nn.Module]
    methods, settings = [(owner, "forward", vars(owner).get("forward", kind.forward)) for owner in (kind, *bases)], []
    for name, value in subject.read.items():
        if isinstance(value, MethodType) and name not in vars(subject.module):
            methods.append((kind, name, getattr(kind, name)))
        else:
            settings.append((name, _comparable(value)))
    return Premises(tuple(methods), tuple(settings), globals_of([value for *_, value in methods + settings]))


def _formula(subject: Subject) -> Layer | None:
    traces = []
    with trying():
        traces = [subject.trace(dtype, False) for dtype in _TYPES]
        if str(subject.trace(_TYPES[0], True)[-1].graph) != str(traces[0][-1].graph):
            return None
    if not traces or len(subject.shapes) > 2:
        return None
    if all(len(trace) == 2 and trace[1].args == (trace[0],) for trace in traces) and (lone := _lone(traces[0][0])):
        return lone
    if not all(map(is_smooth, traces)):
        return None
    names = {name_of(node) for node in traces[0]}
    if names & {"linear", "addmm", "matmul"}:
        return _product(subject)
    if names & {"mean", "sum", "var", "layer_norm", "rms_norm"}:
        return _norm(subject, traces[0])
    return None if subject.shapes else _activation(subject)


def _lone(node: fx.Node) -> Layer | None:
    """Return the formula of a single call of one of torch's functions that random inputs would not prove."""
    first, *rest = (arg.target if isinstance(arg, fx.Node) else arg for arg in node.args or [None])
    if first != "input":
        return None
    if node.target in (nn.functional.relu, torch.relu, nn.functional.silu):  # even in place, since they stay torch's
        return Activation(name_of(node))
    if node.target in (torch.conv1d, torch.conv2d) and len(rest) == 6 and isinstance(rest[2], tuple):
        return Convolution(*rest)  # type: ignore[arg-type]
    return None


def _product(subject: Subject) -> Product | None:
    by_rank, dice = {len(shape): name for name, shape in subject.shapes.items()}, Dice()
    if len(by_rank) != len(subject.shapes) or set(by_rank) - {1} != {2}:
        return None
    weight, bias = by_rank[2], by_rank.get(1)

    def ours(transposed: bool, x: Tensor, weights: dict[Any, Tensor]) -> Any:
        return linear(x, weights[weight].t() if transposed else weights[weight], weights.get(bias))

    for transposed in False, True:
        # Only a layer that has read a number may insist on its own width.
        outputs = subject.shapes[weight][transposed] if int in map(type, subject.read.values()) else 5
        weights = {weight: dice(2, outputs) if transposed else dice(outputs, 2)}
        weights |= {bias: dice(outputs)} if bias else {}
        if subject.computes(functools.partial(ours, transposed), [dice(*batch, 2) for batch in _BATCHES], weights):
            return Product(weight, bias, transposed)
    return None


def _norm(subject: Subject, trace: list[fx.Node]) -> Norm | None:
    arguments = [value for node in trace for value in (*node.args, *node.kwargs.values())]
    axes = [node.args[1] for node in trace if name_of(node).endswith("_norm") and len(node.args) > 1]
    given: list[Any] = [tuple(sizes) for sizes in axes if isinstance(sizes, tuple | list)]  # not `weight.shape`
    shape = next(iter(subject.shapes.values()), None)
    if shape is None and given and all(isinstance(size, int) for size in given[0]):
        shape = given[0]
    if shape is not None and (not shape or min(shape) < 2 or set(subject.shapes.values()) - {shape}):
        return None
    dice, names = Dice(), [*subject.shapes, None, None]
    weights = {name: dice(*size) for name, size in subject.shapes.items()}
    rows = [dice(*batch, *shape or (_WIDTH + len(batch),)) + 0.5 for batch in _BATCHES]

    def ours(formula: Norm, x: Tensor, weights: dict[Any, Tensor]) -> Any:
        return layers.normalise(formula, x, weights.get(formula.weight), weights.get(formula.bias))

    epsilons = [*{value for value in arguments if type(value) is float and 0 < value < 0.5}, None]
    for eps, kind, offset in itertools.product(epsilons, ("rms_norm", "layer_norm"), (0.0, 1.0) if weights else (0.0,)):
        formula = Norm(kind, eps, offset, names[0], names[1], shape)
        inputs = [rows[0] * layers.epsilon(formula, rows[0]) ** 0.5, rows[0] * 100, *rows[1:]]  # eps shows in the first
        if subject.computes(functools.partial(ours, formula), inputs, weights):
            return formula
    return None


def _activation(subject: Subject) -> Activation | None:
    def ours(kind: str, x: Tensor, weights: Any) -> Any:
        return linear(x, torch.eye(_WIDTH, dtype=x.dtype, device="cpu"), activation=kind)

    inputs = [3 * Dice()(*batch, _WIDTH) for batch in _BATCHES]
    kinds = (kind for kind in _ACTIVATIONS if subject.computes(functools.partial(ours, kind), inputs, {}))
    return next(map(Activation, kinds), None)


def function_in(callee: Any) -> Any:
    """Look within the module that the `kernels` package puts around a function that a hub's kernel may replace."""
    if isinstance(callee, nn.Module) and hasattr(type(callee), "kernel_layer_name"):
        forward = type(callee).forward
        if isinstance(forward, FunctionType) and forward.__globals__["__name__"].startswith("kernels."):
            return inspect.getclosurevars(forward).nonlocals.get("func")
    return callee


def takes_angles(function: Any) -> bool:
    """Return whether a function might be a rotary embedding. No other is run to find out."""
    return isinstance(function, FunctionType) and {"cos", "sin"} <= set(inspect.signature(function).parameters)


def rotary_of(function: Any, **options: Any) -> Rotary | None:
    """Return what a function of tensors, `cos` and `sin` computes with these further arguments, if it rotates them."""
    function = function_in(function)
    if not takes_angles(function) or hasattr(function, "__wrapped__"):
        return None
    with _plainly():
        return _rotary(function, tuple(options.items()), tuple(value for _, value in globals_of([function])))


@functools.cache
def _rotary(function: FunctionType, options: tuple[tuple[str, Any], ...], helpers: Any) -> Rotary | None:
    """`helpers` is only for the cache."""
    names, call = list(inspect.signature(function).parameters), functools.partial(function, **dict(options))
    tensors, sin_first = min(names.index("cos"), names.index("sin")), names.index("sin") < names.index("cos")
    smooth = False
    with trying():
        traces = [
            (tracer := Tracer()).run(call, *(tracer.symbol(name, dtype) for name in names[: tensors + 2]))
            for dtype in _TYPES
        ]
        smooth = all(map(is_smooth, traces))
    if not smooth or tensors not in (1, 2):
        return None

    def agrees(
        formula: Rotary, rotated: int, width: int, types: tuple[Any, Any] = (torch.float32, torch.float32)
    ) -> bool:
        dice, count = Dice(), rotated // 2 if formula.angles == "pair" else rotated
        xs = [dice(*((2, 5, heads) if formula.axis == 2 else (2, heads, 5)), width).to(types[0]) for heads in (4, 3)]
        with trying():
            for shape in [(2, 1, 5), (5,)] if formula.axis is None else [(2, 5)]:
                cos, sin = (dice(*shape, count).to(types[1]) for _ in range(2))
                ours = layers.rotate(formula, xs[:tensors], cos, sin)
                theirs = call(*xs[:tensors], *((sin, cos) if sin_first else (cos, sin)))
                if types[0] != types[1]:  # only their type is in question
                    return all(a.dtype == b.dtype for a, b in zip(ours, theirs, strict=True))
                if not _agree(ours, theirs):
                    return False
            return True
        return False

    for axis, interleaved, angles in itertools.product((1, 2, None), (False, True), ("element", "pair", "first half")):
        form = functools.partial(Rotary, tensors, sin_first, axis, interleaved, angles)
        if agrees(form(False, False), 8, 8) and agrees(form(False, False), 136, 136):
            partial = agrees(form(True, False), 8, 20) and agrees(form(True, False), 12, 136)
            for formula in form(partial, False), form(partial, True):
                if all(agrees(formula, 8, 8, (torch.bfloat16, dtype)) for dtype in _TYPES[:2]):
                    return formula
    return None
