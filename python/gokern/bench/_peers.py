"""The contenders for a built-in operation: its variants, and other frameworks' equivalents."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import gokern as gk

from .._runtime._operand import CPU
from ._arrays import CUPY, arrays_in, as_torch, is_array, kind_of, region_of
from ._compare import Options, race
from ._contender import Arguments, Contender
from ._ops.matmul import allows_tf32
from ._optional import if_it_runs
from ._record.formula import in_module
from ._records import RECORDS
from ._report import Report
from ._settings import compiling

_CUBLAS = "cublas"  # a variant, but none of gokern's work
_CUFFT = "cufft"


def as_cupy(array: Any) -> Any:
    return array if kind_of(array) is CUPY else importlib.import_module("cupy").from_dlpack(array)


# By module: the peer's name, and how it takes an array.
_FRAMEWORKS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "torch": ("torch", as_torch),
    "cupy": ("CuPy", as_cupy),
    "numpy": ("NumPy", gk.asnumpy),
}


def peer(operation: str, framework: str) -> Contender:
    record, (name, convert) = RECORDS[operation], _FRAMEWORKS[framework]
    found = Contender(name, in_module(getattr(record, framework), importlib.import_module(framework)), convert=convert)
    return record.adapt(found) if record.adapt else found


def compiled_peer(operation: str, backend: str | Callable[..., Any] = "inductor") -> Contender:
    eager = peer(operation, "torch")
    formula = eager.fn

    def call(*args: Any, **keywords: Any) -> Any:
        return formula(*args, **keywords)

    # torch compiles one code object only a few times, and from then on runs it eagerly.
    call.__code__ = call.__code__.replace()
    # A pool of compiling processes would still be starting up while the timing runs.
    options = {"compile_threads": 1}
    fn = importlib.import_module("torch").compile(call, backend=backend, fullgraph=True, dynamic=False, options=options)
    return dataclasses.replace(eager, name="torch.compile", fn=fn, takes_out=False)  # `out` can cost it a copy


def torch_peers(operation: str, shared: Arguments, *, compiled: bool) -> list[Contender]:
    record, eager = RECORDS[operation], peer(operation, "torch")
    peers = record.torch_peers(eager, shared) if record.torch_peers else [eager]
    if compiled and record.fuses:
        peers += if_it_runs(lambda: compiled_peer(operation), "torch.compile", shared)
    return peers


def cublas_peers(operation: str, shared: Arguments, **keywords: Any) -> list[Contender]:
    """Return cuBLAS as gokern calls it, if it serves the call and is installed."""
    if _CUBLAS not in _serving(operation, shared, keywords):
        return []
    return if_it_runs(lambda: ours(operation, _CUBLAS, **keywords), "cuBLAS", shared)


def ours(operation: str, variant: str = "default", **keywords: Any) -> Contender:
    if variant == "default":
        return Contender("gokern", getattr(gk, operation), keywords)
    name = "cuBLAS (peer)" if variant.startswith(_CUBLAS) else f"gokern {variant}"
    return Contender(name, getattr(gk, operation), keywords | {"variant": variant})


def credited(contenders: list[Contender], plan: gk.Plan) -> list[Contender]:
    """Return the contenders, with a default that is cuBLAS named so."""
    name = "gokern (cuBLAS)" if plan.library == "cuBLAS" else "gokern"
    return [dataclasses.replace(each, name=name) if each.name == "gokern" else each for each in contenders]


def _serving(operation: str, shared: Arguments, keywords: dict[str, Any]) -> list[str]:
    return gk.variants(operation, *shared.args, out=shared.out, **shared.keywords, **keywords)


def ladder(operation: str, shared: Arguments, **keywords: Any) -> list[Contender]:
    """Return gokern's own variants that serve a call, ending with the default."""
    names = _serving(operation, shared, keywords)
    if _CUFFT in names:  # the default, by the name that says whose work it is
        names = [_CUFFT]
    return [ours(operation, name, **keywords) for name in names if name != _CUBLAS]


@compiling()
def against_torch(
    operation: str,
    /,
    *args: Any,
    out: Any = None,
    device: Any = None,
    variant: str | None = None,
    cache: str = "cold",
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> Report:
    """Run `compare` on torch's equivalent of `gokern.<operation>(*args, **kwargs)` and on its variants.

    All variants that serve the call take part, unless `variant` names one. Bytes and FLOPs come from `explain`.
    Where eager torch takes several kernels or passes, torch.compile takes part too on a GPU, and is slow to start.
    For matmul and linear, torch may use TF32 exactly if `precision` lets gokern. Its convolutions run with
    `cudnn.benchmark` on and TF32 off.
    """
    keywords = {} if device is None else {"device": device}
    plan = gk.explain(operation, *args, out=out, variant=variant, **keywords, **kwargs)
    record = RECORDS[operation]
    if record.torch is None:
        raise ValueError(f"against_torch: torch has no equivalent of {operation}; use compare")
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("against_torch needs torch: pip install torch, or use compare") from error
    arrays = arrays_in(args)
    if not arrays:
        raise TypeError("against_torch: the operands must include an array; lists and numbers are not enough")
    shared = Arguments(args, kwargs, out)
    on_gpu = region_of(arrays[0]).device != CPU
    contenders = torch_peers(operation, shared, compiled=on_gpu)
    if not on_gpu and plan.device != "cpu":
        contenders = [dataclasses.replace(contenders[0], name="torch on the CPU")]
    if variant is None:
        contenders += cublas_peers(operation, shared, **keywords) + ladder(operation, shared, **keywords)
    else:
        contenders.append(ours(operation, variant, **keywords))
    options = Options(plan.bytes, plan.flops, cache, check, rtol, atol, tf32=allows_tf32(shared))
    tolerance = None
    if record.tolerance and check and atol is None:
        tolerance = record.tolerance(contenders[0], shared)._replace(rtol=rtol)
    operands = [arg for arg in args if is_array(arg) or isinstance(arg, gk.QuantizedWeight)]
    title = f"{operation} of {', '.join(map(_described, operands))}"
    return race(credited(contenders, plan), shared, options, title, tolerance=tolerance)


def _described(array: Any) -> str:
    if isinstance(array, gk.QuantizedWeight):
        return f"{array.shape} {array._format.name}"
    tensor = as_torch(array)
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
