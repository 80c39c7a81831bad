"""Calls to differentiate and to trace, each beside the same thing in the records' formulas."""

import dataclasses
import types
from collections.abc import Callable

import torch
from torch.testing import assert_close

import gokern as gk
from gokern.bench._record.formula import in_module, to_tensor
from gokern.bench._record.record import Record
from gokern.bench._record.rounding import parts
from gokern.bench._record.samples import New, floats, shaped
from gokern.bench._record.values import is_float
from gokern.bench._records import RECORDS
from gokern.torch._gradients import run
from support.backends import TORCH, TORCH_CPU
from support.operations import EVERY

TORCHES = (TORCH_CPU, TORCH)


#: gokern's operations, as the formulas of their records.
Reference = types.SimpleNamespace(**{name: in_module(op.torch, torch) for name, op in RECORDS.items() if op.torch})


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """`function(library, *tensors)` runs with gokern or with `Reference` for its library."""

    name: str
    function: Callable
    shapes: tuple[tuple[int, ...], ...]
    derivatives: int = 2
    op: Record | None = None  # if it is a call of just that
    constants: dict = dataclasses.field(default_factory=dict)  # by their places, the arrays that are not of floats

    def __str__(self):
        return self.name

    def __call__(self, *tensors):
        return self.function(gk, *tensors)

    @property
    def family(self):
        return self.op and self.op.family

    def reference(self, *tensors):
        return self.function(Reference, *tensors)

    def tensors(self, backend, dtype=torch.float64):
        return [
            to_tensor(self.constants[i].copy()).to(backend.device)
            if i in self.constants
            else leaf(shape, backend, dtype, i).requires_grad_(self.derivatives > 0)
            for i, shape in enumerate(self.shapes)
        ]


def leaf(shape, backend=TORCH_CPU, dtype=torch.float64, seed=0):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return values.to(backend.device, dtype).requires_grad_()


def results_of(value):
    return value if isinstance(value, tuple) else (value,)


def differentiate(function, tensors):
    """Return the results, then the gradients for fixed weights that any float type holds exactly."""
    results = results_of(function(*tensors))
    weights = [
        leaf(result.shape, seed=99 + i).detach().mul(8).round().div(8).to(result) for i, result in enumerate(results)
    ]
    pairs = [pair for pair in zip(results, weights, strict=True) if pair[0].requires_grad]
    results, weights = zip(*pairs, strict=True)
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves(tensors), weights)]


def leaves(tensors):
    return [tensor for tensor in tensors if tensor.requires_grad]


def call_of(op, sample):
    """Return a record's sample as a call. Its outputs are copies where it writes, and complex ones are seen as real."""
    sample = op.named(sample)
    name, names, written, count = op.name, tuple(sample.arrays), op.mutates, len(sample.args)
    order, settings = tuple(sample.arguments), {key: value for key, value in sample.named.items() if key not in names}
    tuples = {
        key: [f"{key}[{i}]" for i in range(len(sample.arguments[key]))] for key in order if key not in sample.named
    }

    def function(library, *tensors):
        given = dict(settings)
        for key, tensor in zip(names, tensors):  # noqa: B905 - Dynamo follows this
            given[key] = tensor.clone() if key in written else tensor
        for key, items in tuples.items():
            given[key] = [given[item] for item in items]
        found = getattr(library, name)(
            *[given[key] for key in order[:count]], **{key: given[key] for key in order[count:]}
        )
        outputs = [*parts(found), *[given[key] for key in written]]
        outputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    arrays = [*sample.arrays.values()]
    words = [name, *("x".join(map(str, x.shape)) or "0d" for x in arrays), *map(str, settings.values())]
    derivatives = op.derivatives(sample) if callable(op.derivatives) else op.derivatives
    constants = {i: x for i, x in enumerate(arrays) if not is_float(x)}
    return Call("-".join(words), function, tuple(x.shape for x in arrays), derivatives, op, constants)


def usual(op, shape):
    return call_of(op, (op.traced or op.sample)(New("float64"), shape))


def plain(operation, *shapes, **kwargs):
    return call_of(RECORDS[operation], shaped(*shapes, **kwargs))


def fused_linear(activation, *shapes):
    return plain("linear", *shapes[:3], activation=activation, residual=floats(*shapes[3]))


ROWS, ROW = (2, 3, 8), (8,)

#: Their family traces them itself.
TRACED_APART = {name for name, op in RECORDS.items() if "tracing" in op.skips}

#: One call of each other operation. They share shapes, so that a GPU compiles few kernels for them.
EACH = tuple(usual(op, ROWS) for op in RECORDS.values() if op.name not in TRACED_APART)

#: Those, and calls that reach the other operators. Only a patched model calls a gate's passes.
EACH_OPERATOR = (
    *EACH,
    call_of(RECORDS["linear_cross_entropy"], RECORDS["linear_cross_entropy"].edge_cases[0]),  # not reduced
    plain("conv1d", (2, 3, 8), (3, 1, 3), (3,), groups=3),
    Call("gate_backward", lambda _, *args: run("gate_backward", *args, "silu"), ((5, 8),) * 3, derivatives=0),
    Call(
        "gated_linear_forward",
        lambda _, x, gate, up: run("gated_linear_forward", x, gate, None, up, None, "silu"),
        ((5, 8), (6, 8), (6, 8)),
        derivatives=0,
    ),
    Call(
        "gated_linear_backward",
        lambda _, *args: run("gated_linear_backward", *args, "silu", 1),
        ((5, 8), (8, 6), (5, 6), (5, 6)),
        derivatives=0,
    ),
)

#: What the derivatives and the shape rules tell apart: the records' other calls, and some of several operations.
UNUSUAL = (
    *(call_of(op, sample) for op in RECORDS.values() for sample in op.edge_cases),
    *(call_of(op, op.make(New("float64"), ROWS)) for op in EVERY if op.form and op.name not in TRACED_APART),
    Call("numbers", lambda library, x: library.saxpy(1.5, library.mul(2, library.add(x, 0.5)), 3), ((3,),)),
    Call("numbers_in_activations", lambda library, x: library.silu_mul(library.bias_gelu(0.5, x), 2.0), ((3,),), 1),
    Call("one_tensor_twice", lambda library, x: library.matmul(library.mul(x, x), x), ((3, 3),)),
    Call("transposed", lambda library, a, b: library.matmul(a.mT, b.mT), ((2, 4, 3), (2, 4))),
    Call("transposed_weight", lambda library, x, weight: library.linear(x, weight.T), ((2, 3, 4), (4, 2))),
    Call("ties", lambda library, x: library.amin(torch.stack([x, x, x + 1]), (0, 2)), ((2, 3),)),
)


def assert_as_torchs(call, tensors):
    assert_close(differentiate(call, tensors), differentiate(call.reference, tensors), rtol=1e-11, atol=1e-11)


def assert_near_float64(call, tensors):
    """Allow each gradient a few roundings, in the narrowest type, of its largest element."""
    wanted = leaves(tensors)
    count, eps = len(wanted), max(torch.finfo(tensor.dtype).eps for tensor in wanted)
    exact = differentiate(
        call.reference, [x.detach().double().requires_grad_() if x.requires_grad else x for x in tensors]
    )
    for tensor, got, want in zip(wanted, differentiate(call, tensors)[-count:], exact[-count:], strict=True):
        assert got.dtype == tensor.dtype
        assert_close(got.double(), want, rtol=0, atol=4 * eps * want.abs().max().item())
