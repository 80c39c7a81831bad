"""torch.compile, as far as AOT autograd. A compiled call runs the same kernels, so it must give the same bits."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gokern as gk
from support.backends import TORCH_CPU
from support.derivatives import EACH, ROW, ROWS, TORCHES, UNUSUAL, differentiate, fused_linear, leaf, usual
from support.harness import each
from support.tensors import assert_same
from support.tracing import all_of, compiled, operators_in, tensors_of

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


@each("backend", TORCHES)
@each("gradients", [False, True])
def test_every_operation_in_one_graph(backend, gradients):
    eager, tensors = all_of(EACH), [x if gradients else x.detach() for x in tensors_of(EACH, backend)]
    function = compiled(eager)
    if gradients:
        assert_same(differentiate(function, tensors), differentiate(eager, tensors))
    else:
        assert_same(function(*tensors), eager(*tensors))
    names = [call.name.partition("-")[0] for call in EACH]
    if gradients:  # this loss then makes them in its forward pass
        names = [f"{name}_with_gradients" if name == "linear_cross_entropy" else name for name in names]
    assert operators_in(function.graphs[-1]) == names


@pytest.mark.slow_build
def test_unusual_calls():
    eager, tensors = all_of(UNUSUAL[::3]), tensors_of(UNUSUAL[::3], TORCH_CPU)
    assert_same(differentiate(compiled(eager), tensors), differentiate(eager, tensors))


@pytest.mark.slow_build
def test_dynamic_shapes_compile_once():
    eager = all_of(EACH)
    function = compiled(eager, dynamic=True)
    # Dynamo takes sizes that are equal in the first call to be one, so those are not a sample's constants.
    for turn, shape in enumerate([(19, 13, 17), (9, 2, 33), (4, 4, 4)]):
        tensors = tensors_of([usual(call.op, shape) for call in EACH], TORCH_CPU)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same(differentiate(function, tensors), differentiate(eager, tensors))


def test_numbers_that_change_between_calls():
    def eager(x, number, count):
        y = gk.softmax(gk.saxpy(number, x, count), scale=number)
        return gk.mul(gk.rms_norm(y, None, number), x.size(0))

    function = compiled(eager, dynamic=True)
    for number, count in (0.5, 2), (0.25, 3), (3.0, 4):
        tensors = [leaf((count, 8))]
        assert_same(*(differentiate(lambda x, f=f: f(x, number, count), tensors) for f in (function, eager)))  # noqa: B023


def test_a_length_that_depends_on_values():
    def eager(x, weight):
        rows = x[x[:, 0] > 0]
        return gk.softmax(gk.linear(gk.rms_norm(gk.add(rows, rows), weight[0]), weight))

    function = compiled(eager)
    for kept in 4, 1, 0:
        x = leaf((6, 8)).detach()
        x[:, 0] = kept - torch.arange(6)
        tensors = [x.requires_grad_(), leaf((4, 8))]
        assert_same(differentiate(function, tensors), differentiate(eager, tensors))


def test_arguments_in_every_spelling():
    def eager(x):
        return (
            *(gk.astype(x, dtype) for dtype in (torch.float16, "int32", np.float32, np.dtype("float16"))),
            *(gk.add(x, other) for other in ([1, 2, 0.1], (1, 2, 3), True)),
            gk.add(x, x, device="cpu", variant="default"),
            gk.add(x, x, device=x.device, variant=gk.variant("default")),
            gk.add(x, x, variant=variant),
            gk.rgb_to_gray(x, weights=[1, 2, 0.5]),
            *(gk.sum(x, dim) for dim in (None, x.dim() - 1, [0, 1], ())),
            *gk.sort(x, 0, True),
        )

    x, variant = leaf((2, 3)).detach(), gk.variant("default")
    assert_same(compiled(eager)(x), eager(x))


def test_out():
    def eager(x, residual, wide):
        assert gk.add(x, x.T, out=x) is x
        gk.gelu(x, out=wide[:, ::2])
        return gk.add_rms_norm(x, residual, out=(x, residual))

    got, want = ([leaf(shape, seed=i).detach() for i, shape in enumerate([(4, 4), (4, 4), (4, 8)])] for _ in range(2))
    results = compiled(eager)(*got)
    eager(*want)
    assert_same(got, want)
    assert results[0] is got[0] and results[1] is got[1]


@pytest.mark.parametrize(
    "function, error",
    [
        (lambda x: gk.add(x, x, variant="f32x4"), ValueError),
        (lambda x: gk.add(x, x, variant=gk.variant("default", threads=3)), ValueError),
        (lambda x: gk.add(x, None), TypeError),
        (lambda x: gk.gelu(x, approximate="fast"), ValueError),
        (lambda x: gk.matmul(x, x.T.double()), TypeError),
        (lambda x: gk.add(x, x, out=x[:1]), ValueError),
        (lambda x: gk.add(x, x, out=x.double()), TypeError),
        (lambda x: gk.add(x, x, out=(x,)), ValueError),
        (lambda x: gk.add(x, x, out=x[:1].expand(2, 8)), ValueError),
        (lambda x: gk.add_rms_norm(x, x, out=(x, x)), ValueError),
        (lambda x: gk.add_rms_norm(x, x, out=(x, x[:])), ValueError),
        (lambda x: gk.add(PARAMETER, x, out=x), TypeError),
    ],
)
def test_a_call_that_is_refused_eagerly_is_refused_when_compiled(function, error):
    x = torch.ones(2, 8)
    with pytest.raises(error) as eager:
        function(x)
    with pytest.raises(error) as caught:
        compiled(function, fullgraph=False)(x)
    assert str(caught.value) == str(eager.value)
    assert x.eq(1).all()


def test_shapes_that_do_not_fit_stop_the_trace():
    with pytest.raises(RuntimeError, match=r"add: a has shape \(2, 8\) and b has shape \(3,\)"):
        compiled(gk.add)(torch.ones(2, 8), torch.ones(3))


PARAMETER = torch.nn.Parameter(torch.ones(8))


@each("backend", TORCHES)
@each("inside", [False, True])
def test_autocast_with_gradients(backend, inside):
    call = fused_linear("gelu", ROWS, (8, 8), ROW, ROWS)
    tensors = call.tensors(backend, torch.float32)
    kind = tensors[0].device.type

    def block(x, weight, *rest):
        return call.function(gk, x, weight, *rest), gk.rms_norm(x)

    def casting(function):
        def run(*tensors):
            with torch.autocast(kind, torch.bfloat16):
                return function(*tensors)

        return run

    got = differentiate(compiled(casting(block)) if inside else casting(compiled(block)), tensors)
    assert [tensor.dtype for tensor in got] == [torch.bfloat16] + [torch.float32] * 5
    assert_same(got, differentiate(casting(block), tensors))


def test_entering_autocast_compiles_again():
    x, function = torch.ones(2, 2), compiled(lambda x: gk.matmul(x, x))
    for enabled in False, True, False:
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            assert function(x).dtype == (torch.bfloat16 if enabled else torch.float32)


def test_autocast_with_a_parameter_that_already_has_its_type():
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(lambda x: gk.linear(x, weight))(torch.ones(2)).tolist() == [2, 2]


def test_checkpointing():
    def block(x, weight):
        return gk.gelu(gk.linear(gk.rms_norm(x), weight))

    tensors = [leaf(ROWS), leaf((8, 8))]
    function = compiled(lambda *args: checkpoint(block, *args, use_reentrant=False))
    assert_same(differentiate(function, tensors), differentiate(block, tensors))


@each("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_with_gradients_off(mode):
    with mode():
        x = torch.ones(2, 8)
        result = compiled(lambda x: gk.mul(gk.rms_norm(x, PARAMETER), PARAMETER, out=x))(x)
    assert not result.requires_grad
    assert_same(result, gk.rms_norm(torch.ones(2, 8)))


def test_a_public_function_can_be_compiled_itself():
    x = leaf(ROWS)
    assert_same(differentiate(compiled(gk.softmax), [x]), differentiate(gk.softmax, [x]))


RAMP = np.arange(3, dtype=np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gk.add(RAMP, RAMP, device="cpu") * 2,
        lambda x: gk.add(x.numpy() + 1, x, device="cpu"),
        lambda x: gk.add(x, RAMP) * 2,
        lambda x: gk.saxpy(1 / np.sqrt(2), x, x) * 2,
        lambda x: gk.add_rms_norm(x, x, out=torch.empty(2, 3).unbind()),
        lambda x: gk.softmax(x, np.int64(0), scale=np.float64(2)),
        lambda x: gk.mul(x.int(), [1, 2, 3]),
        lambda x: gk.add([1.0], 2.0, device="cpu"),
        lambda x: gk.rgb_to_gray([[255, 0, 0]], device="cpu"),
        lambda x: gk.rgb_to_gray(x, weights=RAMP),
        lambda x: gk.add(x, 1, out=np.empty(3, np.float32)),
        lambda x: gk.asnumpy(x * 2),
        lambda x: x * gk.explain("add", x, x).bytes * len(gk.variants("add", x, x)),
    ],
)
def test_what_no_operator_takes_runs_outside_the_graph(function):
    x = torch.tensor([1.0, 2.0, 4.0])
    got, want = compiled(function, fullgraph=False)(x), function(x)
    assert type(got) is type(want)
    assert_same(got, want)


def test_subclasses():
    class Tagged(torch.Tensor):
        pass

    class Weight(torch.nn.Parameter):
        pass

    x = torch.ones(2)
    assert compiled(lambda x: gk.add(x, x), fullgraph=False)(x.as_subclass(Tagged)).tolist() == [2, 2]
    assert compiled(lambda x: gk.add(x, x))(Weight(x)).tolist() == [2, 2]


def test_a_gradient_crosses_a_graph_break():
    def eager(x):
        return gk.gelu(gk.mul(x.sin(), RAMP)).cos()

    tensors = [leaf((2, 3))]
    assert_same(differentiate(compiled(eager, fullgraph=False), tensors), differentiate(eager, tensors))


def test_tracing_stays_out_of_the_table_of_modules():
    """Dynamo walks a dict that it meets, and fails if another thread imports something meanwhile."""

    def eager(x, weight):
        with torch.autocast("cpu"):
            return gk.quantized_linear(gk.linear(x, weight), packed)

    packed = gk.quantize(torch.ones(8, 8, dtype=torch.bfloat16))
    traced = torch._dynamo.explain(eager)(torch.ones(2, 8), torch.ones(8, 8))
    assert (traced.graph_count, traced.graph_break_count) == (1, 0)
    assert [guard.name for guard in traced.out_guards if "sys.modules" in guard.name] == []
