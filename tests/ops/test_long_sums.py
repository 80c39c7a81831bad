"""Sums of up to 2²⁶ terms of one sign, in which no errors cancel and an accumulator that takes every term drifts.

The largest relative error against float64 may be twice torch's, plus two roundings. Where torch itself drifts, that
would excuse anything, so it must also stay within MOST roundings.
"""

import pytest
import torch
from torch.nn import functional

import gokern as gk
from support.knobs import tuned

MOST = {torch.float16: 2.5, torch.bfloat16: 2.5, torch.float32: 24}
FLOATS = list(MOST)
GPU = pytest.param("cuda", marks=pytest.mark.gpu("torch"))

each = pytest.mark.parametrize
on_gpu = pytest.mark.gpu("torch")
on_both = each("device", ["cpu", GPU])
in_floats = each("dtype", FLOATS, ids=str)


def positive(*shape, dtype, device="cuda", scale=1.0, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.rand(shape, generator=generator, device=device).mul_(scale).to(dtype)


def shortened(terms, device):
    return terms if device == "cuda" else min(terms, 1 << 19)


def error(got, want):
    return ((got.double() - want) / want).abs().max().item()


def check(ours, theirs, *args, precision=None):
    """Hold `ours(*args)` to `theirs` in float64. A rounding is half the `precision`, which is the result's eps."""
    __tracebackhide__ = True
    got, want = ours(*args), theirs(*(x.double() for x in args))
    rounding = (precision or torch.finfo(got.dtype).eps) / 2
    mine, torchs = error(got, want) / rounding, error(theirs(*args), want) / rounding
    assert mine <= min(2 * torchs + 2, MOST[got.dtype]), f"{mine:.2f} roundings, and torch {torchs:.2f}"


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def factors(m, n, k, dtype, device="cuda"):
    """Return x and a weight whose product is near 100, and so inside float16's range."""
    options = {"dtype": dtype, "device": device, "scale": 20 / k**0.5}
    return positive(m, k, **options), positive(n, k, **options, seed=1)


@pytest.mark.family("matmul")
@on_both
@in_floats
@each("m, n, k", [(1, 1, 1 << 26), (3, 3, (1 << 22) + 3), (64, 64, 1 << 20), (2, 40, (1 << 20) + 24), (33, 40, 3000)])
def test_products_with_a_small_result(device, dtype, m, n, k):
    x, weight = factors(m, n, shortened(k, device), dtype, device)
    check(gk.linear, functional.linear, x, weight)
    check(gk.matmul, torch.matmul, x.T.contiguous().T, weight.T.contiguous())


@pytest.mark.family("matmul")
@on_gpu
@in_floats
@each(
    "m, n, k", [(256, 256, 1 << 17), (1536, 1536, 1 << 17), (1, 4096, 1 << 17), (1024, 1024, 8192), (1536, 1536, 512)]
)
def test_products_that_fill_the_gpu(dtype, m, n, k):
    check(gk.linear, functional.linear, *factors(m, n, k, dtype))


@pytest.mark.family("matmul")
@on_gpu
@each("parts", [1, 7])
@each(
    "variant, dtype",
    [
        *((variant, torch.float32) for variant in ("naive", "tiled", "register_tiled", "few_rows", "small")),
        *((variant, torch.float16) for variant in ("register_tiled", "few_rows", "mma", "wgmma")),
    ],
    ids=str,
)
def test_each_variant_of_a_product(variant, dtype, parts):
    def ours(x, weight):
        return gk.linear(x, weight, variant=tuned(variant, split_k=parts))

    check(ours, functional.linear, *factors(5, 24, (1 << 21) + 8, dtype))


@pytest.mark.family("matmul")
@on_gpu
def test_tf32_keeps_its_own_precision():
    x, weight = factors(24, 24, 1 << 22, torch.float32)
    for variant in tuned("default"), tuned("mma", split_k=1), tuned("default", split_k=1):
        assert error(gk.linear(x, weight, precision="tf32", variant=variant), x.double() @ weight.double().T) < 2**-11


@pytest.mark.family("matmul")
@on_both
def test_float64_products(device):
    k = shortened(1 << 24, device)
    x = torch.full((12, k), 0.1, dtype=torch.float64, device=device)
    assert error(gk.linear(x, torch.ones_like(x)), 0.1 * k) < 32 * 2**-53


@pytest.mark.family("matmul")
@on_both
@in_floats
def test_the_weight_gradient_of_linear(device, dtype):
    def gradient(linear):
        def of(x, grad):
            weight = x.new_zeros(24, 16).requires_grad_()
            return torch.autograd.grad(linear(x.T, weight), weight, grad.T)[0]

        return of

    check(gradient(gk.linear), gradient(functional.linear), *factors(16, 24, shortened(1 << 22, device), dtype, device))


@pytest.mark.family("quantized")
@each(
    "device, dtype, variant",
    [
        ("cpu", torch.float32, "default"),
        ("cpu", torch.float16, "default"),
        pytest.param("cuda", torch.float32, "default", marks=on_gpu),
        pytest.param("cuda", torch.bfloat16, "default", marks=on_gpu),
        *(pytest.param("cuda", torch.float16, variant, marks=on_gpu) for variant in ("reference", "mma", "wgmma")),
    ],
    ids=str,
)
@each("rows", [1, 40])
def test_quantized_products(device, dtype, variant, rows):
    x, weight = factors(rows, 8, shortened(1 << 22, device), dtype, device)
    q = gk.quantize(weight)
    check(lambda x, _: gk.quantized_linear(x, q, variant=tuned(variant)), functional.linear, x, gk.dequantize(q))


@pytest.mark.family("conv")
@each(
    "device, dtype, variant",
    [
        ("cpu", torch.float32, "default"),
        *(pytest.param("cuda", torch.float32, variant, marks=on_gpu) for variant in ("direct", "register_tiled")),
        *(pytest.param("cuda", torch.float16, variant, marks=on_gpu) for variant in ("direct", "implicit_gemm")),
    ],
    ids=str,
)
@each("channels, taps", [(1 << 18, 3), (64, 1 << 13), (1, 1 << 19)])
def test_convolutions(device, dtype, variant, channels, taps):
    options = {"dtype": dtype, "device": device, "scale": 0.02}
    x, weight = positive(1, channels, taps + 9, **options), positive(16, channels, taps, **options, seed=1)

    def by_product(x, weight):
        """cuDNN does not take every such filter, and is slow on the rest."""
        return weight.flatten(1) @ x[0].unfold(1, taps, 1).transpose(1, 2).flatten(0, 1)

    check(lambda x, weight: gk.conv1d(x, weight, variant=tuned(variant))[0], by_product, x, weight)


def by_softmax(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


@pytest.mark.family("attention")
@each(
    "device, dtype, variant",
    [
        ("cpu", torch.float32, "default"),
        ("cpu", torch.float16, "default"),
        *(pytest.param("cuda", torch.float32, variant, marks=on_gpu) for variant in ("naive", "tiled")),
        *(pytest.param("cuda", torch.float16, v, marks=on_gpu) for v in ("naive", "tiled", "mma", "wgmma", "decode")),
        pytest.param("cuda", torch.bfloat16, "wgmma", marks=on_gpu),
    ],
    ids=str,
)
@each("rise", [0, 16])
def test_attention_over_many_keys(device, dtype, variant, rise):
    """With a rise, later keys score higher, so that what has been summed is rescaled again and again."""
    keys, options = shortened(1 << 22, device), {"dtype": dtype, "device": device}
    q, k, v = (positive(1, 2, length, 16, **options, seed=seed) for seed, length in enumerate((3, keys, keys)))
    q[..., 0], k[..., 0] = 4, torch.linspace(0, rise, keys)
    v[..., 0] += torch.linspace(0, 1, keys, device=device)
    check(lambda *args: gk.attention(*args, variant=tuned(variant)), by_softmax, q, k, v)


@pytest.mark.family("attention")
@on_gpu
def test_decoding_over_the_most_keys():
    q, k = (positive(1, 1, length, 8, dtype=torch.float16) for length in (1, 1 << 26))
    check(gk.attention, by_softmax, q, k, k)


@pytest.mark.family("rows")
@on_both
@each("norm", ["layer_norm", "rms_norm"])
@each("rows, width, step", [(1 << 24, 8, 1), (1 << 19, 256, 1), (1 << 22, 8, 2), (1 << 13, 12_000, 1)])
def test_the_weight_gradients_of_the_norms(device, norm, rows, width, step):
    rows = rows if device == "cuda" else rows >> 6
    x = positive(rows, width * step, dtype=torch.float32, device=device)[:, ::step]
    x[:, ::2] += 4  # so that each column keeps its sign once it is centred

    def gradients(function):
        def of(x, grad):
            parameters = [x.new_ones(width).requires_grad_() for _ in range(2 if norm == "layer_norm" else 1)]
            return torch.cat(torch.autograd.grad(function(x, *parameters), parameters, grad))

        return of

    def theirs(x, *parameters):
        return getattr(functional, norm)(x, (width,), *parameters, eps=1e-5)

    grad = positive(rows, width, dtype=torch.float32, device=device, seed=1)
    check(gradients(lambda *args: getattr(gk, norm)(*args, eps=1e-5)), gradients(theirs), x, grad)


@pytest.mark.family("rows")
@each(
    "device, variant", [("cpu", "default"), *(pytest.param("cuda", v, marks=on_gpu) for v in ("default", "multipass"))]
)
def test_the_longest_rows(device, variant):
    x = positive(1, shortened(1 << 26, device) + 3, dtype=torch.float32, device=device).add_(0.01)
    check(lambda x: gk.softmax(x, variant=variant), lambda x: x.softmax(-1), x)
    check(gk.rms_norm, lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6), x)


@pytest.mark.family("reduce", "scan")
@on_both
def test_sums_and_running_sums(device):
    x = positive(shortened(1 << 26, device), dtype=torch.float32, device=device).add_(0.01)
    check(gk.sum, torch.sum, x)
    check(lambda x: gk.sum(x, 0), lambda x: x.sum(0), x.view(-1, 4))
    check(gk.dot, torch.dot, x, x)
    check(gk.cumsum, lambda x: x.cumsum(0), x)
