"""`out=`: in place, overlapping, and what may not be written."""

import math

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.blur import BLUR1D
from gokern.bench._ops.elementwise import ADD, MUL, SAXPY
from gokern.bench._record.rounding import parts
from support.backends import CUPY, INTERFACE, JAX, JAX_CPU, NUMPY, STAGED, TORCH, TORCH_CPU, WRITABLE, OnlyInterface
from support.harness import Case, assert_matches, cases, each, in_layouts
from support.layouts import buffer_of, empty, mapped, offset_of
from support.operations import DESIGNS, MAP_DESIGNS, with_ladders, with_out

WITH_OUT = with_out(DESIGNS)


def out_with(case, expected, first):
    """Return an `out` whose first result is that one."""
    out = case.out_for(expected)
    return (first, *out[1:]) if isinstance(out, tuple) else first


@each(
    "case",
    with_ladders([TORCH], only=with_out)
    + cases([NUMPY, STAGED], WITH_OUT)
    + cases([TORCH_CPU, INTERFACE, CUPY], with_out(MAP_DESIGNS)),
)
def test_out_on_top_of_each_input(case):
    for length in 5, 70_001:
        sample = case.sample((length,))
        expected = case.expected(sample)
        result = expected.values
        for array in (x for name, x in sample.arrays.items() if name not in case.op.mutates):
            for shift in 0, 1, -1, 8:
                start = offset_of(array) + shift * result.itemsize
                if start + result.nbytes <= buffer_of(array).size:  # an input may be shorter than the result
                    first = np.ndarray(result.shape, result.dtype, buffer_of(array), start)
                    case.check(sample, out=out_with(case, expected, first), expected=expected)


@each(
    "case, layout", in_layouts(cases(WRITABLE, [ADD, SAXPY, BLUR1D]), ["transposed", "stepped", "reversed", "swapped"])
)
def test_in_place_on_a_view(case, layout):
    args = case.arguments((37, 65), layout)
    case.check(*args, out=args[-1])


@each("case", cases(WRITABLE, [ADD], ladder=True))
def test_a_matrix_plus_its_transpose_into_itself(case):
    a, _ = case.arguments((100, 100))
    case.check(a, a.T, out=a)
    case.check(a, a, out=a.T)


@each("case", cases(WRITABLE, [ADD, MUL]))
def test_out_contains_an_operand_that_is_broadcast(case):
    a, _ = case.arguments((300, 257))
    for part in a[0], a[:, :1], a[0, 0, ...]:
        case.check(a, part, out=a)


@each("case", cases([NUMPY, STAGED, CUPY], [ADD]))
def test_out_reverses_or_interleaves_with_an_input(case):
    a, b = case.arguments((70_002,))
    case.check(a, b, out=a[::-1])
    case.check(a[::2], b[::2], out=a[1::2])


@each("case", cases(WRITABLE, [ADD, SAXPY]))
def test_only_a_true_overlap_needs_scratch(case):
    args = case.arguments((64, 64))
    assert case.explain(*args, out=args[-1]).scratch == 0
    assert case.explain(*args, out=args[-1].T).scratch == args[-1].nbytes


@each("case", cases(WRITABLE, WITH_OUT))
def test_an_out_of_the_wrong_shape_type_or_strides(case):
    sample = case.sample((4, 6))
    expected = case.expected(sample)
    shape, dtype = expected.values.shape, expected.values.dtype

    def refuses(error, words, first):
        case.refuses(error, ["out", *words], sample, out=out_with(case, expected, first))

    for wrong in {shape[::-1], (math.prod(shape),), (2, *shape), (0,)} - {shape}:
        refuses(ValueError, [str(wrong), str(shape)], empty(wrong, dtype))
    refuses(TypeError, ["float64", dtype.name], empty(shape, "float64"))
    if shape:
        refuses(ValueError, ["overlaps itself"], empty(shape, dtype, "broadcast"))
    if math.prod(shape[1:]) > 2:
        strides = [(2 if axis == 0 else math.prod(shape[axis + 1 :])) * dtype.itemsize for axis in range(len(shape))]
        refuses(ValueError, ["overlaps itself"], np.ndarray(shape, dtype, buffer_of(empty(shape, dtype)), 0, strides))


@each("case", cases([NUMPY, STAGED], WITH_OUT))
def test_a_read_only_array_is_an_input_but_no_output(case):
    sample = case.sample((9,))
    expected, sample = case.expected(sample), sample.mapped(case.backend.put)
    first = np.zeros_like(expected.values)
    for array in (*(x for name, x in sample.arrays.items() if name not in case.op.mutates), first):
        array.flags.writeable = False
    assert_matches(case.call(sample), expected)
    with pytest.raises(ValueError, match=r"out(\[0\])? is read-only"):
        case.call(sample, out=out_with(case, expected, first))
    assert not first.any()


@pytest.mark.gpu("torch")
def test_read_only_gpu_memory_is_no_output():
    x = torch.ones(4, device="cuda")
    frozen = OnlyInterface(x, data=(x.data_ptr(), True))
    Case(TORCH, ADD).refuses(ValueError, ["out is read-only"], x, x, out=frozen)
    assert Case(TORCH, ADD).call(x, frozen).tolist() == [2] * 4


@each("case", cases([JAX_CPU, JAX], WITH_OUT))
def test_a_jax_array_is_no_output(case):
    sample = case.sample((9,))
    case.refuses(ValueError, ["out", "JAX"], sample, out=mapped(np.zeros_like, case.out_for(case.expected(sample))))


def test_out_must_be_one_array():
    add, x = Case(NUMPY, ADD), np.float32([1, 2])
    for out in [0.0, 0.0], 3.0, "x":
        add.refuses(TypeError, ["out"], x, x, out=out)
    add.refuses(ValueError, ["out"], x, x, out=(x.copy(), x.copy()))


@each("case", cases([TORCH_CPU, TORCH], [op for op in DESIGNS if op in WITH_OUT or op.mutates]))
@each("named_device", [False, True])
def test_backward_notices_that_a_saved_tensor_was_written(case, named_device):
    sample = case.sample((9,))
    out, sample = mapped(case.backend.put, case.out_for(case.expected(sample))), sample.mapped(case.backend.put)
    written = [*parts(out), *(sample.named[name] for name in case.op.mutates)]
    written = [x.view(torch.uint8) if x.itemsize == 1 else x for x in written]  # torch cannot sum FP8
    losses = [(torch.ones((), device=x.device, requires_grad=True) * x).real.sum() for x in written]
    case.call(sample, out=out, device=case.backend.device if named_device else None)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each("backend", [TORCH_CPU, TORCH])
def test_out_under_inference_mode(backend):
    with torch.inference_mode():
        x = torch.ones(3, device=backend.device)
        for device in None, backend.device:
            Case(backend, ADD).call(x, x, out=x, device=device)
        assert x.tolist() == [4, 4, 4]


def big(backend):
    """Under some builds of Python small host tensors lie below 4 GiB, where the fast path takes no address."""
    return torch.zeros(4, 9 << 20 if backend is TORCH_CPU else 16, device=backend.device)[:, :16]


WRITERS = {
    "fast": lambda x, out: gk.add(x, 1, out=out),
    "slow": lambda x, out: gk.add(x, 1, out=out, device=x.device),
    "first": lambda x, out: gk.add_rms_norm(x, x + 1, out=(out, torch.empty_like(x))),
    "second": lambda x, out: gk.add_rms_norm(x, x + 1, out=(torch.empty_like(x), out)),
    "overlapping": lambda x, out: gk.softmax(out, 0, out=out),
    "copy": lambda x, out: gk.copy(out, x + 1),
    "upload": lambda x, out: gk.copy(out, np.ones(x.shape, "float32")),
    "dequantize": lambda x, out: gk.dequantize(gk.quantize(x + 1), out=out),
    "formula": lambda x, out: gk.elementwise("x + 1")(x=x, out=out),
}
each_writer = pytest.mark.parametrize(
    "backend, write",
    [
        pytest.param(backend, write, id=f"{backend}-{name}", marks=backend.marks)
        for backend in (TORCH_CPU, TORCH)
        for name, write in WRITERS.items()
        if backend.on_gpu or name != "formula"
    ],
)


@each_writer
def test_an_inference_tensor_is_written_in_inference_mode_alone(backend, write):
    with torch.inference_mode():
        x, out = big(backend), big(backend)
    gk.add(x, x)  # opens the fast path, and reading one is fine
    for mode in torch.enable_grad, torch.no_grad:
        with mode(), pytest.raises(ValueError, match=r"(out|dst) is an inference tensor outside inference mode"):
            write(x, out)
    assert not out.any()
    with torch.inference_mode():
        write(x, out)
    assert out.all()


@each_writer
@each("mode", [torch.enable_grad, torch.inference_mode])
def test_every_write_advances_the_version(backend, write, mode):
    x, out = big(backend), big(backend)
    gk.add(x, x)
    with mode():
        write(x, out)
    assert out.all() and out._version > 0 and x._version == 0


@each("backend", [TORCH_CPU, TORCH])
def test_a_quantized_out_is_a_tensor_like_any_other(backend):
    ones = torch.ones(4, 16, device=backend.device)
    with torch.inference_mode():
        q = gk.quantize(0 * ones)
    with pytest.raises(ValueError, match="quantize: out is an inference tensor"):
        gk.quantize(ones, out=q)
    assert not gk.dequantize(q).any()
    q = gk.quantize(0 * ones)
    loss = gk.quantized_linear(ones.clone().requires_grad_(), q).sum()
    gk.quantize(ones, out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each("backend", [TORCH_CPU, TORCH])
@each("path", ["fast", "slow"])
def test_a_tensor_whose_data_was_assigned_is_writable_if_it_is_for_torch(backend, path):
    """A module that is moved or cast under inference mode has such parameters."""
    x, versioned, plain = big(backend), big(backend), big(backend)
    with torch.inference_mode():
        unversioned, versioned.data = big(backend), big(backend)
    unversioned.data = plain
    gk.add(x, x)
    assert WRITERS[path](x, versioned.zero_()).all()
    with pytest.raises(RuntimeError, match="inference tensor"):
        unversioned.zero_()
    with pytest.raises(ValueError, match="inference tensor"):
        WRITERS[path](x, unversioned)


@pytest.mark.gpu("torch")
@each("sequence", [tuple, list])
def test_a_kernel_reads_an_inference_tensor_but_does_not_write_one(sequence):
    kernel = gk.Kernel("__global__ void next(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x] + 1; }")
    with torch.inference_mode():
        frozen = torch.zeros(4, device="cuda")
    y = torch.zeros(4, device="cuda")
    for _ in range(2):  # the first opens the fast path
        kernel(1, 4, sequence((frozen, y)))
    with pytest.raises(ValueError, match=r"args\[1\] is an inference tensor outside inference mode"):
        kernel(1, 4, sequence((y, frozen)))
    assert (frozen.tolist(), y.tolist(), y._version) == ([0] * 4, [1] * 4, 2)
    with torch.inference_mode():
        kernel(1, 4, sequence((y, frozen)))
    assert frozen.tolist() == [2] * 4
