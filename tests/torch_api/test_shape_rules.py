"""The operators' shape rules against Go's plan: the same type, shape and strides, or the same refusal."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode

import gokern as gk
import gokern.torch
from gokern._call import _entry
from gokern.bench._record.values import DTYPES
from gokern.torch._calls import OPERATORS
from support.backends import TORCH_CPU
from support.derivatives import EACH_OPERATOR, TRACED_APART, UNUSUAL, leaves, results_of
from support.harness import each
from support.shape_rules import assert_rule_holds, copies, views


def go_calls(call, monkeypatch):
    """Return what a call's two passes ask of Go."""
    found, tensors = [], call.tensors(TORCH_CPU)
    gk.add(tensors[0].detach(), 0)  # after the first call, `call` stays as it is
    run = _entry.call
    with monkeypatch.context() as patch:
        for entry in "call", "_with_autocast":
            patch.setattr(_entry, entry, lambda *args: found.append((args[0], args[4:])) or run(*args))
        results = leaves(results_of(call(*tensors)))
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    return found


@each("calls", ["each", "unusual"])
def test_both_passes_with_each_operand_in_each_layout(calls, monkeypatch):
    checked = set()
    for call in EACH_OPERATOR if calls == "each" else UNUSUAL:
        for name, args in go_calls(call, monkeypatch):
            checked.add(name)
            with torch.no_grad():
                for i in (i for i, arg in enumerate(args) if torch.is_tensor(arg)):
                    whole = i in OPERATORS[name].operation.declared.mutated or args[i].dtype in (
                        torch.int32,
                        torch.int64,
                    )
                    for view in itertools.islice((copies if whole else views)(args[i]), 40):
                        assert_rule_holds(name, *args[:i], view, *args[i + 1 :])
    assert calls != "each" or checked == set(OPERATORS) - TRACED_APART


@each("a, b", [((2, 3, 4), (2, 3, 4)), ((2, 1, 4), (3, 4)), ((2, 3, 1), (2, 1, 4)), ((3, 2, 1, 4), (2, 5, 1))])
def test_operands_whose_layouts_disagree(a, b):
    for x, y in itertools.product(list(views(torch.empty(a)))[::3], views(torch.empty(b))):
        assert_rule_holds("add", x, y)
        assert_rule_holds("saxpy", y, 2.0, x)


def test_promotion():
    tensors = [torch.ones(shape, dtype=getattr(torch, dtype)) for dtype in DTYPES for shape in ((), (2,))]
    operands = [*tensors, 2, 2.0, True]
    for args in itertools.chain(*(itertools.product(operands, repeat=count) for count in (2, 3))):
        if any(map(torch.is_tensor, args)):
            name = "add" if len(args) == 2 else "saxpy"
            if name == "add" or any(torch.as_tensor(arg).is_floating_point() for arg in args):
                assert_rule_holds(name, *args)


def test_types_that_are_not_the_first_arguments():
    for source, target in itertools.product(DTYPES, DTYPES):
        x = torch.ones(2, 3, dtype=getattr(torch, source))
        assert_rule_holds("astype", x, target)
        assert_rule_holds("blur1d", x, -1)
    for x in (torch.ones(2, 3, dtype=getattr(torch, dtype)) for dtype in (*DTYPES, "bool")):
        assert_rule_holds("sum", x, 0, 0)
        assert_rule_holds("cumsum", x, 0, 0)
    assert_rule_holds("rgb_to_gray", torch.ones(2, 3, dtype=torch.uint8), None, 0.5, 0.5, 0.5)
    types = torch.bfloat16, torch.float32
    x = torch.ones(2, 3, dtype=types[0])
    for of_sum, of_weight, of_bias in itertools.product(types, repeat=3):
        total, weight, bias = x.to(of_sum), x[0].to(of_weight), x[0].to(of_bias)
        assert_rule_holds("add_layer_norm", x, total, weight, bias, 1e-5)
        assert_rule_holds("layer_norm_backward", x, total, total, weight, bias, 1, 1e-5)
        assert_rule_holds("rms_norm_backward", x, total, None, weight, 0, 1e-5, None)


REFUSED = [
    ("add", (2, 3), (4,)),
    ("saxpy", (2, 1), (3,), (4, 1)),
    ("rgb_to_gray", (2, 5)),
    ("rgb_to_gray", ()),
    ("layer_norm", ()),
    ("layer_norm", (2, 8), (8,), (4,)),
    ("add_rms_norm", (2, 8), (8,)),
    *[("rotary", x, cos, cos) for x, cos in (((), ()), ((2, 3), (3,)), ((2, 4), (1,)), ((2, 4), (3, 4)))],
    ("matmul", (2, 3), (4, 2)),
    ("matmul", (), (4,)),
    ("matmul", (2, 3, 4), (3, 4, 2)),
    ("linear", (2, 3), (4, 2)),
    ("linear", (2, 3), (2, 4, 3)),
    ("linear", (2, 3), (4, 3), (3,)),
    *[("amax", (2, 0)), ("argmax", (0,)), ("dot", (3,), (4,)), ("dot", (2, 3), (2, 3))],
    ("attention", (2, 3, 4), (2, 3, 4), (2, 3, 4)),
    *[("attention", (2, 4, 3, 8), k, (2, 2, 5, 8)) for k in ((1, 2, 5, 8), (2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 5, 4))],
    *[("attention", (2, 4, 3, 8), kv, kv) for kv in ((2, 3, 5, 8), (2, 0, 5, 8))],
    *[("conv1d", (2, 4, 5), weight) for weight in ((6, 4), (0, 4, 3), (6, 3, 3), (6, 4, 6))],
    *[("conv2d", x, (6, 4, 1, 1)) for x in ((4, 5), (2, 4, 0, 5), (4, 5, 0))],
    ("conv1d", (2, 4, 5), (6, 4, 3), (4,)),
]
REFUSED_SETTINGS = [
    *({"groups": groups} for groups in (0, 3, 4)),
    *({"padding": padding} for padding in (-1, "full", 2**30 + 1)),
    *({"stride": 0}, {"dilation": (1, 3)}, {"stride": 2, "padding": "same"}),
]


@each(
    "name, shapes, options",
    [(name, shapes, {}) for name, *shapes in REFUSED]
    + [("softmax", [(2, 3)], {"dim": 2}), ("blur1d", [()], {"dim": 1}), ("astype", [(2,)], {"dtype": "int8"})]
    + [("sum", [(2, 3)], {"dim": dim}) for dim in (2, (0, 2), (1, -1))]
    + [("argmax", [(2, 3)], {"dim": -3}), ("cumsum", [()], {"dim": 1}), ("sort", [(2,)], {"dim": 1})]
    + [("attention", [(2, 4, 3, 8)] * 3, options) for options in ({"mask": [True] * 2}, {"kv_lengths": [1]})]
    + [("conv2d", [(2, 4, 5, 5), (6, 4, 3, 3)], options) for options in REFUSED_SETTINGS],
)
def test_a_rule_refuses_in_gos_words(name, shapes, options):
    def refusal():
        with pytest.raises((TypeError, ValueError)) as caught:
            getattr(gk, name)(*map(torch.ones, shapes), **options)
        return caught.type, str(caught.value)

    real = refusal()
    with FakeTensorMode():
        assert refusal() == real
