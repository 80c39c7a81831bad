"""Every kind of array is read in place, and the first one chooses the kind of the result."""

import array
import ctypes
import itertools

import numpy as np
import pytest
import torch

import gokern as gk
from gokern.bench._ops.elementwise import ADD, ASTYPE, MUL
from gokern.bench._record.rounding import parts
from gokern.bench._record.values import DTYPES, random
from support.backends import (
    BACKENDS,
    CUPY,
    INTERFACE,
    JAX,
    JAX_CPU,
    NUMPY,
    STAGED,
    TORCH,
    TORCH_CPU,
    OnlyDLPack,
    OnlyInterface,
)
from support.harness import Case, arguments, assert_matches, cases, each, in_layouts, needs_fp8
from support.layouts import LAYOUTS, holding, mapped
from support.operations import DESIGNS, MAP_DESIGNS


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._owner.__dlpack__(stream=stream)


class OnlyArray:
    def __init__(self, owner):
        self._owner = owner

    def __array__(self, dtype=None, copy=None):
        return self._owner.copy()


class OnlyArrayInterface:
    def __init__(self, owner):
        self._owner, self.__array_interface__ = owner, owner.__array_interface__


HOST_PROTOCOLS = {kind.__name__: kind for kind in (OnlyDLPack, OldDLPack, OnlyArray, OnlyArrayInterface, memoryview)}
GPU_PROTOCOLS = {kind.__name__: kind for kind in (OnlyDLPack, OldDLPack, OnlyInterface)}


OF_ARRAYS = [op for op in DESIGNS if op.arrays and not op.mutates and not needs_fp8(op)]  # which few protocols carry


def wrapped(case, sample, wrap):
    placed = sample.mapped(case.backend.put)
    return placed.but(**{name: wrap(placed.named[name]) for name in sample.arrays})


def own_array(values):
    """Return the values as a gokern.Array."""
    return gk.astype(OnlyDLPack(TORCH.put(values)), values.dtype)


@each("case", cases([NUMPY, STAGED], OF_ARRAYS))
@each("protocol", HOST_PROTOCOLS)
def test_a_host_protocol_gives_numpy(case, protocol):
    for layout in "dense", "transposed", "reversed":
        sample = case.sample((5, 7), layout)
        result = case.call(wrapped(case, sample, HOST_PROTOCOLS[protocol]))
        assert all(map(NUMPY.made, parts(result)))
        assert_matches(result, case.expected(sample))


@each("case", cases([TORCH], OF_ARRAYS))
@each("protocol", GPU_PROTOCOLS)
def test_a_gpu_protocol_gives_an_array_of_ours(case, protocol):
    for layout in "dense", "offset", "transposed":
        sample = case.sample((5, 7), layout)
        result = case.call(wrapped(case, sample, GPU_PROTOCOLS[protocol]))
        assert all(map(INTERFACE.made, parts(result)))
        assert_matches(mapped(gk.asnumpy, result), case.expected(sample))


@each("backend, protocol", [(NUMPY, "OnlyDLPack"), (NUMPY, "memoryview"), (TORCH, "OnlyDLPack"), (TORCH, "OldDLPack")])
def test_out_through_a_protocol(backend, protocol):
    x = backend.put(np.float32([1, 2]))
    out = HOST_PROTOCOLS[protocol](x)
    assert Case(backend, ADD).call(x, 1, out=out) is out
    assert x.tolist() == [2, 3]


def test_a_protocol_that_may_copy_or_forbids_writing_is_no_output():
    x = np.float32([1, 2])
    frozen = np.frombuffer(x.tobytes(), np.float32)
    for out in OnlyArray(x), OnlyDLPack(frozen), memoryview(frozen):
        Case(NUMPY, ADD).refuses(ValueError, ["out", "writable"], x, x, out=out)


def test_the_standard_librarys_buffers():
    add = Case(NUMPY, ADD).call
    assert_matches(add(b"\x01\x02", bytearray([3, 4])), np.uint8([4, 6]))
    assert_matches(add(array.array("f", [1, 2]), (ctypes.c_float * 2)(3, 4)), np.float32([4, 6]))


ON_HOST, ON_GPU = (NUMPY, TORCH_CPU, JAX_CPU), (TORCH, CUPY, JAX, INTERFACE)


@each("first, second", [*itertools.permutations(ON_HOST, 2), *itertools.permutations(ON_GPU, 2)])
def test_the_first_array_chooses_the_kind(first, second):
    a, b = arguments(ADD, (5, 7))
    result = Case(first, ADD).call(first.put(a), second.put(b))
    assert first.made(result)
    assert_matches(first.to_numpy(result), ADD.expected(a, b))


@each("case", cases([JAX_CPU, JAX], MAP_DESIGNS))
def test_jax_inputs_of_any_origin_are_left_unchanged(case):
    sample = case.sample((5, 7))
    computed = wrapped(case, sample, lambda x: x.T.T)
    assert_matches(mapped(np.asarray, case.call(computed)), case.expected(sample))
    for name, before in sample.arrays.items():
        assert_matches(np.asarray(computed.named[name]), before)


@each("backend", [TORCH_CPU, TORCH])
def test_a_lazily_negated_tensor(backend):
    z = torch.tensor([1 + 2j], device=backend.device)
    assert gk.add(z.conj().imag, z.conj().imag).tolist() == [-4]
    Case(backend, ADD).refuses(ValueError, ["out", "negated"], z.real, z.real, out=z.conj().imag)


@each("backend", [TORCH_CPU, TORCH])
def test_a_tensor_subclass(backend):
    class Tagged(torch.Tensor):
        pass

    x = backend.put(np.float32([1, 2]))
    assert gk.add(x.as_subclass(Tagged), x).tolist() == [2, 4]


@each("backend", [TORCH_CPU, TORCH])
def test_a_torch_result_is_an_ordinary_tensor(backend):
    result = gk.add(backend.put(np.float32([1, 2])), 1)
    assert not result.requires_grad
    assert result.resize_(100_000)[:2].tolist() == [2, 3]


@each("case, layout", in_layouts(cases(BACKENDS, [ASTYPE], ("float32",)), LAYOUTS))
def test_asnumpy(case, layout):
    x = holding(random((5, 7), case.dtype), layout)
    result = gk.asnumpy(case.backend.put(x))
    assert NUMPY.made(result)
    assert_matches(result, x)


@each("case", cases(BACKENDS, [ASTYPE], ("uint8", "bfloat16")))
def test_asnumpy_of_other_types_and_shapes(case):
    for shape in (0, 3), (), (9,):
        x = holding(random(shape, case.dtype))
        assert_matches(gk.asnumpy(case.backend.put(x)), x)


@pytest.mark.gpu("torch")
@each("dtype", DTYPES)
def test_our_array_is_an_input_an_output_and_an_export(dtype):
    x = random((5, 7), dtype)
    ours = own_array(x)
    assert (ours.shape, ours.dtype, ours.device) == (x.shape, x.dtype, "cuda:0")
    shared = torch.from_dlpack(ours)
    assert gk.add(ours, ours, out=ours) is ours
    assert INTERFACE.made(gk.mul(ours, 2))
    del ours
    assert_matches(TORCH.to_numpy(shared), ADD.expected(x, x))


@pytest.mark.gpu("torch", "cupy", "jax")
def test_every_framework_takes_our_array():
    x = random((5, 7), "float32")
    ours = own_array(x)
    assert_matches(CUPY.cupy.from_dlpack(ours).get(), x)
    assert_matches(CUPY.cupy.asarray(OnlyInterface(ours)).get(), x)
    assert_matches(np.asarray(JAX.jax.dlpack.from_dlpack(ours)), x)
    assert_matches(torch.as_tensor(OnlyInterface(ours), device="cuda").cpu().numpy(), x)


@pytest.mark.gpu("torch")
def test_our_array_is_not_copied_by_accident():
    ours = own_array(np.float32([1, 2]))
    with pytest.raises(TypeError, match="asnumpy"):
        np.asarray(ours)


@pytest.mark.gpu("torch")
def test_a_cuda_interface_that_cannot_be_served():
    x, host = torch.ones(4, device="cuda"), np.ones(4, np.float32)
    mul = Case(TORCH, MUL)
    mul.refuses(TypeError, ["a ", "mask"], OnlyInterface(x, mask=x), 2)
    mul.refuses(TypeError, ["a ", "complex64"], OnlyInterface(x, typestr="<c8", shape=(2,)), 2)
    mul.refuses(ValueError, ["a ", "not GPU memory"], OnlyInterface(x, data=(host.ctypes.data, False)), 2)
