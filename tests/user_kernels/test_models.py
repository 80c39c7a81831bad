"""Users' kernels and formulas in a model: gradients, torch.compile and pickles. CPU tensors run on the simulator."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gokern as gk

pytestmark = pytest.mark.usefixtures("forget_compiled_code")

SOURCE = """
#define POWER 2  // of x
template <class T> __global__ void power(int n, T scale, const T *x, const T *grad, T *out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  T product = scale;
  for (int p = 1; p < POWER; ++p) product *= x[i];
  out[i] = product * (grad ? POWER * grad[i] : x[i]);
}"""
SMOOTH = gk.elementwise("a * x + tanhf(y) * x")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu("torch"))])
def device(request):
    if request.param == "cpu":
        gk.set_default_device("sim")
    yield request.param
    gk.set_default_device(None)


def where(device):
    return {"device": "sim"} if device == "cpu" else {}


def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"  # Inductor's C++ takes a minute


def leaves(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs, **tolerance):
    grad = torch.linspace(-1, 2, theirs.numel()).reshape(theirs.shape).to(theirs)
    torch.testing.assert_close(ours, theirs, **tolerance)
    got, want = (torch.autograd.grad(result, inputs, grad) for result in (ours, theirs))
    torch.testing.assert_close(got, want, **tolerance)


def test_a_function_round_two_kernels_trains_and_compiles(device):
    kernel = gk.Kernel(SOURCE)

    def launch(x, scale, grad):
        out = torch.empty_like(x)
        kernel.define(POWER=3)((x.numel() + 31) // 32, 32, (x.numel(), scale, x, grad, out), **where(device))
        return out

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.save_for_backward(x)
            context.scale = scale
            return launch(x, scale, None)

        @staticmethod
        def backward(context, grad):
            return launch(*context.saved_tensors, context.scale, grad.contiguous()), None

    compiled = torch.compile(lambda x, scale: Cube.apply(x, scale), fullgraph=True, backend=backend(device))
    for function, size, scale in (Cube.apply, 40, 2.0), (compiled, 40, 2.0), (compiled, 70, 2.0), (compiled, 70, 0.5):
        (x,) = leaves(device, size)
        assert_same_gradients(function(x, scale), scale * x**3, [x])


def test_const_says_what_a_launch_writes(device):
    kernel = gk.Kernel(SOURCE, "power<float>")

    def squares(x, out):
        kernel(1, 32, (8, 1.0, x, None, out), **where(device))
        kernel(1, 32, (4, 1.0, out[:4], None, out[4:]), **where(device))
        kernel(1, 32, (8, 1.0, out, None, out), **where(device))

    x, out = torch.arange(8.0, device=device), torch.zeros(8, device=device)
    first = next(node for node in make_fx(squares)(x, out.clone()).graph.nodes if "launch" in node.name)
    assert [[node.name for node in first.args[place]] for place in (6, 8)] == [["out_1"], ["x_1"]]
    torch.compile(squares, fullgraph=True, backend=backend(device))(x, out)
    assert out.tolist() == [0, 1, 16, 81, 0, 1, 256, 6561]
    assert x._version == 0


def test_a_launch_that_no_graph_takes_is_as_in_eager_code():
    kernel, out = gk.Kernel(SOURCE, "power<float>"), torch.zeros(4)
    compiled = torch.compile(lambda x, a: kernel(1, 4, (4, a, x, None, out), device="sim"), backend="eager")
    compiled(torch.ones(4), np.float32(3))
    assert out.tolist() == [3] * 4
    with pytest.raises(TypeError, match="requires a gradient"):
        compiled(torch.ones(4, requires_grad=True), 1.0)


class Labelled(gk.Kernel):
    pass


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_kernels_pickle(clone):
    template = Labelled(SOURCE)
    template.label = "mine"
    assert (type(clone(template)), clone(template).label) == (Labelled, "mine")
    for kernel, want in (template, 4), (template.define(POWER=3)["float"], 8):
        out = np.zeros(1, np.float32)
        clone(kernel)(1, 1, (1, 1.0, out + 2, None, out), device="sim")
        assert out[0] == want


def test_a_formula_trains_and_compiles(device):
    def formula(a, x, y):
        return SMOOTH(a=a, x=x, y=y, **where(device))

    compiled = torch.compile(formula, fullgraph=True, backend=backend(device))
    for function, rows, a in (formula, 3, 2.0), (compiled, 3, 2.0), (compiled, 5, 0.5):
        x, y = leaves(device, (rows, 8), 8)
        assert_same_gradients(function(a, x, y), a * x + y.tanh() * x, [x, y])


def test_one_gradient_of_a_transposed_half(device):
    (x,) = leaves(device, (8, 6), dtype=torch.bfloat16)
    y = torch.ones(6, 8, device=device, dtype=torch.bfloat16)
    want = (2 * x.T.float() + y.float().tanh() * x.T.float()).bfloat16()
    assert_same_gradients(SMOOTH(a=2, x=x.T, y=y, **where(device)), want, [x])


AS_IN_TORCH = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh atanh
erf erfc erfinv floor"""
# Each is a function of x and y in (0.1, 0.9).
DERIVATIVES = {
    **{f"{name}(x)": lambda x, y, name=name: getattr(torch, name)(x) for name in AS_IN_TORCH.split()},
    "exp10(x) + cbrt(y) + rcbrt(x)": lambda x, y: 10**x + y ** (1 / 3) + x ** (-1 / 3),
    "sinpi(x) * cospi(y) + acosh(1 + x)": lambda x, y: (torch.pi * x).sin() * (torch.pi * y).cos() + (1 + x).acosh(),
    "normcdf(x) / -y + fabs(x - y)": lambda x, y: torch.special.ndtr(x) / -y + (x - y).abs(),
    "pow(x, y) + pow(x - 1, 2) + atan2(x, y)": lambda x, y: x**y + (x - 1) ** 2 + x.atan2(y),
    "hypot(x, y) + fmod(x, y) + fdim(x, y)": lambda x, y: x.hypot(y) + x.fmod(y) + (x - y).relu(),
    "fmax(x, y) * ::min(x, 0.5) + copysign(x, y - 0.5)": lambda x, y: (
        x.fmax(y) * x.clamp(max=0.5) + x.copysign(y - 0.5)
    ),
    "fma(x, y, x) + (x > y and not isnan(x) ? x : 0)": lambda x, y: x * y + x + x * (x > y),
    "double(x) * static_cast<double>(y) + int(4 * x)": lambda x, y: x * y + (4 * x).floor(),
}


def test_the_derivative_of_each_function():
    """Unequal weights keep two errors from cancelling, and one formula is compiled sooner than many."""
    formula = gk.elementwise(" + ".join(f"{weight} * ({term})" for weight, term in enumerate(DERIVATIVES, 1)))
    x, y = (0.1 + 0.8 * torch.rand(16, generator=torch.Generator().manual_seed(seed)).double() for seed in (0, 1))
    inputs = [x.requires_grad_(), y.requires_grad_()]
    want = sum(weight * term(x, y) for weight, term in enumerate(DERIVATIVES.values(), 1))
    assert_same_gradients(formula(x=x, y=y, device="sim"), want, inputs, rtol=1e-10, atol=1e-10)


def test_casts_intrinsics_and_infinite_slopes():
    formula = gk.elementwise("x * sqrtf(fmaxf(y, 0)) + (x > 0 ? (float)(x * 0.5) : __fdividef(__expf(x), 2.f))")
    x, y = torch.tensor([1.0, -1, 2], requires_grad=True), torch.tensor([-1.0, -4, 9], requires_grad=True)
    want = x * y.relu().sqrt() + torch.where(x > 0, x / 2, x.exp() / 2)
    assert_same_gradients(formula(x=x, y=y, device="sim"), want, [x, y])


def test_what_has_no_derivative_is_refused():
    x, y = leaves("cpu", 4, 4)
    formula = gk.elementwise("x * lgammaf(y)")
    with pytest.raises(
        gk.CompileError, match=r"(?s)'x \* lgammaf\(y\)' cannot be differentiated by y.*expression\(1\)"
    ):
        formula(x=x.detach(), y=y, device="sim").sum().backward()
    assert_same_gradients(formula(x=x, y=y.detach(), device="sim"), x * y.detach().lgamma(), [x])
    (grad,) = torch.autograd.grad(formula(x=x, y=y.detach(), device="sim"), x, torch.ones(4), create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()
