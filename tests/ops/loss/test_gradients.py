"""The losses' gradients, element by element against float64, by each way to compute them."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gokern as gk
from gokern._call import _entry
from support.backward import assert_close, normal, placed
from support.harness import each
from support.sanitizer import tma_stores
from support.tensors import assert_same, on_each_device

GPU = pytest.param("cuda", marks=pytest.mark.gpu("torch"))
SANITIZED = pytest.param("cuda", marks=[pytest.mark.gpu("torch"), pytest.mark.sanitize])
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def run(name, device, args, **knobs):
    variant = gk.variant("default", **knobs) if knobs and device != "cpu" else None
    args = [placed(arg, device) for arg in args]
    with tma_stores(device == "cuda" and name.startswith("linear")):
        found = _entry.call(name, None, None, variant, *args)
        return [torch.from_dlpack(each).cpu() for each in (found if isinstance(found, tuple) else [found])]


def targets(tokens, classes):
    """The first and last classes are among them, and one is ignored."""
    target = torch.randint(classes, (tokens,), generator=torch.Generator().manual_seed(0))
    target[:3] = torch.tensor([0, classes - 1, -100])
    return target


def of_logits(logits, target, factors, smoothing=0.0, softcap=None):
    """Return the losses, the logits' gradient, and the size of its terms: the softmax's, and the target's."""
    logits = logits.detach().requires_grad_()
    capped = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    losses = functional.cross_entropy(capped, target, reduction="none", label_smoothing=smoothing)
    weights = (factors.abs() * (target >= 0))[:, None]
    wanted = functional.one_hot(target.clamp(min=0), logits.size(1)) + smoothing / logits.size(1)
    gradient = torch.autograd.grad(losses, logits, factors)[0]
    return losses.detach(), gradient, weights * capped.detach().softmax(1), weights * wanted


@pytest.mark.parametrize("device", ["cpu", "sim:sm_75", "sim:sm_90", SANITIZED])
@pytest.mark.parametrize(("dtype", "widths"), [(BF16, (1, 5, 2051, 40_003)), (F32, (70_001,))])
def test_cross_entropy_in_rows_of_any_alignment_and_length(device, dtype, widths):
    for classes in widths:
        logits, target, grad = 3 * normal((5, classes), dtype, 0), targets(5, classes), normal((5,), F32, 1)
        (got,) = run("cross_entropy_backward", device, [logits, target, -100, "none", 0.1, grad])
        _, wanted, softmax, rest = of_logits(logits.double(), target, grad.double(), 0.1)
        assert_close(got, wanted, softmax * (1 + logits.abs().max().item()) + rest, dtype)


@pytest.mark.parametrize("device", ["cpu", "sim:sm_90", GPU])
def test_masked_classes_and_a_nan_in_an_ignored_row(device):
    logits, target = normal((4, 300), F32, 0), torch.tensor([299, 290, -100, 0])
    logits[:, :280], logits[2] = -math.inf, math.nan
    (losses,) = run("cross_entropy", device, [logits, target, -100, "none", None])
    torch.testing.assert_close(losses, functional.cross_entropy(logits, target, reduction="none"))
    (got,) = run("cross_entropy_backward", device, [logits[:3], target[:3], -100, "sum", None, torch.ones(())])
    assert not got[:, :280].any() and not got[2].any() and got[:2, 280:].all()


@pytest.mark.parametrize("device", ["sim:sm_90", SANITIZED])
@pytest.mark.parametrize(("dtype", "classes"), [(BF16, 5), (F32, 300)])
def test_short_rows_share_a_block_and_their_total_has_parts(device, dtype, classes):
    rows = 1100 if classes < 8 else 11
    logits, target, grad = 3 * normal((classes, rows), dtype, 0).T, targets(rows, classes), normal((rows,), F32, 1)
    logits[0, 1 : classes // 2] = -math.inf
    args, knobs = [logits, target, -100], {"short_rows": 2}
    (got,) = run("cross_entropy_backward", device, [*args, "none", 0.1, grad], **knobs)
    _, wanted, softmax, rest = of_logits(logits.double(), target, grad.double(), 0.1)
    assert_close(got, wanted, softmax * (1 + logits.max().item()) + rest, dtype)
    (mean,) = run("cross_entropy", device, [*args, "mean", None], total_parts=3, **knobs)
    torch.testing.assert_close(mean, functional.cross_entropy(logits.float(), target))
    logits[2], target[3] = math.nan, classes
    (losses,) = run("cross_entropy", device, [*args, "none", 0.1], **knobs)
    wanted = functional.cross_entropy(
        logits.float(), target.clamp(max=classes - 1), reduction="none", label_smoothing=0.1
    )
    wanted[3] = math.nan
    torch.testing.assert_close(losses, wanted, equal_nan=True)


@pytest.mark.parametrize("device", [GPU])
@each("transposed", [False, True])
def test_millions_of_short_rows(device, transposed):
    logits, target = normal((3_000_001, 21), F32, 0), targets(3_000_001, 21)
    logits = logits.T.contiguous().T if transposed else logits
    (mean,) = run("cross_entropy", device, [logits, target, -100, "mean", None])
    torch.testing.assert_close(mean, functional.cross_entropy(logits.double(), target).float())


def layer(tokens, classes, inputs, dtype):
    x, weight = normal((tokens, inputs), dtype, 0), normal((classes, inputs), dtype, 1) * 2 / inputs**0.5
    return x, weight, targets(tokens, classes), normal((classes,), dtype, 2)


def check_layer(device, arrays, *, rounds_logits=True, softcap=None, smoothing=None, grad=None, **knobs):
    """Beyond a sum's own error, the logits' gradient is rounded, and so are either the logits or x times a factor."""
    x, weight, target, bias = arrays
    dtype, args = x.dtype, [*arrays, softcap, -100, "mean" if grad is None else "none", smoothing, 1, 1, 1]
    if grad is None:
        loss, *got = run("linear_cross_entropy_with_gradients", device, args, **knobs)
        grad = torch.full(target.shape, 2**15 if dtype == F16 else 1 / int((target >= 0).sum()), dtype=F64)
    else:
        loss, got = None, run("linear_cross_entropy_backward", device, [*args, grad], **knobs)
    x, weight, bias = x.double(), weight.double(), bias.double()
    logits, half_unit = functional.linear(x, weight, bias), torch.finfo(dtype).eps / 2
    eps = torch.finfo(torch.promote_types(dtype, F32)).eps
    losses, gradient, softmax, rest = of_logits(logits, target, grad.double(), smoothing or 0.0, softcap)
    off = half_unit * logits.abs() * rounds_logits + 8 * eps * functional.linear(x.abs(), weight.abs(), bias.abs())
    off = 2 * off.amax(1, keepdim=True)
    errors = (2 * half_unit + 8 * eps) * gradient.abs() + off * softmax + (8 * eps + off * bool(softcap)) * rest
    if loss is not None:
        assert abs(loss - losses[target >= 0].mean()) <= off.mean() + 8 * eps * loss
    sums = [(lambda z, w, _: z @ w), (lambda z, _, x: z.T @ x), (lambda z, *_: z.sum(0))]
    for result, summed in zip(got, sums, strict=True):
        wanted = summed(gradient, weight, x)
        allowed = summed(errors, weight.abs(), x.abs()) + torch.finfo(result.dtype).eps * wanted.abs() + 1e-28
        assert ((result.double() - wanted).abs() <= allowed).all()
    return got


@pytest.mark.parametrize(
    ("device", "dtype"), [("sim:sm_75", BF16), ("sim:sm_80", F16), ("sim:sm_90", BF16), ("sim:sm_90", F32)]
)
def test_chunks_of_stored_logits(device, dtype):
    check_layer(device, layer(40, 771, 16, dtype), softcap=4.0, smoothing=0.1, chunk=16)


def test_short_rows_of_stored_logits_become_their_gradient():
    check_layer("sim:sm_80", layer(40, 27, 16, F16), softcap=4.0, smoothing=0.1, short_rows=2)


@each("dtype", [BF16, F16, F32, F64])
def test_chunks_on_the_cpu(dtype):
    check_layer("cpu", layer(2100, 771, 8, dtype), softcap=4.0, smoothing=0.1)


@pytest.mark.parametrize("device", ["sim:sm_90", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def test_exponentials_from_the_products_epilogue(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    arrays, options = layer(300, 771, 24, BF16), {"rounds_logits": False, "exponentials": 2, "chunk": 136}
    first = check_layer(device, arrays, **options)
    if device == "cuda":
        assert_same(first, check_layer(device, arrays, **options))
    # Losses in the hundreds, in one chunk, make its product run again.
    arrays[0][140:150] *= 60
    check_layer(device, arrays, grad=normal((300,), F32, 3), **options)
    x, weight, target, bias = arrays
    target[5] = 771
    (got,) = run("linear_cross_entropy", device, [*arrays, None, -100, "none", None], exponentials=2)
    wanted = functional.cross_entropy(
        functional.linear(x.double(), weight.double(), bias.double()), target.clamp(max=770), reduction="none"
    )
    wanted[5] = math.nan
    torch.testing.assert_close(got, wanted.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("device", [SANITIZED])
def test_several_chunks_by_default_and_a_softcap(device):
    arrays = layer(2100, 4099, 64, BF16)
    check_layer(device, arrays, chunk=1024)
    check_layer(device, arrays, softcap=4.0, chunk=1024)


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_the_weights_gradient_is_summed_in_float32(device):
    """A sum of bfloat16 would stop growing after the first chunk, whose tokens are 1,024 times as large."""
    chunk = 1024 if device == "cpu" else 16
    x = torch.ones(33 * chunk, 8, dtype=BF16)
    x[:chunk] = 1024
    args = [x, torch.zeros(2, 8, dtype=BF16), torch.zeros(len(x), dtype=torch.int64), None, None, -100, "sum", None]
    _, got = run("linear_cross_entropy_with_gradients", device, [*args, 0, 1, 0], chunk=chunk)
    assert got.tolist() == [[-528 * chunk] * 8, [528 * chunk] * 8]


@pytest.mark.parametrize("device", ["sim:sm_90"])
@pytest.mark.parametrize(("dtype", "to"), [(BF16, "bfloat16"), (F32, "float16")])
def test_scaling_rounds_once(device, dtype, to):
    gradient, factor = normal((3, 1000), dtype, 0) * 2**17, torch.tensor(0.3 / 2**15)
    assert_same(
        run("scale_gradient", device, [gradient, factor, to])[0], (gradient.float() * factor).to(getattr(torch, to))
    )


def leaves_on(device, dtype, *sizes):
    x, weight, target, _ = (each.to(device) for each in layer(*sizes, dtype))
    return x.requires_grad_(), weight.requires_grad_(), target


@on_each_device
def test_a_loss_that_is_scaled_afterwards_and_differentiated_twice(device):
    x, weight, target = leaves_on(device, F32, 9, 33, 8)
    loss, plain = gk.linear_cross_entropy(x, weight, target), functional.cross_entropy(x @ weight.T, target)
    found = [torch.autograd.grad(loss * scale, (x, weight), retain_graph=scale < 3) for scale in (0.5, 1, 3)]
    wanted = [torch.autograd.grad(plain * scale, (x, weight), retain_graph=True) for scale in (0.5, 1, 3)]
    torch.testing.assert_close(found, wanted)


@on_each_device
def test_float16_keeps_what_only_a_scaled_loss_can_show(device):
    """The logits' gradient is 2⁻²⁶ for most classes, which float16 rounds to zero."""
    x = torch.ones(1024, 8, dtype=F16, device=device)
    weight = torch.zeros(64, 8, dtype=F16, device=device)
    weight[0] = 1.375
    weight.requires_grad_()
    (2**14 * gk.linear_cross_entropy(x, weight, torch.zeros(1024, dtype=torch.int64, device=device))).backward()
    wanted = 2**14 / (math.exp(11) + 63)
    torch.testing.assert_close(weight.grad[1:].cpu(), torch.full((63, 8), wanted, dtype=F16), rtol=2**-9, atol=0)


@each("dtype", [F16, F32])
def test_a_mean_of_no_targets_has_a_gradient_of_zero(dtype):
    x, weight, target = leaves_on("cpu", dtype, 4, 5, 8)
    loss = gk.linear_cross_entropy(x, weight, torch.full_like(target, -100))
    assert loss.isnan() and not any(each.any() for each in torch.autograd.grad(loss, (x, weight)))


@pytest.mark.usefixtures("forget_compiled_code")
@each("compiled", [False, True])
def test_a_quantized_output_layer(compiled):
    x, weight, target = leaves_on("cpu", F32, 5, 40, 128)
    quantized = gk.quantize(weight.detach())
    function = (
        torch.compile(gk.linear_cross_entropy, backend="aot_eager", fullgraph=True)
        if compiled
        else gk.linear_cross_entropy
    )
    losses = function(x, quantized, target), functional.cross_entropy(x @ gk.dequantize(quantized).T, target)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, x)) for loss in losses))


def test_only_the_gradients_that_are_needed_are_made():
    x, weight, target = leaves_on("cpu", F32, 5, 7, 8)

    def products(weight):
        with FlopCounterMode(display=False) as counter:
            loss = gk.linear_cross_entropy(x, weight, target)
            if loss.requires_grad:
                loss.backward()
        return counter.get_total_flops() / (2 * 5 * 7 * 8)

    assert (products(weight), products(weight.detach())) == (3, 2)
    with torch.no_grad():
        assert products(weight) == 1
