"""What the generic tests leave of the experts under torch: layouts, quantised weights, autocast and FLOPs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import gokern as gk
from gokern.bench._ops.experts import MOE
from support.backends import TORCH, TORCH_CPU
from support.harness import each

OAI = {"activation": "swiglu_oai", "interleaved": True, "limit": 1.5}


def operands(device, tokens=7, width=64, inner=32):
    """Of four experts the second has no tokens, and some choices are of none. The weights lie as gpt-oss's do."""
    torch.manual_seed(0)
    gate_up, down = (torch.randn(4, k, n).mT / k**0.5 for n, k in ((2 * inner, width), (width, inner)))
    experts = torch.tensor([0, 2, 3, 4])[torch.randint(4, (tokens, 2))]
    biases = torch.randn(4, 2 * inner), torch.randn(4, width)
    return [x.to(device) for x in (torch.randn(tokens, width), gate_up, down, experts, torch.rand(tokens, 2), *biases)]


def gradients(function, args, dtype, **gate):
    args = [x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in args]
    result = function(*args, **gate)
    grad = torch.linspace(-1, 2, result.numel(), device=result.device).sin().view(result.shape).bfloat16()
    return torch.autograd.grad(result, [x for x in args if x.requires_grad], grad.to(dtype))


@each("backend, sizes", [(TORCH_CPU, (40, 64, 32)), (TORCH, (40, 64, 32)), (TORCH, (3000, 520, 264))])
def test_gradients_in_bfloat16(backend, sizes):
    """There is no limit, across which a rounding would change a derivative from 0 to 1."""
    args = [x.bfloat16() if x.is_floating_point() else x for x in operands(backend.device, *sizes)]
    gate = OAI | {"limit": None}
    got = gradients(gk.moe, args, torch.bfloat16, **gate)
    want = gradients(lambda *args, **gate: MOE.torch(torch, *args, **gate), args, torch.float64, **gate)
    for ours, wide in zip(got, want, strict=True):
        assert (ours - wide).norm() < 2**-7 * wide.norm()
    assert got[1].stride() == args[1].stride()
    assert not any(got[i][1].any() for i in (1, 2, 4, 5))
    assert all(map(torch.equal, got, gradients(gk.moe, args, torch.bfloat16, **gate)))


@each("backend", [TORCH_CPU, TORCH])
def test_quantised_experts_compile_and_pass_gradients_on(backend):
    x, gate_up, down, experts, weights, *biases = operands(backend.device)
    packed = gk.quantize(gate_up, group_size=32), gk.quantize(down, bits="fp8")

    def through(layers):
        return lambda x, weights: gk.moe(x, *layers, experts, weights, *biases, **OAI)

    want = gradients(through([gk.dequantize(each) for each in packed]), (x, weights), torch.float32)
    compiled = torch.compile(through(packed), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled, (x, weights), torch.float32), want)


def test_autocast_leaves_the_routing_weights():
    args = operands("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        got = gk.moe(*args)
    assert torch.equal(got, gk.moe(*(x if i in (3, 4) else x.bfloat16() for i, x in enumerate(args))))


def test_flops():
    x, gate_up, down, experts, weights, *_ = operands("cpu")
    with FlopCounterMode(display=False) as counter:
        gk.moe(x, gate_up, gk.quantize(down), experts, weights)
        gk.grouped_linear(x, gate_up.requires_grad_(), torch.tensor([0, 1, 1, 4, 7])).sum().backward()
    assert counter.get_total_flops() == 14 * 6 * 64 * 32 + 2 * (2 * 7 * 64 * 64)
