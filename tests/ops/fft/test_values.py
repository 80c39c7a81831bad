"""The Fourier transforms' values and refusals, on every kind of array."""

import itertools
import math
import time

import numpy as np
import pytest

import gokern as gk
from gokern.bench._record.values import COMPLEX, DTYPES
from ops.fft.cases import CALLS, NAMES, assert_transform, exact, result_type, signal
from support.backends import BACKENDS, CUPY, INTERFACE, NUMPY, PROCESSORS, STAGED, TORCH, TORCH_CPU
from support.harness import Scene, each
from support.layouts import FORWARD, IRREGULAR, LAYOUTS, empty, holding


def check(backend, name, x, out=None, **options):
    """Check the result, and that nothing else was written. `out` is a view, or the name of a layout."""
    if isinstance(out, str):
        out = empty(exact(name, x, **options).shape, result_type(name, x), out)
    scene = Scene(backend)
    target = scene.put(out)
    result = getattr(gk, name)(scene.put(x), out=target, **backend.options, **options)
    got = scene.collect(out)
    assert backend.made(result) if out is None else result is target
    assert_transform(backend.to_numpy(result) if out is None else got, name, x, **options)


@each("backend", PROCESSORS)
@each("dtype", COMPLEX)
def test_lengths_axes_and_norms(backend, dtype):
    for name, shape, options in CALLS:
        check(backend, name, signal(name, shape, dtype), **options)


@each("backend", BACKENDS)
def test_each_kind_of_array(backend):
    for name in NAMES:
        check(backend, name, signal(name, (3, 5, 5 if name == "irfft" else 8)))


@each("layout", LAYOUTS)
def test_layouts_on_the_cpu(layout):
    for (name, shape, options), dtype in zip(CALLS, itertools.cycle(COMPLEX)):
        check(NUMPY, name, signal(name, shape, dtype, layout), **options)
        if layout != "broadcast":
            check(NUMPY, name, signal(name, shape, dtype), layout, **options)


@each("backend", [TORCH_CPU, TORCH])
def test_layouts_in_turn(backend):
    layouts = zip(itertools.cycle(FORWARD[1:]), itertools.cycle(FORWARD[1:-1]))
    for (name, shape, options), (layout, out) in zip(CALLS, layouts, strict=False):
        check(backend, name, signal(name, shape, layout=layout), out, **options)


@each("backend, layout", [(CUPY, "reversed"), (STAGED, "transposed"), *itertools.product([INTERFACE], IRREGULAR)])
def test_layouts_that_torch_lacks(backend, layout):
    check(backend, "ifft", signal("ifft", (3, 8), "complex128", layout), layout)


@each("backend", PROCESSORS)
def test_real_and_integer_types(backend):
    for dtype in DTYPES:
        for name in ("fft", "rfft") if backend.on_gpu else NAMES:
            check(backend, name, signal(name, (3, 8), dtype))
    check(backend, "irfft", signal("irfft", (3, 5), "float32"))


@each("backend", PROCESSORS)
def test_long_and_prime_lengths(backend):
    for n, dtype in (1024, "complex64"), (1000, "complex128"), (1009, "complex64"), (1 << 16, "complex64"):
        for name in "fft", "rfft", "irfft":
            check(backend, name, signal(name, (3, n // 2 + 1 if name == "irfft" else n), dtype), n=n)
    check(backend, "ifft2", signal("ifft2", (2, 64, 128)))


def test_every_short_length_on_the_cpu():
    for n, name in itertools.product([*range(1, 140), 61 * 61, 2 * 67 * 3], ["ifft", "rfft", "irfft"]):
        x = signal(name, (n,), "complex128")
        assert_transform(getattr(gk, name)(x, n, device="cpu"), name, x, n=n)


def test_ragged_blocks_and_four_steps_on_the_cpu():
    """Lines are interleaved up to 4,096 points, and a pair of real samples is one."""
    for n, name in itertools.product([35, 4096, 4099, 59 * 61 * 5, 2 * 4100], ["ifft", "rfft", "irfft"]):
        for shape, dim, dtype in ((3, n - 3), 1, "complex128"), ((n + 1, 19), 0, "complex64"), ((2, n), 1, "float16"):
            x = signal(name, shape, dtype)
            assert_transform(getattr(gk, name)(x, n, dim, device="cpu"), name, x, n=n, dim=dim)


def test_a_signals_bits_do_not_depend_on_its_batch_on_the_cpu():
    for n, name in itertools.product([60, 67, 4100, 2 * 4100], ["fft", "rfft", "irfft"]):
        x = signal(name, (5, n), "complex128")
        alone = getattr(gk, name)(x[4], n, device="cpu")
        assert np.array_equal(getattr(gk, name)(x, n, device="cpu")[4], alone)
        assert np.array_equal(getattr(gk, name)(x.T.copy(), n, 0, device="cpu")[:, 4], alone)


def test_a_prime_length_is_not_quadratic_on_the_cpu():
    def seconds(n):
        x, start = signal("fft", (n,), "complex128"), time.process_time()
        result = gk.fft(x, device="cpu")
        spent = time.process_time() - start
        assert_transform(result, "fft", x)
        return spent

    assert seconds(65537) < 200 * seconds(65536)  # by the definition it would take thousands of times as long


@each("backend", [NUMPY, STAGED])
def test_a_batch_of_several_chunks(backend):
    x = signal("rfft", (1100, 1024))
    assert not backend.on_gpu or gk.explain("rfft", x, **backend.options).chunks > 1
    check(backend, "rfft", x)


@each("backend", [*PROCESSORS, STAGED])
def test_empty_arrays(backend):
    for name in NAMES:
        check(backend, name, signal(name, (0, 5, 8)))
        lengths = {"s": (5, 8)} if name.endswith("2") else {"n": 8}
        result = getattr(gk, name)(backend.put(signal(name, (3, 5, 0))), **lengths, **backend.options)
        assert np.array_equal(backend.to_numpy(result), np.zeros((3, 5, 5 if name == "rfft" else 8)))


@each("backend", [*PROCESSORS, STAGED])
def test_out_may_overlap_x(backend):
    x = signal("fft", (8, 8))
    check(backend, "ifft", x, x)
    check(backend, "fft", x, x.T)
    check(backend, "irfft", x[:, :5], x.view("float32")[:, :8])


@each("backend", PROCESSORS)
def test_nan_stays_in_its_own_signal(backend):
    x = signal("fft", (3, 8))
    x[1, 2] = complex(math.nan, math.nan)
    result = backend.to_numpy(gk.fft(backend.put(x), **backend.options))
    assert np.isnan(result[1]).all()
    assert_transform(result[::2], "fft", x[::2])


@each("backend", PROCESSORS)
@each("name", ["rfft", "irfft"])
def test_a_real_signal_is_untouched_by_its_neighbours(backend, name):
    for n in 7, 8, 262, 375, 1009, 2018:
        x = signal(name, (6, n if name == "rfft" else n // 2 + 1))
        x[1] *= 1e6
        x[2, 1] = x[5, 1] = math.nan
        result = backend.to_numpy(getattr(gk, name)(backend.put(x), n, **backend.options))
        assert_transform(result[[0, 1, 3, 4]], name, x[[0, 1, 3, 4]], n=n)


@each("backend", PROCESSORS)
def test_irfft_ignores_the_imaginary_parts_at_the_ends(backend):
    for n in 8, 1009:
        x = signal("irfft", (3, n // 2 + 1))
        clean = backend.to_numpy(gk.irfft(backend.put(x), n, **backend.options))
        x.imag[:, [0, -1] if n % 2 == 0 else 0] = 1e30
        assert np.array_equal(backend.to_numpy(gk.irfft(backend.put(x), n, **backend.options)), clean)


def test_lists_and_other_spellings():
    assert gk.fft([1, 1j, -1, -1j], device="cpu").tolist() == [0, 4, 0, 0]
    assert gk.rfft([1, 2], device="cpu").dtype == np.complex64
    x = signal("fft2", (3, 4))
    assert_transform(gk.fft2(x, np.array([-1, 6]), [0, 1], "backward", device="cpu"), "fft2", x, s=(3, 6))


@each("backend", PROCESSORS)
def test_the_plan_names_the_library(backend):
    x = backend.put(signal("fft", (3, 8)))
    plan = gk.explain("fft", x, **backend.options)
    assert (plan.variant, plan.launches) == ("cufft" if backend.on_gpu else "default", [])
    assert (plan.bytes, plan.flops) == (2 * 24 * 8, 5 * 24 * 3)


REFUSALS = [
    ("fft", (3, 8), {"n": 0}, ValueError, "n is 0, but must be at least 1"),
    ("ifft", (3, 8), {"n": -1}, ValueError, "n is -1"),
    ("fft", (3, 8), {"n": 2**62}, ValueError, "the result has shape"),
    ("fft", (3, 8), {"n": 2.0}, TypeError, "n is"),
    ("fft", (3, 8), {"n": "8"}, TypeError, "n is"),
    ("fft", (3, 8), {"dim": 2}, ValueError, "dim is 2"),
    ("fft", (3, 8), {"dim": None}, TypeError, "dim must be an integer"),
    ("fft", (3, 8), {"norm": "unit"}, ValueError, 'norm is "unit", but must be None'),
    ("fft", (3, 8), {"norm": 1}, TypeError, "norm is 1"),
    ("fft", (), {}, ValueError, r"x has shape \(\)"),
    ("fft", (3, 0), {}, ValueError, "without n it needs a length of at least 1 along axis 1"),
    ("irfft", (3, 1), {}, ValueError, "without n it needs a length of at least 2"),
    ("rfft", (3, 8), {}, TypeError, "x has type complex64, but must be real"),
    ("fft2", (8,), {}, ValueError, "needs at least 2 dimension"),
    ("fft2", (3, 8), {"dim": (1, -1)}, ValueError, "dim names axis 1 twice"),
    ("fft2", (3, 8), {"dim": (0, 2)}, ValueError, r"dim\[1\] is 2"),
    ("fft2", (3, 8), {"dim": 0}, TypeError, "dim is 0, but must be two integers"),
    ("ifft2", (3, 8), {"s": (3, 8, 1)}, ValueError, "s has 3 items"),
    ("ifft2", (3, 8), {"s": (3, -2)}, ValueError, r"s\[1\] is -2"),
    ("irfft", (3, 5), {}, TypeError, "out is complex64, but the result is float32"),
    ("fft", (3, 8), {"n": 4}, ValueError, r"out has shape \(3, 8\), but the result has shape \(3, 4\)"),
]


@each("backend", [NUMPY, TORCH_CPU, TORCH])
def test_refusals_write_nothing(backend):
    for name, shape, options, error, words in REFUSALS:
        scene = Scene(backend)
        x, out = scene.put(holding(np.ones(shape, "complex64"))), scene.put(empty((3, 8), "complex64"))
        with pytest.raises(error, match=f"^{name}: .*{words}"):
            getattr(gk, name)(x, out=out, **options, **backend.options)
        scene.collect()
    with pytest.raises(TypeError, match=r"fft: x has type bool, .*complex64, complex128"):
        gk.fft(backend.put(holding(np.ones(3, bool))), **backend.options)


@pytest.mark.parametrize("n", [2 * 3**12, 262_147], ids=["in four steps", "by Bluestein's, in four steps"])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_long_transforms_on_the_cpu(name, n):
    x = signal(name, (400_001,), "float64" if name == "fft" else "complex128")[::-1]
    assert_transform(getattr(gk, name)(x, n, device="cpu"), name, x, n=n)
