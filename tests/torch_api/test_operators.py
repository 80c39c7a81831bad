"""The registered operators, torch.ops.gokern.*."""

import functools
import inspect

import pytest
import torch
from torch.testing import assert_close

import gokern as gk
from gokern._call._declarations import look_up
from gokern._runtime import _library
from gokern.bench._records import RECORDS
from gokern.torch._calls import OPERATORS
from support.backends import TORCH, TORCH_CPU
from support.derivatives import EACH, EACH_OPERATOR, TRACED_APART, leaf
from support.harness import each
from support.tracing import assert_all_passed, operator_calls
from tools import schemas

TABLE = {name: operator.operation for name, operator in OPERATORS.items()}


def test_every_public_operation_has_a_derivative_and_a_test_call():
    functions = {name: value for name in gk.__all__ if inspect.isfunction(value := vars(gk).get(name))}
    public = {name for name, value in functions.items() if {"out", "variant"} <= {*inspect.signature(value).parameters}}
    assert public == set(_library.ask("operations"))
    assert {name for name, op in RECORDS.items() if op.derivatives} == {
        name for name, row in TABLE.items() if row.gradient and name in public
    }
    assert public - TRACED_APART == {call.name.partition("-")[0] for call in EACH}


@each("name", TABLE)
def test_an_operator_takes_gos_parameters(name):
    assert TABLE[name].declared == look_up(name)


def test_saved_programs_still_fit_the_schemas():
    """Exported programs hold calls of these."""
    released = schemas.released()
    assert (
        {str(schema).partition("(")[0] for schema in released}
        == set(schemas.current())
        >= {f"gokern::{name}" for name in TABLE}
    )
    assert not schemas.broken(released, schemas.current())


def fp8_samples(x):
    q, operators, format = gk.quantize(x, bits="fp8"), torch.ops.gokern, (1, 128, "float8_e4m3fn")
    scaled, layer = gk.quantize_fp8(x), (q._packed, None, q._text, x[:, 0].clone())
    calls = {
        "quantize_fp8": (x, *format),
        "rms_norm_fp8": (x, x, None, 1e-6, None, *format),
        "gate_fp8": (x, x, "silu", *format),
        "scaled_linear": (*scaled, *layer, None, None, "float32"),
        "scaled_multi_linear": (*scaled, *layer * 3, "float32"),
        "scaled_gated_linear": (*scaled, *layer * 2, "silu", "float32"),
    }
    return {name: (getattr(operators, name).default, args) for name, args in calls.items()}


@functools.cache
def samples(backend):
    """Return a call of each operator, by name."""
    found = {}
    for call in EACH_OPERATOR:
        for operator, args in operator_calls(call, call.tensors(backend)):
            found.setdefault(str(operator).split(".")[1], (operator, args))
    q = gk.quantize(weight := leaf((5, 8), backend).detach(), group_size=4)
    packed, operators = (q._packed, None, q._text), torch.ops.gokern
    return (
        found
        | fp8_samples(weight.float())
        | {
            "quantize": (operators.quantize.default, (weight, 4, 4, 0)),
            "dequantize": (operators.dequantize.default, packed),
            "quantized_linear": (operators.quantized_linear.default, (weight, *packed, leaf((5,), backend), None)),
        }
    )


def sample(name, backend):
    operator, args = samples(backend)[name]
    wanted = TABLE[name].gradient is not None
    return operator, [
        arg.detach().requires_grad_(wanted and arg.is_floating_point()) if torch.is_tensor(arg) else arg for arg in args
    ]


def opcheck(operator, args, *more):
    """torch's check of the schema compares each argument by `allclose`, which takes no FP8."""
    has_fp8 = any(getattr(arg, "dtype", None) == torch.float8_e4m3fn for arg in args)
    checks = *["test_schema"] * (not has_fp8), "test_autograd_registration", "test_faketensor", *more
    assert_all_passed(torch.library.opcheck(operator, args, test_utils=checks))


@each("name", TABLE)
def test_opcheck(name):
    opcheck(*sample(name, TORCH_CPU), "test_aot_dispatch_dynamic")


@each("backend", [TORCH])
def test_opcheck_of_what_depends_on_the_device(backend):
    for name in TABLE:
        if name in samples(backend):
            operator, args = sample(name, backend)
        else:  # in float64, a GPU leaves that gradient to torch
            operator, args = sample(name, TORCH_CPU)
            args = [arg.to(backend.device, torch.float32) if torch.is_tensor(arg) else arg for arg in args]
        opcheck(operator, args)


def test_an_operator_takes_numbers_after_the_tensors():
    x = leaf((3,))
    result = torch.ops.gokern.saxpy(None, x, None, alpha_number=2.5, y_number=1)
    assert_close(result, 2.5 * x + 1)
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [2.5] * 3


def test_an_operator_refuses_as_the_function_does():
    x = torch.ones(2, 8)
    with pytest.raises(TypeError, match="add: b "):
        torch.ops.gokern.add(x, None)
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(4,\)"):
        torch.ops.gokern.rms_norm(x, torch.ones(4), 1e-6)
    with pytest.raises(ValueError, match='variant "f32x4" needs a GPU'):
        torch.ops.gokern.add(x, x, variant="f32x4")


def test_an_operator_reads_a_lazily_negated_view():
    x = torch.tensor([1 + 2j]).conj().imag
    assert torch.ops.gokern.add(x, x).tolist() == [-4]
