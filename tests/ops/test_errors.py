"""Refused calls: the exception's type, what its message names, and that nothing is written."""

import re

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.blur import BLUR1D
from gokern.bench._ops.elementwise import ADD, SAXPY
from gokern.bench._ops.rows import SOFTMAX
from gokern.bench._record.rounding import parts
from gokern.bench._record.values import DTYPES, INTEGERS, is_float, random
from support.backends import BACKENDS, JAX_CPU, NUMPY, PROCESSORS, TORCH, TORCH_CPU, WRITABLE
from support.harness import Case, assert_matches, cases, each, is_fp8
from support.layouts import empty, mapped
from support.operations import BROADCASTING, DESIGNS, EVERY, with_out

NOT_ARRAYS = {
    "none": lambda x: None,
    "string": lambda x: "abc",
    "dict": lambda x: {},
    "complex_number": lambda x: 1j,
    "list_of_strings": lambda x: ["a", "b", "c"],
    "list_with_none": lambda x: [1.0, None, 2.0],
    "masked": np.ma.masked_array,
    "objects": lambda x: x.astype(object),
    "strings": lambda x: x.astype(str),
    "bool": lambda x: x > 0,
    "int16": lambda x: x.astype(np.int16),
    "complex": lambda x: x.astype(np.complex64),
    "dates": lambda x: np.zeros(x.shape, "datetime64[s]"),
    "record": lambda x: np.zeros(1, "f4,f4,f4")[0],
    "raw_bytes": lambda x: np.void(b"abc"),
    "meta": lambda x: torch.tensor(x, device="meta"),
    "sparse": lambda x: torch.tensor(x).to_sparse(),
    "torch_bool": lambda x: torch.tensor(x) > 0,
    "torch_int8": lambda x: torch.tensor(x).to(torch.int8),
    "torch_float8": lambda x: torch.tensor(x).to(torch.float8_e4m3fn),
    "torch_complex": lambda x: torch.tensor(x).to(torch.complex64),
}

# The kinds above that are arrays, of a type that a few operations take.
TYPES = {
    "bool": "bool",
    "torch_bool": "bool",
    "torch_int8": "int8",
    "torch_float8": "float8_e4m3fn",
    "complex": "complex64",
    "torch_complex": "complex64",
}
WITH_ARRAYS = [op for op in DESIGNS if op.arrays]


def each_array_replaced(case, change):
    """Yield each array parameter's name, with a sample on the back end in which that one has been changed."""
    sample = case.sample((3,))
    for name, array in sample.arrays.items():
        yield name, sample.mapped(case.backend.put).but(**{name: change(array)})


def arrays_only(op):
    return {param.name for param in op.declared.params if param.role == "tensor"} & set(op.arrays)


def poisoned_out(case):
    return case.out_for(case.expected(case.sample((3,))))


@each(
    "kind, case",
    [
        (kind, case)
        for case in cases([NUMPY, TORCH_CPU], WITH_ARRAYS)
        for kind in NOT_ARRAYS
        if any(TYPES.get(kind) not in case.op.takes(name) for name in case.op.arrays)
    ],
)
def test_what_is_not_an_array_of_a_known_type(case, kind):
    for name, sample in each_array_replaced(case, lambda x: NOT_ARRAYS[kind](x.astype("float32") if is_fp8(x) else x)):
        optional = case.op.parameters[name.partition("[")[0]].default is None
        if TYPES.get(kind) in case.op.takes(name) or (kind == "none" and optional):
            continue
        out = mapped(case.backend.put, poison := poisoned_out(case))
        with pytest.raises(TypeError, match=re.escape(f"{case.op.name}: {name} ")):
            case.call(sample, out=out)
        for pair in zip(map(case.backend.to_numpy, parts(out)), parts(poison), strict=True):
            assert_matches(*pair)


@each("case", cases([TORCH_CPU, TORCH], [op for op in with_out(WITH_ARRAYS) if op.derivatives]))
def test_a_tensor_that_needs_a_gradient(case):
    expected = case.expected(case.sample((3,)))
    for name, sample in each_array_replaced(case, lambda x: torch.nn.Parameter(case.backend.put(x), is_float(x))):
        if sample.named[name].requires_grad:
            case.refuses(TypeError, [name, "gradient"], sample, out=poisoned_out(case))
        with torch.no_grad():
            assert_matches(mapped(case.backend.to_numpy, case.call(sample)), expected)
    out = mapped(case.backend.put, poisoned_out(case))
    parts(out)[0].requires_grad_()
    case.refuses(TypeError, ["out", "gradient"], case.sample((3,)), out=out)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_that_would_miss_the_call():
    x = torch.ones(2, 3)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="gradient"):
        gk.add(torch.autograd.forward_ad.make_dual(x, x), x)
    with pytest.raises(TypeError, match="add: a "):
        torch.vmap(lambda row: gk.add(row, 1))(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor():
    with pytest.raises(TypeError, match="add: a is a nested tensor"):
        gk.add(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), 1)


def test_traced_and_deleted_jax_arrays():
    x = JAX_CPU.put(np.float32([1, 2]))
    with pytest.raises(TypeError, match="traced"):
        JAX_CPU.jax.jit(lambda x: gk.add(x, 1))(x)
    x.delete()
    with pytest.raises(ValueError, match="deleted"):
        gk.add(x, 1)


@each("case", cases(BACKENDS, BROADCASTING) + cases([TORCH], [ADD, SAXPY], ("float16",), ladder=True))
def test_shapes_that_do_not_broadcast(case):
    for first, second in ((2, 3), (4,)), ((2, 3), (3, 2)), ((0,), (2,)):
        args = (*case.arguments(first)[:-1], case.arguments(second)[-1])
        out = empty(first, case.dtype) if case.backend.writable else None
        case.refuses(ValueError, [str(first), str(second)], *args, out=out)


@each("backend", PROCESSORS)
@each("op, dtype", [(op, dtype) for op in EVERY if op.arrays for dtype in DTYPES if dtype not in op.dtypes])
def test_a_type_that_the_operation_does_not_take(backend, op, dtype):
    sample = Case(backend, op, dtype).sample((3,)).mapped(lambda arg: 2 if isinstance(arg, float) else arg)
    Case(backend, op).refuses(TypeError, [dtype, *["floating-point"] * (dtype in INTEGERS)], sample)


@each("backend", WRITABLE)
@each("op", [BLUR1D, SOFTMAX])
def test_dim_must_be_an_axis(backend, op):
    case, x, out = Case(backend, op), random((2, 3), "float32"), empty((2, 3), "float32")
    for dim in 2, -3, 2**40:
        case.refuses(ValueError, ["dim", str(dim)], x, dim, out=out)
    for dim in 1.0, "0", None, (0,), np.array(0.5):
        case.refuses(TypeError, ["dim"], x, dim, out=out)
    case.check(x, np.int64(0))


@each("case", cases([NUMPY], [op for op in WITH_ARRAYS if arrays_only(op)]))
def test_a_number_where_an_array_is_needed(case):
    for name, sample in each_array_replaced(case, lambda x: 1.5):
        if name in arrays_only(case.op):
            case.refuses(TypeError, [name, "array"], sample)


@each("backend", [NUMPY, TORCH_CPU])
def test_ragged_lists_and_huge_integers(backend):
    add, x = Case(backend, ADD), np.float32([1, 2])
    add.refuses(ValueError, ["b", "rectangular"], x, [[1, 2], [3]], out=x)
    add.refuses(ValueError, ["b", "int64"], x, 2**63, out=x)


def test_asnumpy_does_not_drop_a_mask():
    with pytest.raises(TypeError, match="asnumpy: x is a masked array"):
        gk.asnumpy(np.ma.masked_array([1, 2], [False, True]))


def test_copy_takes_only_a_list_that_dst_can_hold():
    dst = np.uint8([7, 7])
    for src in [1.5, 2], [300, 2], [float("nan"), 2], [[1], 2]:
        with pytest.raises(ValueError, match="copy: src"):
            gk.copy(dst, src)
    for src in [None, 2], ["1", "2"], [1j, 2]:
        with pytest.raises(TypeError, match="copy: src"):
            gk.copy(dst, src)
    assert dst.tolist() == [7, 7]
    assert gk.copy(dst, [1.0, 255]).tolist() == [1, 255]


def test_a_result_too_large_to_address():
    column = np.broadcast_to(np.float32(1), (2**40, 1))
    with pytest.raises(ValueError, match="add: the result"):
        gk.add(column, column.T, device="cpu")


def test_the_exceptions_derive_from_pythons():
    assert issubclass(gk.OutOfMemoryError, MemoryError)
    assert all(issubclass(error, RuntimeError) for error in (gk.CudaError, gk.CompileError, gk.NoDeviceError))


def test_a_view_of_a_freed_storage_is_refused():
    whole = torch.ones(100_000)
    view = gk.add(whole, 0, out=whole)[50_000:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage is freed"):
        gk.add(view, 1)


def test_spellings_that_could_mean_two_things_are_refused():
    x = torch.ones(3)
    for out in (), (x,), (x, x, x):
        with pytest.raises(ValueError, match="add: out is a tuple"):
            gk.add(x, x, out=out)
    with pytest.raises(ValueError, match="variant is empty"):
        gk.add(x, x, variant="")
    with pytest.raises(TypeError, match="dtype is float,"):
        gk.astype(x, "float")
