"""Convolution's gradients and tracing, with the settings that the table of derivatives leaves out."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gokern as gk
from gokern.torch._precision import fp32_precision
from support.backends import TORCH, TORCH_CPU
from support.derivatives import assert_as_torchs, differentiate, leaf, plain
from support.harness import each
from support.shape_rules import assert_rule_holds, views
from support.tensors import assert_same
from support.tracing import all_of, assert_all_passed, both_passes, compiled, operator_calls, operators_in, tensors_of

CALLS = (
    plain("conv1d", (2, 7), (3, 2, 4), (3,), padding="same", dilation=3),
    plain("conv2d", (2, 2, 4, 5), (2, 2, 2, 3), padding="same", dilation=(1, 2)),
    plain("conv2d", (2, 4, 5, 6), (6, 2, 3, 2), (6,), stride=(2, 3), padding=(1, 0), groups=2),
    plain("conv1d", (2, 3, 8), (3, 1, 3), padding="valid", stride=2, groups=3),
    plain("conv2d", (0, 2, 3, 3), (2, 2, 2, 2), (2,)),
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("forget_compiled_code"),
]


@each("call", CALLS)
def test_gradients_of_all_arguments_and_of_each_alone(call):
    tensors = call.tensors(TORCH_CPU)
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)
    for only in None, *range(len(tensors)):
        assert_as_torchs(call, [tensor.requires_grad_(only in (None, i)) for i, tensor in enumerate(tensors)])


def test_both_passes_compile_with_channels_last():
    eager, tensors = all_of(CALLS[:3]), tensors_of(CALLS[:3], TORCH_CPU)
    tensors = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors]
    assert_same(differentiate(compiled(eager), tensors), differentiate(eager, tensors))


def test_an_exported_layer_takes_any_batch():
    class Layer(torch.nn.Conv2d):
        def forward(self, x):
            return gk.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    layer = Layer(4, 6, 3, stride=2, padding=1, groups=2, dtype=torch.float64)
    program = torch.export.export(layer, (leaf((2, 4, 5, 6)).detach(),), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert operators_in(program) == ["conv2d"]
    x = leaf((3, 4, 5, 6))
    assert_close(both_passes(program.module())(x), both_passes(super(Layer, layer).forward)(x))


@each("shape", [(2, 1, 3, 4), (2, 3, 1, 1), (1, 3, 1, 4), (3, 2, 4), (1, 2, 4), (0, 3, 2, 4)])
def test_the_shape_rule_where_the_format_is_in_doubt(shape):
    weight = torch.zeros(2, shape[-3], 2, 2)
    for x in views(torch.empty(shape)):
        for filters in weight, weight.to(memory_format=torch.channels_last):
            assert_rule_holds("conv2d", x, filters, None, 1, None, 1, 2, 1, 1, 2, 1, "exact")


@each("call", CALLS[:3])
def test_opcheck_of_the_backward_operator(call):
    tensors = call.tensors(TORCH_CPU)
    operator, args = operator_calls(call, tensors)[-1]
    assert operator is torch.ops.gokern.conv_backward.default
    args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
    assert_all_passed(torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor")))


@each("backend", [TORCH])
def test_float32_gradients_are_not_rounded_to_tf32(backend):
    """TF32 would lose 2⁻¹² of every term. cuDNN's float32 algorithms lose far less."""
    x = torch.full((8, 64, 16, 16), 1 + 2**-12, device=backend.device, requires_grad=True)
    weight = torch.ones(64, 64, 1, 1, device=backend.device, requires_grad=True)
    result = gk.conv2d(x, weight)
    got = torch.autograd.grad(result, (x, weight), x.detach())
    want = torch.autograd.grad(functional.conv2d(x.double(), weight.double()), (x, weight), x.detach().double())
    assert_close(got, want, rtol=2**-13, atol=0)


@each("backend", [TORCH_CPU, TORCH])
def test_no_derivative_of_any_order_may_use_tf32(backend):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "conv" in str(operator):
                seen.append(settings.conv.fp32_precision)
            return operator(*args, **kwargs or {})

    settings, seen = torch.backends.cudnn if backend.on_gpu else torch.backends.mkldnn, []
    if not hasattr(settings, "conv"):
        pytest.skip("needs torch 2.9")
    tensors = CALLS[2].tensors(backend, torch.float32)
    with fp32_precision("cuda" if backend.on_gpu else "mkldnn", "conv", "tf32"), Watch():
        results = [CALLS[2](*tensors)]
        for _ in range(3):
            results = torch.autograd.grad(sum(each.sin().sum() for each in results), tensors, create_graph=True)
        assert settings.conv.fp32_precision == "tf32"
    assert set(seen) == {"ieee"}


@each("call", CALLS[:3])
def test_third_derivatives(call):
    def third(function):
        results = [function(*tensors)]
        for _ in range(3):
            results = torch.autograd.grad(sum(each.sin().sum() for each in results), tensors, create_graph=True)
        return results

    tensors = call.tensors(TORCH_CPU)
    assert_close(third(call), third(call.reference))
