"""Quantised matmul in torch: gradients, tracing and `QuantizedLinear`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import gokern as gk
from gokern.bench._ops.quantized import uneven, weight
from gokern.torch import QuantizedLinear
from ops.quantized.cases import ROWS
from support.backends import TORCH_CPU
from support.derivatives import TORCHES, differentiate, leaf
from support.harness import each
from support.shape_rules import assert_rule_holds
from support.tensors import took_slow_path
from support.tracing import both_passes, compiled, operators_in

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


def assert_same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def sample(shape, backend=TORCH_CPU, dtype="float64", **options):
    return weight(shape, dtype, **{"group_size": 4, "scales": uneven} | options).on(backend)


@each("backend", TORCHES)
@each(
    "x, q", [((3, 10), (5, 10)), ((10,), (5, 10)), ((10,), (2, 5, 10)), ((2, 1, 3, 10), (4, 5, 10)), ((0, 10), (5, 10))]
)
def test_gradients_of_x_and_the_bias(backend, x, q):
    q, tensors = sample(q, backend, shuffled=True), [leaf(x, backend), leaf((5,), backend)]
    values = gk.dequantize(q)
    got = differentiate(lambda x, bias: gk.quantized_linear(x, q, bias), tensors)
    assert_close(got, differentiate(lambda x, bias: x @ values.mT + bias, tensors), rtol=1e-11, atol=1e-11)


@each("x, x_scales", [((2, 4, 10), (4, 3)), ((2, 4, 10), (2, 2, 5)), ((4, 10), ()), ((10,), (2,)), ((0, 10), (1, 3))])
def test_gradients_through_x_scales(x, x_scales):
    q, x, scales = sample((5, 10)), leaf(x), leaf(x_scales, seed=1)

    def product(x, scales):
        return gk.quantized_linear(x, q, x_scales=scales)

    assert torch.autograd.gradcheck(product, (x, scales))
    assert torch.autograd.gradcheck(product, (x.detach().mul(20).to(torch.int8), scales))
    assert torch.autograd.gradgradcheck(product, (x, scales), fast_mode=True)


@each("backend", TORCHES)
def test_a_narrow_gradient_uses_the_weight_as_the_product_did(backend):
    q = sample((72, 136), backend, "float32", group_size=128)
    x, grad = leaf((ROWS, 136), backend, torch.bfloat16), leaf((ROWS, 72), backend, torch.bfloat16).detach()
    result = gk.quantized_linear(x, q)
    assert all(saved is None or not saved.is_floating_point() for saved in result.grad_fn.saved_tensors)
    assert_same(torch.autograd.grad(result, x, grad)[0], gk.matmul(grad, gk.dequantize(q).bfloat16()))


@each("backend", TORCHES)
def test_autocast_casts_a_float_input(backend):
    q, x = sample((72, 136), backend, "float32", group_size=128), leaf((ROWS, 136), backend, torch.float32)
    bias = leaf((72,), backend, torch.float32)
    with torch.autocast(torch.device(backend.device).type, torch.bfloat16):
        results = gk.quantized_linear(x, q, bias), QuantizedLinear.from_weight(q, bias)(x)
        assert gk.quantized_linear(x.to(torch.int8), q, bias).dtype == torch.float32
    assert_same(results, (gk.quantized_linear(x.bfloat16(), q, bias.bfloat16()),) * 2)


@each("backend", TORCHES)
def test_plain_tensors_take_the_fast_path(backend):
    # Under some builds of Python small host tensors lie below 4 GiB, where the fast path takes no address.
    layer = QuantizedLinear(8192, 8192, False, backend.device, torch.bfloat16)
    x, q = torch.zeros(2200, 8192, dtype=torch.bfloat16, device=backend.device)[:1], layer.weight
    gk.add(x[0, :1], 1)  # opens the fast path
    out = torch.empty(2200, 8192, dtype=torch.bfloat16, device=backend.device)[:1]
    assert not took_slow_path(lambda: gk.quantized_linear(x, q, out=out))
    if layer(x).data_ptr() >= 1 << 32:  # a new result is such a small tensor
        assert not took_slow_path(lambda: gk.quantized_linear(x, q))
        assert not took_slow_path(lambda: layer(x))


def test_shape_rules():
    for dtype, *settings in (torch.float16, 4, 32, 0, 0), (torch.float64, 8, None, 1, 0), (torch.float16, 8, 32, 0, 1):
        assert_rule_holds("quantize", torch.ones(2, 130, 65, dtype=dtype).mT, *settings)
    for q in sample((5, 10)), sample((2, 1, 5, 10), dtype="float16"):
        packed = q._packed, None, q._text
        assert_rule_holds("dequantize", *packed)
        for x in torch.ones(10), torch.ones(10, 3).T, torch.ones(4, 3, 10, dtype=torch.int8):
            for scales in None, torch.ones(1, dtype=torch.bfloat16):
                assert_rule_holds("quantized_linear", x, *packed, None, scales, None, None)


@each(
    "x, q, bias",
    [((3, 9), (5, 8), ()), ((), (5, 8), ()), ((2, 3, 8), (3, 5, 8), ()), ((3, 8), (5, 8), (4,)), ((), (8,), ())],
)
def test_a_rule_refuses_in_gos_words(x, q, bias):
    def refusal():
        with pytest.raises(ValueError) as caught:
            gk.quantized_linear(torch.ones(x), gk.quantize(torch.ones(q)), torch.ones(bias))
        return str(caught.value)

    real = refusal()
    with FakeTensorMode():
        assert refusal() == real


@each("backend", TORCHES)
def test_the_functions_and_the_module_compile_into_one_graph(backend):
    q = sample((5, 10), backend, shuffled=True)
    layer = QuantizedLinear.from_weight(sample((3, 5), backend), leaf((3,), backend))

    def block(x, dense):
        again = gk.quantize(dense, bits=8, group_size=None, symmetric=True)
        hidden = gk.quantized_linear(x, q) + gk.quantized_linear(x, again, gk.dequantize(q)[:, 0])
        return layer(hidden) * q.shape[0]

    function, dense = compiled(block), leaf((5, 10), backend).detach()
    for x in leaf((3, 10), backend), leaf((7, 10), backend):
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(differentiate(function, [x, dense]), differentiate(block, [x, dense]))
    (graph,) = function.graphs
    assert sorted(operators_in(graph)) == ["dequantize", "quantize", *["quantized_linear"] * 3]


def test_a_compiled_module_follows_a_new_checkpoint():
    layer, x = QuantizedLinear(10, 5, False, dtype=torch.float64), leaf((3, 10)).detach()
    function = compiled(layer)
    assert not function(x).any()
    other = QuantizedLinear.from_weight(sample((5, 10), bits=8, shuffled=True))
    layer.load_state_dict(other.state_dict())
    assert_same(function(x), other(x))


@each("strict", [False, True])
def test_an_exported_module_is_saved_loaded_and_differentiated(strict):
    layer, file = QuantizedLinear.from_weight(sample((5, 10), shuffled=True), leaf((5,))), io.BytesIO()
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(layer, (leaf((3, 10)).detach(),), dynamic_shapes=shapes, strict=strict)
    assert operators_in(program) == ["quantized_linear"]
    torch.export.save(program, file)
    x = leaf((7, 10), seed=1)
    assert_same(both_passes(torch.export.load(file).module())(x), both_passes(layer)(x))


def linear(backend=TORCH_CPU, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(200, 67, device=backend.device, dtype=dtype)


def input_for(layer):
    return leaf((ROWS, 200)).detach().to(layer.weight.device, layer.weight.dtype)


@each("backend", TORCHES)
def test_from_a_linear(backend):
    source = linear(backend).eval()
    layer = QuantizedLinear.from_linear(source)
    x, q = input_for(layer), gk.quantize(source.weight)
    assert_same(layer(x), gk.quantized_linear(x, q, source.bias))
    assert list(map(id, layer.parameters())) == [id(source.bias)] and not layer.training
    assert sum(buffer.nbytes for buffer in layer.buffers()) == q.nbytes
    assert repr(layer) == "QuantizedLinear(in_features=200, out_features=67, bias=True, bits=4, group_size=128)"
    layer(x).sum().backward()
    assert (source.bias.grad == ROWS).all()


@each("backend", TORCHES)
def test_moving_and_casting(backend):
    layer = QuantizedLinear.from_weight(sample((67, 200), dtype="bfloat16", group_size=128, shuffled=True))
    q, model = layer.weight, nn.Sequential(layer).to(backend.device)
    for cast, dtype in (model.half, torch.half), (lambda: model.type(torch.bfloat16), torch.bfloat16):
        cast()
        assert (layer.weight.dtype, layer.weight.device) == (dtype, torch.device(backend.device))
        x = input_for(layer)
        assert_same(model(x), gk.quantized_linear(x, q.to(backend.device, dtype)))
    assert_same(gk.dequantize(model.cpu()[0].weight), gk.dequantize(q))


@each("backend", TORCHES)
@each("options", [{}, {"bits": 8, "group_size": None, "symmetric": True}])
def test_a_state_dict_loads_into_an_empty_layer(backend, options):
    source = nn.Sequential(QuantizedLinear.from_linear(linear(backend), **options))
    model = nn.Sequential(QuantizedLinear(200, 67, device=backend.device, dtype=torch.bfloat16))
    before, state = model[0].weight, source.state_dict()
    assert set(state) == {"0.bias", *source[0].weight.to_dict(prefix="0.weight.")}
    model.load_state_dict(state)
    assert_same(model(input_for(model[0])), source(input_for(model[0])))
    assert bool(gk.dequantize(before).any()) == (not options)  # in place, where the format allows


def test_loading_keeps_the_layers_type_unless_it_assigns():
    source = QuantizedLinear.from_linear(linear())
    layer = QuantizedLinear(200, 67)
    layer.load_state_dict(source.state_dict())
    assert_same(gk.dequantize(layer.weight), gk.dequantize(source.weight.to(torch.float32)))
    layer = QuantizedLinear(200, 67, device="meta")
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_same(layer(input_for(source)), source(input_for(source)))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"weight.version": torch.tensor(9)}, "weight.version is 9"),
        ({"weight.scales": torch.ones(67, 3)}, r"weight.scales has shape \(67, 3\)"),
        ({"weight.zeros": None}, "weight.zeros is missing"),
        ({"bias": torch.ones(66)}, "size mismatch for bias"),
        (
            {"weight.shape": torch.tensor([67, 199])},
            r"weight.shape is \(67, 199\), but must be the layer's \(67, 200\)",
        ),
    ],
)
def test_a_failed_load_changes_nothing(changes, words):
    layer = QuantizedLinear.from_linear(linear())
    before = copy.deepcopy(layer.state_dict())
    state = QuantizedLinear.from_linear(linear(seed=1)).state_dict() | changes
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert_same(layer.state_dict(), before)


def test_missing_and_unexpected_keys():
    layer = QuantizedLinear.from_linear(linear())
    keys = layer.load_state_dict(linear().state_dict(), strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (list(layer.weight.to_dict(prefix="weight.")), ["weight"])
    keys = layer.load_state_dict(layer.state_dict() | {"weight.extra": torch.ones(1)}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == ([], ["weight.extra"])


@each("backend", TORCHES)
def test_pickles_and_copies(backend):
    layer = QuantizedLinear.from_linear(linear(backend))
    x, pickled = input_for(layer), pickle.dumps(layer)
    want, twins = layer(x), [pickle.loads(pickled), copy.deepcopy(layer)]
    assert b"_packed" not in pickled
    layer.load_state_dict(QuantizedLinear(200, 67, dtype=torch.bfloat16).state_dict())
    for twin in twins:
        assert_same(twin(x), want)
        assert list(twin.state_dict()) == list(layer.state_dict())


def test_in_torchs_encoder_layer_where_that_would_take_its_fused_kernel():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(1, 3, 8)
    twin, layer.linear1 = copy.deepcopy(layer), QuantizedLinear.from_linear(layer.linear1)
    with torch.no_grad():
        twin.linear1.weight.copy_(gk.dequantize(layer.linear1.weight))
        assert_close(layer(x), twin(x))


def test_the_meta_device():
    real, layer = QuantizedLinear.from_linear(linear()), QuantizedLinear.from_linear(linear().to("meta"))
    result = copy.deepcopy(layer)(input_for(layer))
    assert (result.shape, result.is_meta) == ((ROWS, 67), True)
    described = [{key: (x.shape, x.dtype) for key, x in each.state_dict().items()} for each in (layer, real)]
    assert described[0] == described[1]
    layer.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert_same(layer(input_for(real)), real(input_for(real)))


@pytest.mark.parametrize(
    "error, words, call",
    [
        (ValueError, "QuantizedLinear: bits is 3", lambda: QuantizedLinear(8, 3, bits=3)),
        (ValueError, "QuantizedLinear: in_features is -8", lambda: QuantizedLinear(-8, 3)),
        (TypeError, "QuantizedLinear: dtype is int8", lambda: QuantizedLinear(8, 3, dtype=torch.int8)),
        (TypeError, "QuantizedLinear: symmetric is 'no'", lambda: QuantizedLinear(8, 3, symmetric="no")),
        (TypeError, "linear: a QuantizedWeight is not a", lambda: nn.functional.linear(torch.ones(8), sample((3, 8)))),
        (TypeError, "QuantizedLinear: the input is of type list", lambda: QuantizedLinear(1, 3)([1.0])),
        (ValueError, r"x has shape \(7,\) and q has shape \(3, 8\)", lambda: QuantizedLinear(8, 3)(torch.ones(7))),
        (TypeError, "from_linear: linear is of type ReLU", lambda: QuantizedLinear.from_linear(nn.ReLU())),
        (TypeError, "from_weight: weight is of type Tensor", lambda: QuantizedLinear.from_weight(torch.ones(3, 8))),
        (TypeError, "made from tensors", lambda: QuantizedLinear.from_weight(gk.quantize([[1.0]], device="cpu"))),
        (ValueError, r"weight has shape \(2, 3, 8\)", lambda: QuantizedLinear.from_weight(sample((2, 3, 8)))),
        (TypeError, "bias is float16", lambda: QuantizedLinear.from_weight(sample((3, 8)), torch.ones(3).half())),
        (ValueError, r"bias has shape \(4,\)", lambda: QuantizedLinear.from_weight(sample((3, 8)), leaf((4,)))),
    ],
)
def test_refusals(error, words, call):
    with pytest.raises(error, match=words):
        call()
