"""The slow path of a call: any kind of array, on any device.

It finds where the call runs, lets Go plan it, allocates what Go asks for, and lets Go run it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays._array import duplicate
from .._arrays._execute import Call, Site, locate
from .._arrays._frameworks import describe_output
from .._arrays._host import NUMPY
from .._runtime import _devices, _events
from .._runtime._dynamo import hidden
from .._runtime._errors import CudaError, NoDeviceError, OutOfMemoryError
from .._runtime._operand import CPU, Operand, device_name
from . import _arguments, _torch_hook
from ._arguments import Argument, Listed
from ._declarations import Declaration, Param, look_up


class PlanOnly(NamedTuple):
    """Given as `device`, makes an operation return its plan and run nothing."""

    device: Any
    compile: bool  # to find each kernel's registers and occupancy


@hidden
def dispatch(operation: str, out: Any, device: Any, variant: Any, *args: Any) -> Any:
    """Run an operation. C calls this for whatever its fast path leaves."""
    torch: Any = sys.modules.get("torch")
    tensor_type = getattr(torch, "Tensor", ())
    for arg in args:
        if isinstance(arg, tensor_type):
            if isinstance(device, PlanOnly):
                with torch.no_grad():
                    return _run(operation, out, device, variant, args)
            if _torch_must_know()(args):
                is_formula = operation.startswith("elementwise(")
                divert = _torch_hook.user_formulas().divert if is_formula else _torch_hook.divert()
                result = divert(operation, out, device, variant, args)
                if result is not NotImplemented:
                    return result
            break
    return _run(operation, out, device, variant, args)


@functools.cache
def _torch_must_know() -> Callable[..., bool]:
    from .._arrays._frameworks.torch import must_know

    return must_know


def _run(operation: str, out: Any, device: Any, variant: Any, args: tuple[Any, ...]) -> Any:
    plan_only = isinstance(device, PlanOnly)
    if variant is not None and not isinstance(variant, str):
        raise TypeError(f"{operation}: variant is {variant!r}, but must be a name or come from gokern.variant")
    if variant == "":
        raise ValueError(f"{operation}: variant is empty, but must be a name or None")
    declared = look_up(operation)
    if type(out) is tuple and not 2 <= len(out) <= len(declared.results):
        raise ValueError(
            f"{operation}: out is a tuple of {len(out)}, but must be an array, or one for each of several results"
        )
    values, inputs, lists = [], [], False
    for param, arg in zip(declared.params, args, strict=True):
        values.append(value := _arguments.read(arg, operation, param))
        if isinstance(value, Operand):
            inputs.append((param.shown, value))
        elif isinstance(value, Listed):
            lists = True
    given = out if type(out) is tuple else () if out is None else (out,)
    outs = tuple([describe_output(array, operation, "out") for array in given])
    site = locate(operation, inputs + [("out", each) for each in outs], device.device if plan_only else device)
    first = inputs[0][1] if inputs else None
    framework = NUMPY if first is None else first.framework
    operands = _settle_lists(declared, values, site) if lists else values
    call = Call(operation, tuple(operands), variant, site, framework.row_major)
    if plan_only:
        return call.explain(outs, device.compile) | {"device": device_name(site.device)}
    if site.device != CPU and (variant or declared.library):
        _open_library(declared, variant, site)
    if given:
        call.run(outs, True, declared.mutated)
        return out
    outs = call.allocate(framework)
    call.run(outs, False, declared.mutated)
    results = [framework.deliver(result, first or result) for result in outs]
    return results[0] if len(results) == 1 else tuple(results) or None


def _open_library(declared: Declaration, variant: str | None, site: Site) -> None:
    """Open the NVIDIA library that a call needs, if any. Until then, the fast path leaves such calls to this one."""
    try:
        if declared.library == "cufft":
            _devices.refuse_library(site.device, "cuFFT")
            _devices.open_cufft()
        elif variant and variant.partition("(")[0] == "cublas" and "cublas" in declared.variants:
            _devices.open_cublas(site.device, site.stream)
    except (NoDeviceError, CudaError, OutOfMemoryError, ValueError) as error:
        raise type(error)(f"{declared.name}: {error}") from None


def _settle_lists(declared: Declaration, values: list[Argument], site: Site) -> list[Argument]:
    """Make arrays of the lists, beside the other operands."""
    pairs = list(zip(declared.params, values, strict=True))
    others = [value for param, value in pairs if isinstance(value, Operand) and not param.own_type]

    def settled(param: Param, value: Listed) -> Operand:
        operand = NUMPY.describe(_arguments.type_list(value, others, declared.name, param))
        if site.memory == CPU:
            return operand
        if _events.capturing(site.device, site.stream):
            raise ValueError(
                f"{declared.name}: {param.shown} is a list, which a graph cannot capture; pass a GPU array"
            )
        return duplicate(operand, "device", site.device)

    return [settled(param, value) if isinstance(value, Listed) else value for param, value in pairs]
